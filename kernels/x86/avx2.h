// The vector operations that differ between instruction sets, for AVX2. The
// comments hold for avx512.h too.

#ifndef KVTIDE_KERNELS_X86_AVX2_H_
#define KVTIDE_KERNELS_X86_AVX2_H_

#include <cstddef>
#include <cstdint>

#include "kernels/half.h"
#include "kernels/page.h"
#include "kernels/x86/target.h"

KVTIDE_BEGIN_SIMD
namespace kvtide::kernels::avx2 {

using Floats = __m256;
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
template <int kPicks>
inline Floats Pick(Floats a, Floats b) {
  return _mm256_shuffle_ps(a, b, kPicks);
}

// Combines the runs of four lanes into one.
template <typename Combine>
inline __m128 FoldRuns(Floats x, Combine combine) {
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

// Adds to each lane the four products of its unsigned and signed bytes. Here a
// lane is two 16-bit sums, of two products each.
inline Bytes AddDots(Bytes sums, Bytes unsigned_bytes, Bytes signed_bytes) {
  sums = _mm256_add_epi16(sums,
                          _mm256_maddubs_epi16(unsigned_bytes, signed_bytes));
  // Or the compiler makes a chain of these a tree, which needs more registers.
  asm("" : "+x"(sums));
  return sums;
}

// Sums that start here can take 16 * 255 * 15, and total kLowestDots more.
inline Bytes LowestDots() { return _mm256_set1_epi16(-32768); }
inline constexpr float kLowestDots = -65536;
inline Floats TotalDots(Bytes sums) {
  return _mm256_cvtepi32_ps(_mm256_madd_epi16(sums, _mm256_set1_epi16(1)));
}

}  // namespace kvtide::kernels::avx2
KVTIDE_END_SIMD

#endif  // KVTIDE_KERNELS_X86_AVX2_H_
