#include "bench/workload.h"

#include <cmath>
#include <random>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "kernels/isa.h"
#include "replay/io/files.h"
#include "replay/trace.h"

namespace kvtide::bench {
namespace {

class Gaussian final : public Workload {
 public:
  explicit Gaussian(const Shape& shape)
      : shape_(shape),
        numbers_(kStarts +
                 kMostStepTokens * shape.query_heads * shape.head_dim) {
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    for (float& number : numbers_) number = normal(random);
  }

  const Shape& shape() const override { return shape_; }
  bool recorded() const override { return false; }

  Step At(int layer, int64_t position, int64_t tokens) const override {
    const auto from = [&](int input) {
      const int64_t seed = (position * shape_.layers + layer) * 3 + input;
      return &numbers_[seed * 3'000'017 % kStarts];
    };
    return {tokens, from(0), from(1), from(shape_.latent_dim > 0 ? 1 : 2)};
  }

 private:
  static constexpr int64_t kStarts = 1 << 23;

  const Shape shape_;
  std::vector<float> numbers_;
};

std::vector<float> Widened(const Tokens& rows, float factor) {
  std::vector<float> numbers(rows.tokens * rows.heads * rows.dim +
                             kernels::kMaxDim);
  for (int64_t row = 0; row < rows.tokens * rows.heads; ++row) {
    kernels::ReferenceIsa().load_row(
        rows.Row(row / rows.heads, row % rows.heads), rows.dtype, rows.dim,
        &numbers[row * rows.dim]);
  }
  for (float& number : numbers) number *= factor;
  return numbers;
}

class Recorded final : public Workload {
 public:
  Recorded(const replay::TraceLayer& layer, int64_t tokens)
      : shape_{1, layer.queries.heads, layer.keys.heads, layer.keys.dim,
               tokens},
        queries_(Widened(layer.queries,
                         layer.options.scale * std::sqrt(shape_.head_dim))),
        keys_(Widened(layer.keys, 1)),
        values_(Widened(layer.values, 1)) {}

  const Shape& shape() const override { return shape_; }
  bool recorded() const override { return true; }

  Step At(int /*layer*/, int64_t position, int64_t tokens) const override {
    const int64_t row = position * shape_.head_dim;
    return {tokens, &queries_[row * shape_.query_heads],
            &keys_[row * shape_.kv_heads], &values_[row * shape_.kv_heads]};
  }

 private:
  const Shape shape_;
  const std::vector<float> queries_;
  const std::vector<float> keys_;
  const std::vector<float> values_;
};

}  // namespace

std::unique_ptr<Workload> GaussianWorkload(const Shape& shape) {
  return std::make_unique<Gaussian>(shape);
}

absl::StatusOr<std::unique_ptr<Workload>> RecordedWorkload(
    const std::string& path, int64_t tokens) {
  KVTIDE_ASSIGN_OR_RETURN(const auto mapping, replay::MappedFile::Open(path));
  KVTIDE_ASSIGN_OR_RETURN(const auto file,
                          replay::ParseSafetensors(mapping.bytes()));
  KVTIDE_ASSIGN_OR_RETURN(const auto trace, replay::ReadTrace(file));
  const replay::TraceLayer& layer = trace.layers.front();
  const int64_t needed = tokens + Workload::kMostStepTokens;
  if (trace.tokens < needed || layer.keys.dim != layer.values.dim) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the trace must have ", needed, " tokens, and keys as wide as values"));
  }
  return std::make_unique<Recorded>(layer, tokens);
}

}  // namespace kvtide::bench
