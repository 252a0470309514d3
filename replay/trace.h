// The queries, keys and values that a model made of a text. docs/replay.md
// gives the format.

#ifndef KVTIDE_REPLAY_TRACE_H_
#define KVTIDE_REPLAY_TRACE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cachemgr/options.h"
#include "kernels/tokens.h"
#include "replay/io/safetensors.h"

namespace kvtide::replay {

struct TraceLayer {
  int number = 0;        // In the model.
  LayerOptions options;  // With the defaults filled in.
  Tokens queries;
  Tokens keys;  // Those of the layer that it shares, if it does.
  Tokens values;
};

// Views of the file's bytes, which must outlive it.
struct Trace {
  std::string model;
  std::string model_id;  // May be empty.
  int64_t tokens = 0;
  int64_t prompt_tokens = 0;
  // The 16-bit type that suits its keys and values.
  DType hot_dtype = DType::kF16;
  std::vector<TraceLayer> layers;  // By number.
};

// Checks every number, so that a cache will take them all. Fails with
// kUnimplemented for an unknown version, and otherwise with kInvalidArgument.
absl::StatusOr<Trace> ReadTrace(const Safetensors& file);

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_TRACE_H_
