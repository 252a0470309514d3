// Vector helpers, written once for every instruction set.

#ifndef KVTIDE_KERNELS_SIMD_SIMD_H_
#define KVTIDE_KERNELS_SIMD_SIMD_H_

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "kernels/formats/tide_layout.h"
#include "kernels/page.h"

#if defined(KVTIDE_AVX512) || defined(KVTIDE_AVX512BW)
#include "kernels/simd/avx512.h"
#elif defined(__x86_64__)
#include "kernels/simd/avx2.h"
#else
#include "kernels/simd/neon.h"
#endif

KVTIDE_BEGIN_SIMD
namespace kvtide::kernels::KVTIDE_ISA {

using Ints [[gnu::vector_size(sizeof(Floats))]] = int32_t;
using Words [[gnu::vector_size(sizeof(Floats))]] = uint32_t;

inline constexpr int kPageVectors = kPageTokens / kLanes;
inline constexpr float kMasked = -std::numeric_limits<float>::infinity();
// Adding this to a small number rounds it, and leaves that in the low bits.
inline constexpr float kRounder = 0x1.8p23F;

template <typename To, typename From>
inline To BitsAs(From vector) {
  return reinterpret_cast<To>(vector);
}

inline Bytes LoadBytes(const void* from) {
  return BitsAs<Bytes>(Load(static_cast<const float*>(from)));
}
inline void StoreWords(void* to, Words words) {
  std::memcpy(to, &words, sizeof(words));
}
inline void StoreFour(float* to, Four four) {
  std::memcpy(to, &four, sizeof(four));
}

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

// The formats whose codes are multiplied as integers.
constexpr bool IsNarrow(Format format) {
  return format == Format::kTide4 || format == Format::kTide2;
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
  template <typename Vector>
  Vector operator()(Vector a, Vector b) const {
    return Max(a, b);
  }
};

template <typename Combine>
inline float FoldLanes(Floats x, Combine combine) {
  Four four = FoldRuns(x, combine);
  four = combine(four, Four{four[2], four[3], four[2], four[3]});
  return combine(four, Four{four[1], four[1], four[3], four[3]})[0];
}

inline float SumLanes(Floats x) { return FoldLanes(x, Plus()); }
inline float MaxLane(Floats x) { return FoldLanes(x, Greatest()); }

// Lane i of the result is the fold of x[i], for up to four vectors.
template <int kCount, typename Combine>
inline Four FoldEach(const Floats (&x)[kCount], Combine combine) {
  const Floats low =
      combine(ZipLow(x[0], x[1 % kCount]), ZipHigh(x[0], x[1 % kCount]));
  Floats high = low;
  if constexpr (kCount > 2) {
    high = combine(ZipLow(x[2], x[3 % kCount]), ZipHigh(x[2], x[3 % kCount]));
  }
  return FoldRuns(combine(LowPairs(low, high), HighPairs(low, high)), combine);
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

// The same within 1e-4, for weights that are about to be rounded to 8 bits.
// Below -40 it gives exp(-40).
inline Floats RoughExp(Floats x) {
  const Floats bounded = Max(x, Splat(-40));
  const Floats n = Fma(bounded, Splat(1.44269504F), Splat(kRounder));
  const Floats r = Fma(bounded, Splat(1.44269504F), kRounder - n);
  Floats power = Splat(0.05500893F);  // 2^r, for |r| <= 1/2.
  for (const float term : {0.24221097F, 0.6932829F, 1.0F}) {
    power = Fma(power, r, Splat(term));
  }
  return BitsAs<Floats>(BitsAs<Words>(power) + (BitsAs<Words>(n) << 23));
}

// cap * tanh(x / cap).
inline Floats SoftCap(Floats x, float cap) {
  const Floats e = Exp(Abs(x) * (-2 / cap));
  const Floats size = cap * (1.0F - e) / (1.0F + e);
  return x < Splat(0) ? -size : size;
}

}  // namespace kvtide::kernels::KVTIDE_ISA
KVTIDE_END_SIMD

#endif  // KVTIDE_KERNELS_SIMD_SIMD_H_
