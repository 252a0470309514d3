#include "tests/support/rows.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "kernels/half.h"

namespace kvtide::test {

Rows Rows::Gaussian(int64_t tokens, int heads, int dim, Random& random) {
  Rows rows(tokens, heads, dim);
  std::normal_distribution<float> normal;
  for (float& value : rows.data) value = normal(random);
  return rows;
}

std::vector<std::byte> Narrowed(std::span<const float> numbers, DType dtype) {
  std::vector<std::byte> bytes(numbers.size() * ElementBytes(dtype));
  for (int64_t i = 0; i < std::ssize(numbers); ++i) {
    if (dtype == DType::kF32) {
      kernels::StoreAt(bytes.data(), i, numbers[i]);
    } else {
      kernels::StoreAt(bytes.data(), i,
                       dtype == DType::kF16 ? kernels::ToF16(numbers[i])
                                            : kernels::ToBF16(numbers[i]));
    }
  }
  return bytes;
}

double RelativeError(std::span<const float> actual,
                     std::span<const float> expected) {
  if (actual.size() != expected.size()) return std::nan("");
  double error = 0;
  double energy = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    error += std::pow(double{actual[i]} - expected[i], 2);
    energy += std::pow(double{expected[i]}, 2);
  }
  return error == 0 ? 0 : std::sqrt(error / energy);
}

DenseResult DenseAttention(const LayerOptions& layer, int query_head,
                           std::span<const float> query, int64_t position,
                           const KeptRows& rows,
                           std::span<const Noise> noises) {
  constexpr double kNever = -std::numeric_limits<double>::infinity();
  const double sink =
      layer.sink_logits.empty() ? kNever : layer.sink_logits[query_head];
  std::vector<double> weights(rows.positions.size(), kNever);
  double max = sink;
  const int latent_dim = layer.latent ? layer.value_dim : 0;
  const auto energy = [&](std::span<const float> part) {
    return std::inner_product(part.begin(), part.end(), part.begin(), 0.0) *
           layer.scale * layer.scale;
  };
  const double key_energy = energy(query.subspan(latent_dim));
  const double latent_energy = energy(query.first(latent_dim));
  for (size_t i = 0; i < weights.size(); ++i) {
    const int64_t age = position - rows.positions[i];
    if (age < 0 || (layer.sliding_window > 0 && age >= layer.sliding_window))
      continue;
    if (const int64_t chunk = layer.attention_chunk;
        chunk > 0 && rows.positions[i] / chunk != position / chunk)
      continue;
    double logit = 0;
    for (int c = 0; c < latent_dim; ++c) {
      logit += double{query[c]} * rows.values[i * latent_dim + c];
    }
    for (int c = 0; c < layer.head_dim; ++c) {
      logit +=
          double{query[latent_dim + c]} * rows.keys[i * layer.head_dim + c];
    }
    logit *= layer.scale;
    if (!noises.empty())
      logit -=
          (noises[i].keys * key_energy + noises[i].values * latent_energy) / 2;
    if (layer.soft_cap > 0)
      logit = layer.soft_cap * std::tanh(logit / layer.soft_cap);
    max = std::max(max, weights[i] = logit);
  }
  double total = std::exp(sink - max);
  for (double& weight : weights) total += weight = std::exp(weight - max);
  std::vector<double> output(layer.value_dim);
  for (size_t i = 0; i < weights.size(); ++i) {
    weights[i] /= total;
    for (int c = 0; c < layer.value_dim; ++c) {
      output[c] += weights[i] * rows.values[i * layer.value_dim + c];
    }
  }
  return {{output.begin(), output.end()}, weights};
}

}  // namespace kvtide::test
