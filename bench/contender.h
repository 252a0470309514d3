// The KV caches that the attention benchmark compares.

#ifndef KVTIDE_BENCH_CONTENDER_H_
#define KVTIDE_BENCH_CONTENDER_H_

#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "bench/seconds.h"
#include "bench/workload.h"
#include "cachemgr/stats.h"

namespace kvtide::bench {

class Contender {
 public:
  virtual ~Contender() = default;

  virtual absl::Status Attend(int layer, const Step& step) = 0;
  // What a query would attend over now in the first layer, dequantized. Keys
  // and values are as in a Step.
  virtual KeptRows Rows(int kv_head) const = 0;
  // Whether Attend takes in the step's own keys and values.
  virtual bool appends() const = 0;
  // The part of all calls so far that was not attention, if that is known.
  virtual std::optional<double> managing_seconds() const { return {}; }
};

using MadeContender = absl::StatusOr<std::unique_ptr<Contender>>;

// A peer's flash attention over a cache of one of its types, such as "q8_0".
// Both peers' symbols are ggml's, so each is a library of its own, "ggml" or
// "ik", that exports a MakePeer.
MadeContender LoadPeer(const std::string& peer, const std::string& type,
                       const Workload& workload);
// Gives null for a type that the peer lacks.
using MakePeer = Contender*(const char* type, const Workload& workload);

// Takes a step in the first layer, and gives its last token's relative error
// against plain attention in doubles over the contender's own rows.
absl::StatusOr<double> StepError(Contender& contender, const Shape& shape,
                                 const Step& step);

}  // namespace kvtide::bench

#endif  // KVTIDE_BENCH_CONTENDER_H_
