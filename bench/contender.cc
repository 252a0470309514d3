#include "bench/contender.h"

#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "base/status_macros.h"

namespace kvtide::bench {
namespace {

// Gaussian logits are small enough to need no maximum taken out.
void AppendExact(const KeptRows& rows, const float* query, int dim,
                 std::vector<double>& outputs) {
  std::vector<double> output(dim);
  double total = 0;
  for (size_t at = 0; at < rows.keys.size(); at += dim) {
    const double weight =
        std::exp(std::inner_product(query, query + dim, &rows.keys[at], 0.0) /
                 std::sqrt(dim));
    total += weight;
    for (int c = 0; c < dim; ++c) output[c] += weight * rows.values[at + c];
  }
  for (const double sum : output) outputs.push_back(sum / total);
}

}  // namespace

const float* Noise(int64_t seed) {
  static const auto* const noise = [] {
    auto* numbers = new std::vector<float>(2 * kMostNoise);
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    for (float& number : *numbers) number = normal(random);
    return numbers;
  }();
  return noise->data() + seed * 3'000'017 % kMostNoise;
}

absl::StatusOr<double> StepError(Contender& contender, const Shape& shape,
                                 const Step& step) {
  const int dim = shape.head_dim;
  const int group = shape.query_heads / shape.kv_heads;
  std::vector<double> exact;
  for (int h = 0; h < shape.kv_heads; ++h) {
    KeptRows rows = contender.Rows(h);
    for (int c = 0; c < dim && contender.appends(); ++c) {
      rows.keys.push_back(step.keys[h * dim + c]);
      rows.values.push_back(step.values[h * dim + c]);
    }
    for (int q = h * group; q < (h + 1) * group; ++q) {
      AppendExact(rows, step.queries + q * dim, dim, exact);
    }
  }
  KVTIDE_RETURN_IF_ERROR(contender.Attend(0, step));
  double error = 0;
  double energy = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    error += (step.output[i] - exact[i]) * (step.output[i] - exact[i]);
    energy += exact[i] * exact[i];
  }
  return std::sqrt(error / energy);
}

}  // namespace kvtide::bench
