// Arrays of test data, and attention computed the slow way.

#ifndef KVTIDE_TESTS_SUPPORT_ROWS_H_
#define KVTIDE_TESTS_SUPPORT_ROWS_H_

#include <cstddef>
#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "cachemgr/options.h"
#include "cachemgr/stats.h"
#include "kernels/tokens.h"

namespace kvtide::test {

using Random = std::mt19937;

// Floats of shape [tokens, heads, dim].
struct Rows {
  Rows(int64_t tokens, int heads, int dim)
      : tokens(tokens), heads(heads), dim(dim), data(tokens * heads * dim) {}

  static Rows Gaussian(int64_t tokens, int heads, int dim, Random& random);

  std::span<float> Row(int64_t token, int head) {
    return std::span(data).subspan((token * heads + head) * dim, dim);
  }
  std::span<const float> Row(int64_t token, int head) const {
    return std::span(data).subspan((token * heads + head) * dim, dim);
  }
  Tokens view() const {
    return Tokens::Dense(data.data(), DType::kF32, tokens, heads, dim);
  }
  MutableTokens mutable_view() {
    return MutableTokens::Dense(data.data(), DType::kF32, tokens, heads, dim);
  }

  int64_t tokens;
  int heads;
  int dim;
  std::vector<float> data;
};

std::vector<std::byte> Narrowed(std::span<const float> numbers, DType dtype);

// |actual - expected| / |expected|; NaN if either has one.
double RelativeError(std::span<const float> actual,
                     std::span<const float> expected);

struct DenseResult {
  std::vector<float> output;
  std::vector<double> weights;  // For each of the rows.
};

// As in a WindowView.
struct Noise {
  float keys = 0;
  float values = 0;
};

// One query head's attention over `rows`, in doubles. `layer` must have its
// defaults filled in. There is a noise for each row, or none.
DenseResult DenseAttention(const LayerOptions& layer, int query_head,
                           std::span<const float> query, int64_t position,
                           const KeptRows& rows,
                           std::span<const Noise> noises = {});

}  // namespace kvtide::test

#endif  // KVTIDE_TESTS_SUPPORT_ROWS_H_
