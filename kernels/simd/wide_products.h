// The two products of single-token attention, in floats, straight from a page
// of rows: logits from keys, and weighted sums from values. Each serves kRows
// query heads at once, so that a page is unpacked once for all of them. `ahead`
// is a page that comes later, which is prefetched at the pace at which this is
// read.

#ifndef KVTIDE_KERNELS_SIMD_WIDE_PRODUCTS_H_
#define KVTIDE_KERNELS_SIMD_WIDE_PRODUCTS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/page.h"
#include "kernels/simd/simd.h"

KVTIDE_BEGIN_SIMD
namespace kvtide::kernels::KVTIDE_ISA {

// The bytes that a vector of channels takes.
constexpr int VectorBytes(Format format) {
  return kLanes * (IsHot(format) ? ElementBytes(HotDType(format)) : 1);
}

// How many sums each row keeps going at once, to hide latency.
constexpr int SumsForRow(int rows) { return 4 * rows <= kMostSums ? 4 : 2; }

// logits[r][t] = queries[r] . row t. Lanes past `tokens` are unspecified.
template <Format kFormat, int kRows>
void WideLogits(const std::byte* rows, int64_t row_bytes, int tokens, int width,
                const float* queries, const std::byte* ahead, float* logits) {
  constexpr int kTokens = SumsForRow(kRows);
  constexpr int kPace = kTokens * VectorBytes(kFormat);
  int fetched = 0;
  for (int first = 0; first < tokens; first += 4) {
    Floats dots[kRows][4];
#pragma GCC unroll 2
    for (int t = 0; t < 4; t += kTokens) {
      const std::byte* row[kTokens];
      for (int i = 0; i < kTokens; ++i) {
        row[i] = rows + std::min(first + t + i, tokens - 1) * row_bytes;
        for (int r = 0; r < kRows; ++r) dots[r][t + i] = Splat(0);
      }
      int c = 0;
      do {
        PrefetchLines<kPace>(ahead, fetched);
        fetched += kPace;
#pragma GCC unroll 4
        for (int i = 0; i < kTokens; ++i) {
          const Floats key = LoadChannels<kFormat>(row[i], c);
          for (int r = 0; r < kRows; ++r) {
            dots[r][t + i] =
                Fma(key, Load(queries + r * width + c), dots[r][t + i]);
          }
        }
      } while ((c += kLanes) < width);
    }
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      StoreFour(logits + r * kPageTokens + first, FoldEach(dots[r], Plus()));
    }
  }
}

// output[r] += sum over t of weights[r][t] * row t, for kVectors vectors of
// channels from `channel` on.
template <Format kFormat, int kRows, int kVectors>
void WideSumColumns(const std::byte* rows, int64_t row_bytes, int tokens,
                    int width, int channel, const float* weights,
                    const std::byte* ahead, float* output) {
  Floats sums[kRows * kVectors];
#pragma GCC unroll 16
  for (Floats& sum : sums) sum = Splat(0);
  int t = 0;
  do {
    PrefetchLines<kVectors * VectorBytes(kFormat)>(
        ahead,
        (channel / kLanes * tokens + t * kVectors) * VectorBytes(kFormat));
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      const Floats value =
          LoadChannels<kFormat>(rows + t * row_bytes, channel + i * kLanes);
      for (int r = 0; r < kRows; ++r) {
        Floats& sum = sums[r * kVectors + i];
        sum = Fma(value, Splat(weights[r * kPageTokens + t]), sum);
      }
    }
  } while (++t < tokens);
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i) {
    float* to = output + i / kVectors * width + channel + i % kVectors * kLanes;
    Store(to, Load(to) + sums[i]);
  }
}

template <Format kFormat, int kRows>
void WideSum(const std::byte* rows, int64_t row_bytes, int tokens, int width,
             const float* weights, const std::byte* ahead, float* output) {
  constexpr int kVectors = SumsForRow(kRows);
  int c = 0;
  for (; c + kVectors * kLanes <= width; c += kVectors * kLanes) {
    WideSumColumns<kFormat, kRows, kVectors>(rows, row_bytes, tokens, width, c,
                                             weights, ahead, output);
  }
  for (; c < width; c += kLanes) {
    WideSumColumns<kFormat, kRows, 1>(rows, row_bytes, tokens, width, c,
                                      weights, ahead, output);
  }
}

}  // namespace kvtide::kernels::KVTIDE_ISA
KVTIDE_END_SIMD

#endif  // KVTIDE_KERNELS_SIMD_WIDE_PRODUCTS_H_
