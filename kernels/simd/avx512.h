// The operations of avx2.h, for AVX-512 with VNNI or without.

#ifndef KVTIDE_KERNELS_SIMD_AVX512_H_
#define KVTIDE_KERNELS_SIMD_AVX512_H_

#include <cstddef>
#include <cstdint>

#include "kernels/half.h"
#include "kernels/page.h"
#include "kernels/simd/target.h"

KVTIDE_BEGIN_SIMD
namespace kvtide::kernels::KVTIDE_ISA {

using Floats = __m512;
using Four = __m128;
using Bytes = __m512i;
inline constexpr int kLanes = 16;
inline constexpr int kMostSums = 16;

inline Floats Splat(float value) { return _mm512_set1_ps(value); }
inline Floats Load(const float* from) { return _mm512_loadu_ps(from); }
inline void Store(float* to, Floats x) { _mm512_storeu_ps(to, x); }
inline Floats Fma(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}
inline Floats Max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline __m256 Max(__m256 a, __m256 b) { return _mm256_max_ps(a, b); }
inline Four Max(Four a, Four b) { return _mm_max_ps(a, b); }
inline Floats Round(Floats x) {
  return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}
inline Floats TimesPowerOfTwo(Floats x, Floats n) {
  return _mm512_scalef_ps(x, n);
}

inline Floats ZipLow(Floats a, Floats b) { return _mm512_unpacklo_ps(a, b); }
inline Floats ZipHigh(Floats a, Floats b) { return _mm512_unpackhi_ps(a, b); }
inline Floats LowPairs(Floats a, Floats b) {
  return _mm512_shuffle_ps(a, b, 0x44);
}
inline Floats HighPairs(Floats a, Floats b) {
  return _mm512_shuffle_ps(a, b, 0xee);
}

inline Floats LoadRuns(const float* from, int stride) {
  return _mm512_insertf32x8(
      _mm512_castps256_ps512(_mm256_loadu2_m128(from + stride, from)),
      _mm256_loadu2_m128(from + 3 * stride, from + 2 * stride), 1);
}

template <typename Combine>
inline Four FoldRuns(Floats x, Combine combine) {
  const __m256 half =
      combine(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1));
  return combine(_mm256_castps256_ps128(half), _mm256_extractf128_ps(half, 1));
}

inline __m256i LoadHalf(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}
inline __m128i LoadQuarter(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}

inline Floats LoadF16(const void* from) {
  return _mm512_cvtph_ps(LoadHalf(from));
}
inline Floats LoadBF16(const void* from) {
  return _mm512_castsi512_ps(
      _mm512_slli_epi32(_mm512_cvtepu16_epi32(LoadHalf(from)), 16));
}
inline Floats LoadUnsigned(const void* from) {
  return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(LoadQuarter(from)));
}
inline Floats LoadSigned(const void* from) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(LoadQuarter(from)));
}
inline void StoreLowBytes(void* to, Floats whole) {
  _mm_storeu_si128(static_cast<__m128i*>(to),
                   _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(whole)));
}

inline Bytes LoadGroups(const std::byte* from, int stride) {
  return _mm512_inserti64x4(_mm512_castsi256_si512(LoadHalf(from)),
                            LoadHalf(from + stride), 1);
}

inline Bytes SplatWord(const void* from) {
  return _mm512_set1_epi32(LoadAt<int32_t>(from, 0));
}

template <int kBits>
inline Bytes Field(Bytes bytes, int shift) {
  return _mm512_srli_epi16(bytes, shift) & _mm512_set1_epi8((1 << kBits) - 1);
}

#if defined(KVTIDE_AVX512)

inline constexpr bool kShortSums = false;
inline Bytes AddKeyDots(Bytes sums, Bytes codes, Bytes queries) {
  // With the intrinsic, GCC 12 copies every sum twice in each turn of a loop.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(queries));
  return sums;
}
inline Bytes NegatedDots(Bytes sums) {
  return _mm512_sub_epi32(_mm512_setzero_si512(), sums);
}

inline Bytes LowestDots() { return _mm512_setzero_si512(); }
inline constexpr float kLowestDots = 0;
inline Floats TotalDots(Bytes sums) { return _mm512_cvtepi32_ps(sums); }

#else

inline constexpr bool kShortSums = true;
inline Bytes AddKeyDots(Bytes sums, Bytes codes, Bytes queries) {
  asm("vpaddw %1, %0, %0"
      : "+v"(sums)
      : "v"(_mm512_maddubs_epi16(codes, queries)));
  return sums;
}
inline Bytes NegatedDots(Bytes sums) {
  return _mm512_sub_epi16(_mm512_setzero_si512(), sums);
}

inline Bytes LowestDots() { return _mm512_set1_epi16(-32768); }
inline constexpr float kLowestDots = -65536;
inline Floats TotalDots(Bytes sums) {
  return _mm512_cvtepi32_ps(_mm512_madd_epi16(sums, _mm512_set1_epi16(1)));
}

#endif

inline Bytes AddValueDots(Bytes sums, Bytes codes, Bytes weights) {
  return AddKeyDots(sums, weights, codes);
}

}  // namespace kvtide::kernels::KVTIDE_ISA
KVTIDE_END_SIMD

#endif  // KVTIDE_KERNELS_SIMD_AVX512_H_
