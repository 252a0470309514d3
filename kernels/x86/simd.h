// Vector helpers, written once for either instruction set.

#ifndef KVTIDE_KERNELS_X86_SIMD_H_
#define KVTIDE_KERNELS_X86_SIMD_H_

#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "kernels/formats/tide_layout.h"
#include "kernels/page.h"

#if defined(KVTIDE_AVX512)
#include "kernels/x86/avx512.h"
#else
#include "kernels/x86/avx2.h"
#endif

KVTIDE_BEGIN_SIMD
namespace kvtide::kernels::KVTIDE_ISA {

using Ints [[gnu::vector_size(sizeof(Floats))]] = int32_t;

inline constexpr int kPageVectors = kPageTokens / kLanes;
inline constexpr float kMasked = -std::numeric_limits<float>::infinity();

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

// Calls `body` with the one of the listed constants that equals `value`.
template <auto... kValues, typename T, typename Body>
inline void WithConstant(T value, Body body) {
  (void)((value == kValues && (body(Constant<kValues>{}), true)) || ...);
}

// Into the second-level cache, which can await more lines at once than the
// first. It may run past the end of a smaller page, so the address is an
// integer.
inline void Prefetch(const std::byte* page, int offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(page) + offset;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// The lines in [offset, offset + kBytes).
template <int kBytes>
inline void PrefetchLines(const std::byte* page, int offset) {
  for (int line = 0; line < kBytes; line += 64) Prefetch(page, offset + line);
}

// A vector of channels from a row of a row-major format. For tide8 these are
// the centred codes, not yet scaled.
template <Format kFormat>
inline Floats LoadChannels(const std::byte* row, int channel) {
  if constexpr (kFormat == Format::kF32) {
    return Load(reinterpret_cast<const float*>(row + channel * 4));
  } else if constexpr (kFormat == Format::kTide8) {
    return LoadUnsigned(row + channel) - TideCenter(8);
  } else if constexpr (kFormat == Format::kF16) {
    return LoadF16(row + channel * 2);
  } else {
    return LoadBF16(row + channel * 2);
  }
}

inline Floats Abs(Floats x) { return Max(x, -x); }

struct Plus {
  template <typename Vector>
  Vector operator()(Vector a, Vector b) const {
    return a + b;
  }
};

struct Greatest {
  __m128 operator()(__m128 a, __m128 b) const { return _mm_max_ps(a, b); }
  __m256 operator()(__m256 a, __m256 b) const { return _mm256_max_ps(a, b); }
#if defined(KVTIDE_AVX512)
  __m512 operator()(__m512 a, __m512 b) const { return _mm512_max_ps(a, b); }
#endif
};

template <typename Combine>
inline float FoldLanes(Floats x, Combine combine) {
  __m128 four = FoldRuns(x, combine);
  four = combine(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(combine(four, _mm_movehdup_ps(four)));
}

inline float SumLanes(Floats x) { return FoldLanes(x, Plus()); }
inline float MaxLane(Floats x) { return FoldLanes(x, Greatest()); }

// Lane i of the result is the fold of x[i], for up to four vectors.
template <int kCount, typename Combine>
inline __m128 FoldEach(const Floats (&x)[kCount], Combine combine) {
  const Floats low =
      combine(ZipLow(x[0], x[1 % kCount]), ZipHigh(x[0], x[1 % kCount]));
  Floats high = low;
  if constexpr (kCount > 2) {
    high = combine(ZipLow(x[2], x[3 % kCount]), ZipHigh(x[2], x[3 % kCount]));
  }
  return FoldRuns(combine(Pick<0x44>(low, high), Pick<0xee>(low, high)),
                  combine);
}

// exp(x) for x <= 0, within 2e-7 of itself. Below -40 it gives 0, which keeps
// even the square of a weight out of the slow denormal range.
inline Floats Exp(Floats x) {
  const Floats bounded = Max(x, Splat(-40));
  // exp(x) = 2^n exp(r), with ln 2 in two parts and |r| <= ln 2 / 2.
  const Floats n = Round(bounded * 1.44269504F);
  const Floats r =
      Fma(n, Splat(2.12194440e-4F), Fma(n, Splat(-0.693359375F), bounded));
  Floats series = Splat(1.0F / 720);
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = Fma(series, r, Splat(term));
  }
  return x >= Splat(-40) ? TimesPowerOfTwo(series, n) : Splat(0);
}

// cap * tanh(x / cap).
inline Floats SoftCap(Floats x, float cap) {
  const Floats e = Exp(Abs(x) * (-2 / cap));
  const Floats size = cap * (1.0F - e) / (1.0F + e);
  return x < Splat(0) ? -size : size;
}

}  // namespace kvtide::kernels::KVTIDE_ISA
KVTIDE_END_SIMD

#endif  // KVTIDE_KERNELS_X86_SIMD_H_
