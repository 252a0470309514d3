// The queries, keys and values that the benchmarks attend.

#ifndef KVTIDE_BENCH_WORKLOAD_H_
#define KVTIDE_BENCH_WORKLOAD_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace kvtide::bench {

struct Shape {
  int output_dim() const { return latent_dim > 0 ? latent_dim : head_dim; }

  int layers = 1;
  int query_heads = 32;
  int kv_heads = 8;
  int head_dim = 128;
  int64_t tokens = 32'768;
  // If it is not 0, a value is so many of its key's first channels, as ggml
  // holds a latent. A step's `values` are then its `keys`.
  int latent_dim = 0;
};

// One layer's inputs and output, each [tokens, heads, dim]. Logits are
// scaled by 1 / sqrt(head_dim).
struct Step {
  int64_t tokens;
  const float* queries;
  const float* keys;
  const float* values;
  float* output = nullptr;
};

class Workload {
 public:
  static constexpr int64_t kMostStepTokens = 1024;

  virtual ~Workload() = default;

  virtual const Shape& shape() const = 0;
  // Whether a model made it, so that its attention has something to tell.
  virtual bool recorded() const = 0;
  // It has at least kMostStepTokens positions beyond the shape's tokens.
  virtual Step At(int layer, int64_t position, int64_t tokens) const = 0;
};

std::unique_ptr<Workload> GaussianWorkload(const Shape& shape);

// The first layer of a trace, as far as `tokens`.
absl::StatusOr<std::unique_ptr<Workload>> RecordedWorkload(
    const std::string& path, int64_t tokens);

}  // namespace kvtide::bench

#endif  // KVTIDE_BENCH_WORKLOAD_H_
