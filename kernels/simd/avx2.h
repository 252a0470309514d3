// The vector operations that differ between instruction sets, for AVX2. The
// comments hold for avx512.h and neon.h too.

#ifndef KVTIDE_KERNELS_SIMD_AVX2_H_
#define KVTIDE_KERNELS_SIMD_AVX2_H_

#include <cstddef>
#include <cstdint>

#include "kernels/half.h"
#include "kernels/page.h"
#include "kernels/simd/target.h"

KVTIDE_BEGIN_SIMD
namespace kvtide::kernels::avx2 {

using Floats = __m256;
using Four = __m128;
using Bytes = __m256i;
inline constexpr int kLanes = 8;
// The sums that a loop can hold in registers, beside its operands.
inline constexpr int kMostSums = 8;

inline Floats Splat(float value) { return _mm256_set1_ps(value); }
inline Floats Load(const float* from) { return _mm256_loadu_ps(from); }
inline void Store(float* to, Floats x) { _mm256_storeu_ps(to, x); }
inline Floats Fma(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}
inline Floats Max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Four Max(Four a, Four b) { return _mm_max_ps(a, b); }
inline Floats Round(Floats x) {
  return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

// x * 2^n, where n is whole and the result is normal.
inline Floats TimesPowerOfTwo(Floats x, Floats n) {
  return _mm256_castsi256_ps(_mm256_add_epi32(
      _mm256_castps_si256(x), _mm256_slli_epi32(_mm256_cvtps_epi32(n), 23)));
}

// Interleaves and picks lanes within each run of four.
inline Floats ZipLow(Floats a, Floats b) { return _mm256_unpacklo_ps(a, b); }
inline Floats ZipHigh(Floats a, Floats b) { return _mm256_unpackhi_ps(a, b); }
inline Floats LowPairs(Floats a, Floats b) {
  return _mm256_shuffle_ps(a, b, 0x44);
}
inline Floats HighPairs(Floats a, Floats b) {
  return _mm256_shuffle_ps(a, b, 0xee);
}

// Runs of four floats that lie `stride` floats apart.
inline Floats LoadRuns(const float* from, int stride) {
  return _mm256_loadu2_m128(from + stride, from);
}

// Combines the runs of four lanes into one.
template <typename Combine>
inline Four FoldRuns(Floats x, Combine combine) {
  return combine(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
}

// These read or write one element for each lane.
inline Floats LoadF16(const void* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}
inline Floats LoadBF16(const void* from) {
  const __m128i bits = _mm_loadu_si128(static_cast<const __m128i*>(from));
  return _mm256_castsi256_ps(
      _mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}
inline Floats LoadUnsigned(const void* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
}
inline Floats LoadSigned(const void* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}
// The low byte of each whole number.
inline void StoreLowBytes(void* to, Floats whole) {
  const Bytes low = _mm256_shuffle_epi8(_mm256_cvtps_epi32(whole),
                                        _mm256_set1_epi32(0x0c080400));
  _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(low),
                                         _mm256_extracti128_si256(low, 1)));
}

// 32 bytes for each eight lanes, `stride` bytes apart.
inline Bytes LoadGroups(const void* from, int /*stride*/ = 0) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

// Four bytes, repeated in every lane.
inline Bytes SplatWord(const void* from) {
  return _mm256_set1_epi32(LoadAt<int32_t>(from, 0));
}

// The codes at bit `shift` of each byte.
template <int kBits>
inline Bytes Field(Bytes bytes, int shift) {
  return _mm256_srli_epi16(bytes, shift) & _mm256_set1_epi8((1 << kBits) - 1);
}

// Whether a lane's sum of dot products is two of 16 bits, each with two of
// every four products. Those may wrap on the way, if they end in range.
inline constexpr bool kShortSums = true;

// Adds to each lane the four products of its codes and its signed queries.
inline Bytes AddKeyDots(Bytes sums, Bytes codes, Bytes queries) {
  sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, queries));
  // Or the compiler makes a chain of these a tree, which needs more registers.
  asm("" : "+x"(sums));
  return sums;
}
// The same for unsigned weights.
inline Bytes AddValueDots(Bytes sums, Bytes codes, Bytes weights) {
  return AddKeyDots(sums, weights, codes);
}
inline Bytes NegatedDots(Bytes sums) {
  return _mm256_sub_epi16(_mm256_setzero_si256(), sums);
}

// Sums that start here can take 16 * 255 * 15, and total kLowestDots more.
inline Bytes LowestDots() { return _mm256_set1_epi16(-32768); }
inline constexpr float kLowestDots = -65536;
inline Floats TotalDots(Bytes sums) {
  return _mm256_cvtepi32_ps(_mm256_madd_epi16(sums, _mm256_set1_epi16(1)));
}

// Only rows.cc needs the rest.

inline constexpr char kName[] = "avx2";

inline Floats Min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Floats Floor(Floats x) { return _mm256_floor_ps(x); }

inline void StoreF16(void* to, Floats x) {
  _mm_storeu_si128(static_cast<__m128i*>(to),
                   _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
// Lanes from 0 to 65535, in 16 bits each.
inline void StoreLowHalves(void* to, Bytes words) {
  _mm_storeu_si128(static_cast<__m128i*>(to),
                   _mm_packus_epi32(_mm256_castsi256_si128(words),
                                    _mm256_extracti128_si256(words, 1)));
}
// Whole numbers from 0 to 255.
inline void StoreBytes(void* to, const Floats (&whole)[4]) {
  Bytes parts[4];
  for (int i = 0; i < 4; ++i) parts[i] = _mm256_cvtps_epi32(whole[i]);
  // Packing works within each half of a vector, which the permutation undoes.
  const Bytes bytes =
      _mm256_packus_epi16(_mm256_packus_epi32(parts[0], parts[1]),
                          _mm256_packus_epi32(parts[2], parts[3]));
  _mm256_storeu_si256(static_cast<__m256i*>(to),
                      _mm256_permutevar8x32_epi32(
                          bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

// A word for each run of four lanes. They lie `stride` bytes apart.
inline Bytes SplatWords(const std::byte* from, int stride) {
  return _mm256_blend_epi32(SplatWord(from), SplatWord(from + stride), 0xf0);
}

// Not normalised. Each stage adds the partner lane to plus or minus the lane.
inline Floats HadamardOfLanes(Floats x) {
  x = Fma(x, Floats{1, -1, 1, -1, 1, -1, 1, -1},
          _mm256_permute_ps(x, 0b10110001));
  x = Fma(x, Floats{1, 1, -1, -1, 1, 1, -1, -1},
          _mm256_permute_ps(x, 0b01001110));
  return Fma(x, Floats{1, 1, 1, 1, -1, -1, -1, -1},
             _mm256_permute2f128_ps(x, x, 1));
}

}  // namespace kvtide::kernels::avx2
KVTIDE_END_SIMD

#endif  // KVTIDE_KERNELS_SIMD_AVX2_H_
