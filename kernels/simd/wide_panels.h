// The matrix product of chunked attention, in floats.

#ifndef KVTIDE_KERNELS_SIMD_WIDE_PANELS_H_
#define KVTIDE_KERNELS_SIMD_WIDE_PANELS_H_

#include <algorithm>
#include <cstddef>

#include "kernels/simd/simd.h"

KVTIDE_BEGIN_SIMD
namespace kvtide::kernels::KVTIDE_ISA {

// A panel is the part of a product that is summed in registers: so many rows,
// by a few vectors of lanes.
inline constexpr int kPanelRows = 4;

// c[i][lane] (+)= sum over k of a[i * a_row + k * a_step] * b[k][lane].
struct Product {
  const float* a;
  int a_row;
  int a_step;
  const float* b;
  float* c;
  int pitch;  // Of b and c.
  int rows;   // Rounded up to kPanelRows, in both a and c.
  int depth;
};

enum class Mode { kSet, kAdd };

template <Mode kMode, int kVectors>
void MultiplyPanel(const Product& product, int lane) {
  const ptrdiff_t a_row = product.a_row;
  const ptrdiff_t a_step = product.a_step;
  const ptrdiff_t pitch = product.pitch;
  for (int row = 0; row < product.rows; row += kPanelRows) {
    const float* a = product.a + row * a_row;
    const float* b = product.b + lane;
    float* c = product.c + row * pitch + lane;
    Floats sums[kPanelRows * kVectors];
#pragma GCC unroll 12
    for (int i = 0; i < kPanelRows * kVectors; ++i) {
      sums[i] = kMode == Mode::kSet
                    ? Splat(0)
                    : Load(c + i / kVectors * pitch + i % kVectors * kLanes);
    }
    for (int k = product.depth; k > 0; --k, a += a_step, b += pitch) {
#pragma GCC unroll 12
      for (int i = 0; i < kPanelRows * kVectors; ++i) {
        sums[i] = Fma(Splat(a[i / kVectors * a_row]),
                      Load(b + i % kVectors * kLanes), sums[i]);
      }
    }
#pragma GCC unroll 12
    for (int i = 0; i < kPanelRows * kVectors; ++i) {
      Store(c + i / kVectors * pitch + i % kVectors * kLanes, sums[i]);
    }
  }
}

template <Mode kMode>
void Multiply(const Product& product, int lanes) {
  for (int lane = 0; lane < lanes;) {
    const int left = (lanes - lane) / kLanes;
    // Two and two keep the multipliers busier than three and one.
    const int vectors = left == 4 ? 2 : std::min(left, 3);
    WithConstant<3, 2, 1>(vectors, [&](auto count) {
      MultiplyPanel<kMode, count()>(product, lane);
    });
    lane += vectors * kLanes;
  }
}

// Transposes an array whose rows fill vectors, and whose columns come in fours.
inline void Transpose(const float* from, int from_pitch, int rows, int columns,
                      float* to, int to_pitch) {
  for (int r = 0; r < rows; r += kLanes) {
    for (int c = 0; c < columns; c += 4) {
      Floats x[4];
      for (int i = 0; i < 4; ++i) {
        x[i] = LoadRuns(from + (r + i) * from_pitch + c, 4 * from_pitch);
      }
      const Floats low[] = {ZipLow(x[0], x[1]), ZipLow(x[2], x[3])};
      const Floats high[] = {ZipHigh(x[0], x[1]), ZipHigh(x[2], x[3])};
      float* out = to + c * to_pitch + r;
      Store(out, LowPairs(low[0], low[1]));
      Store(out + to_pitch, HighPairs(low[0], low[1]));
      Store(out + 2 * to_pitch, LowPairs(high[0], high[1]));
      Store(out + 3 * to_pitch, HighPairs(high[0], high[1]));
    }
  }
}

}  // namespace kvtide::kernels::KVTIDE_ISA
KVTIDE_END_SIMD

#endif  // KVTIDE_KERNELS_SIMD_WIDE_PANELS_H_
