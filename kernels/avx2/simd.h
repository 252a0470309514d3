// Small vector helpers, and the markers that enclose all AVX2 code.

#ifndef KVTIDE_KERNELS_AVX2_SIMD_H_
#define KVTIDE_KERNELS_AVX2_SIMD_H_

#include <immintrin.h>

#include <cstddef>
#include <limits>
#include <type_traits>

#include "kernels/formats/tide_layout.h"
#include "kernels/half.h"
#include "kernels/page.h"

// The instruction set is switched on for a region, not for a whole file: with a
// compiler flag, the linker could pick this file's AVX2 copy of an inline
// library function for callers on any processor.
#if defined(__clang__)
#define KVTIDE_PRAGMA(...) _Pragma(#__VA_ARGS__)
#define KVTIDE_BEGIN_AVX2                                                      \
  KVTIDE_PRAGMA(clang attribute push(__attribute__((target("avx2,fma,f16c"))), \
                                     apply_to = function))
#define KVTIDE_END_AVX2 _Pragma("clang attribute pop")
#else
#define KVTIDE_BEGIN_AVX2 \
  _Pragma("GCC push_options") _Pragma("GCC target(\"avx2,fma,f16c\")")
#define KVTIDE_END_AVX2 _Pragma("GCC pop_options")
#endif

KVTIDE_BEGIN_AVX2
namespace kvtide::kernels::avx2 {

inline constexpr int kLanes = 8;
inline constexpr float kMasked = -std::numeric_limits<float>::infinity();

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

// Calls `body` with the one of the listed constants that equals `value`.
template <auto... kValues, typename T, typename Body>
inline void WithConstant(T value, Body body) {
  (void)((value == kValues && (body(Constant<kValues>{}), true)) || ...);
}

inline __m256 Splat(float value) { return _mm256_set1_ps(value); }
inline __m256 Load(const float* from) { return _mm256_loadu_ps(from); }
inline void Store(float* to, __m256 value) { _mm256_storeu_ps(to, value); }

inline __m256i LoadBytes(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

// Four bytes, repeated in every lane.
inline __m256i SplatWord(const void* from) {
  return _mm256_set1_epi32(LoadAt<int32_t>(from, 0));
}

// Channels [channel, channel + 8) of a row of a row-major format. For tide8
// these are the centred codes, not yet scaled.
template <Format kFormat>
inline __m256 LoadChannels(const std::byte* row, int channel) {
  if constexpr (kFormat == Format::kF32) {
    return Load(reinterpret_cast<const float*>(row + channel * 4));
  } else if constexpr (kFormat == Format::kTide8) {
    const __m128i codes = _mm_loadu_si64(row + channel);
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(codes)) - TideCenter(8);
  } else {
    const __m128i bits =
        _mm_loadu_si128(reinterpret_cast<const __m128i*>(row + channel * 2));
    if constexpr (kFormat == Format::kF16) return _mm256_cvtph_ps(bits);
    return _mm256_castsi256_ps(
        _mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
  }
}

inline __m256 Abs(__m256 x) { return _mm256_andnot_ps(Splat(-0.0F), x); }

inline float SumLanes(__m256 x) {
  __m128 sum = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  sum += _mm_movehl_ps(sum, sum);
  return _mm_cvtss_f32(sum + _mm_movehdup_ps(sum));
}

inline float MaxLane(__m256 x) {
  __m128 max =
      _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  max = _mm_max_ps(max, _mm_movehl_ps(max, max));
  return _mm_cvtss_f32(_mm_max_ps(max, _mm_movehdup_ps(max)));
}

// Lane i of the result is the sum of the lanes of x[i].
inline __m256 SumEach(const __m256* x) {
  const __m256 low =
      _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
  const __m256 high =
      _mm256_hadd_ps(_mm256_hadd_ps(x[4], x[5]), _mm256_hadd_ps(x[6], x[7]));
  return _mm256_permute2f128_ps(low, high, 0x20) +
         _mm256_permute2f128_ps(low, high, 0x31);
}

// exp(x) for x <= 0, within 2e-7 of itself. Below -40 it gives 0, which keeps
// even the square of a weight out of the slow denormal range.
inline __m256 Exp(__m256 x) {
  const __m256 kept = _mm256_cmp_ps(x, Splat(-40), _CMP_GE_OQ);
  x = _mm256_max_ps(x, Splat(-40));
  // exp(x) = 2^n exp(r), with ln 2 in two parts and |r| <= ln 2 / 2.
  const __m256i n = _mm256_cvtps_epi32(x * 1.44269504F);
  const __m256 whole = _mm256_cvtepi32_ps(n);
  __m256 r = _mm256_fnmadd_ps(whole, Splat(0.693359375F), x);
  r = _mm256_fnmadd_ps(whole, Splat(-2.12194440e-4F), r);
  __m256 series = Splat(1.0F / 720);
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = _mm256_fmadd_ps(series, r, Splat(term));
  }
  const __m256i scaled =
      _mm256_add_epi32(_mm256_castps_si256(series), _mm256_slli_epi32(n, 23));
  return _mm256_and_ps(_mm256_castsi256_ps(scaled), kept);
}

// cap * tanh(x / cap).
inline __m256 SoftCap(__m256 x, float cap) {
  const __m256 e = Exp(Abs(x) * (-2 / cap));
  return _mm256_or_ps(cap * (1.0F - e) / (1.0F + e),
                      _mm256_and_ps(x, Splat(-0.0F)));
}

}  // namespace kvtide::kernels::avx2
KVTIDE_END_AVX2

#endif  // KVTIDE_KERNELS_AVX2_SIMD_H_
