// The operations of avx2.h, for NEON with the dot product instructions.

#ifndef KVTIDE_KERNELS_SIMD_NEON_H_
#define KVTIDE_KERNELS_SIMD_NEON_H_

#include <cstddef>
#include <cstdint>

#include "kernels/half.h"
#include "kernels/page.h"
#include "kernels/simd/target.h"

KVTIDE_BEGIN_SIMD
namespace kvtide::kernels::KVTIDE_ISA {

using Floats = float32x4_t;
using Four = float32x4_t;
using Bytes = uint32x4_t;
inline constexpr int kLanes = 4;
inline constexpr int kMostSums = 16;

inline Floats Splat(float value) { return vdupq_n_f32(value); }
inline Floats Load(const float* from) { return vld1q_f32(from); }
inline void Store(float* to, Floats x) { vst1q_f32(to, x); }
inline Floats Fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
// As on x86, a NaN in `a` gives `b`.
inline Floats Max(Floats a, Floats b) { return vmaxnmq_f32(a, b); }
inline Floats Round(Floats x) { return vrndnq_f32(x); }
inline Floats TimesPowerOfTwo(Floats x, Floats n) {
  return vreinterpretq_f32_s32(vreinterpretq_s32_f32(x) +
                               vshlq_n_s32(vcvtq_s32_f32(n), 23));
}

inline Floats ZipLow(Floats a, Floats b) { return vzip1q_f32(a, b); }
inline Floats ZipHigh(Floats a, Floats b) { return vzip2q_f32(a, b); }
inline Floats LowPairs(Floats a, Floats b) {
  return vcombine_f32(vget_low_f32(a), vget_low_f32(b));
}
inline Floats HighPairs(Floats a, Floats b) {
  return vcombine_f32(vget_high_f32(a), vget_high_f32(b));
}

inline Floats LoadRuns(const float* from, int /*stride*/) { return Load(from); }
template <typename Combine>
inline Four FoldRuns(Floats x, Combine /*combine*/) {
  return x;
}

inline Floats LoadF16(const void* from) {
  return vcvt_f32_f16(vcreate_f16(LoadAt<uint64_t>(from, 0)));
}
inline Floats LoadBF16(const void* from) {
  return vreinterpretq_f32_u32(
      vshll_n_u16(vcreate_u16(LoadAt<uint64_t>(from, 0)), 16));
}
inline Floats LoadUnsigned(const void* from) {
  const uint16x8_t wide = vmovl_u8(vcreate_u8(LoadAt<uint32_t>(from, 0)));
  return vcvtq_f32_u32(vmovl_u16(vget_low_u16(wide)));
}
inline Floats LoadSigned(const void* from) {
  const int16x8_t wide = vmovl_s8(vcreate_s8(LoadAt<uint32_t>(from, 0)));
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(wide)));
}
inline void StoreLowBytes(void* to, Floats whole) {
  const int16x4_t half = vmovn_s32(vcvtq_s32_f32(whole));
  StoreAt(to, 0, vreinterpret_u32_s8(vmovn_s16(vcombine_s16(half, half)))[0]);
}

inline Bytes LoadGroups(const void* from, int /*stride*/ = 0) {
  return vreinterpretq_u32_u8(vld1q_u8(static_cast<const uint8_t*>(from)));
}

inline Bytes SplatWord(const void* from) {
  return vdupq_n_u32(LoadAt<uint32_t>(from, 0));
}

template <int kBits>
inline Bytes Field(Bytes bytes, int shift) {
  return vreinterpretq_u32_u8(vreinterpretq_u8_u32(bytes) >> shift) &
         (0x01010101U * ((1 << kBits) - 1));
}

inline constexpr bool kShortSums = false;
inline Bytes AddKeyDots(Bytes sums, Bytes codes, Bytes queries) {
  return vreinterpretq_u32_s32(vdotq_s32(vreinterpretq_s32_u32(sums),
                                         vreinterpretq_s8_u32(codes),
                                         vreinterpretq_s8_u32(queries)));
}
inline Bytes AddValueDots(Bytes sums, Bytes codes, Bytes weights) {
  return vdotq_u32(sums, vreinterpretq_u8_u32(codes),
                   vreinterpretq_u8_u32(weights));
}
inline Bytes NegatedDots(Bytes sums) { return -sums; }

inline Bytes LowestDots() { return vdupq_n_u32(0); }
inline constexpr float kLowestDots = 0;
inline Floats TotalDots(Bytes sums) {
  return vcvtq_f32_s32(vreinterpretq_s32_u32(sums));
}

inline constexpr char kName[] = "neon";

inline Floats Min(Floats a, Floats b) { return vminnmq_f32(a, b); }
inline Floats Floor(Floats x) { return vrndmq_f32(x); }

inline void StoreF16(void* to, Floats x) {
  StoreAt(to, 0, vreinterpret_u64_f16(vcvt_f16_f32(x))[0]);
}
inline void StoreLowHalves(void* to, Bytes words) {
  StoreAt(to, 0, vreinterpret_u64_u16(vmovn_u32(words))[0]);
}
inline void StoreBytes(void* to, const Floats (&whole)[4]) {
  uint16x8_t halves[2];
  for (int i = 0; i < 2; ++i) {
    halves[i] = vmovn_high_u32(vmovn_u32(vcvtq_u32_f32(whole[2 * i])),
                               vcvtq_u32_f32(whole[2 * i + 1]));
  }
  vst1q_u8(static_cast<uint8_t*>(to),
           vmovn_high_u16(vmovn_u16(halves[0]), halves[1]));
}

inline Bytes SplatWords(const std::byte* from, int /*stride*/) {
  return SplatWord(from);
}

inline Floats HadamardOfLanes(Floats x) {
  x = Fma(x, Floats{1, -1, 1, -1}, vrev64q_f32(x));
  return Fma(x, Floats{1, 1, -1, -1}, vextq_f32(x, x, 2));
}

}  // namespace kvtide::kernels::KVTIDE_ISA
KVTIDE_END_SIMD

#endif  // KVTIDE_KERNELS_SIMD_NEON_H_
