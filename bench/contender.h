// The KV caches that the decode benchmark compares, filled with Gaussian data.

#ifndef KVTIDE_BENCH_CONTENDER_H_
#define KVTIDE_BENCH_CONTENDER_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cachemgr/options.h"
#include "cachemgr/stats.h"

namespace kvtide::bench {

struct Shape {
  int layers = 1;
  int query_heads = 32;
  int kv_heads = 8;
  int head_dim = 128;
  int64_t tokens = 32'768;
};

// One layer's inputs and output for one token, each [heads, head_dim].
struct Step {
  const float* queries;
  const float* keys;
  const float* values;
  float* output;
};

class Contender {
 public:
  virtual ~Contender() = default;

  virtual absl::Status Attend(int layer, const Step& step) = 0;
  // What a query would attend over now in the first layer, dequantized.
  virtual KeptRows Rows(int kv_head) const = 0;
  // Whether Attend takes in the step's own keys and values.
  virtual bool appends() const = 0;
  // The part of all calls so far that was not attention, if that is known.
  virtual std::optional<double> managing_seconds() const { return {}; }
};

using MadeContender = absl::StatusOr<std::unique_ptr<Contender>>;

// ggml's flash attention over a cache of one of its types, such as "q8_0".
MadeContender MakeGgml(const Shape& shape, const std::string& type);

inline constexpr int64_t kMostNoise = 1 << 23;

// Up to kMostNoise Gaussian numbers, which differ with `seed`.
const float* Noise(int64_t seed);

// Takes a step in the first layer, and gives its relative error against plain
// attention in doubles over the contender's own rows.
absl::StatusOr<double> StepError(Contender& contender, const Shape& shape,
                                 const Step& step);

template <typename Work>
double Seconds(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start)
      .count();
}

}  // namespace kvtide::bench

#endif  // KVTIDE_BENCH_CONTENDER_H_
