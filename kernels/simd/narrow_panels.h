// The matrix product of wide_panels.h in integers. Its operands are *words*,
// each of four bytes that lie next to each other along the product's depth.

#ifndef KVTIDE_KERNELS_SIMD_NARROW_PANELS_H_
#define KVTIDE_KERNELS_SIMD_NARROW_PANELS_H_

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/page.h"
#include "kernels/simd/simd.h"
#include "kernels/simd/wide_panels.h"

KVTIDE_BEGIN_SIMD
namespace kvtide::kernels::KVTIDE_ISA {

// Products are of the codes less this, so that 16 bits can hold their sums.
inline constexpr int kCodeOffset = 8;

// [depth, pitch] words. The depth is even.
struct WordMatrix {
  uint32_t* words;
  int pitch;
  int depth;
};

template <Role kRole>
inline Bytes AddDots(Bytes sums, Bytes codes, Bytes lanes) {
  return kRole == Role::kKeys ? AddKeyDots(sums, codes, lanes)
                              : AddValueDots(sums, codes, lanes);
}

// What the sums of one vector of lanes start from, to take kCodeOffset out.
template <Role kRole>
Bytes StartOfSums(const WordMatrix& lanes, int lane) {
  constexpr uint32_t kOffsets = kCodeOffset * 0x01010101U;
  Bytes sums = {};
  for (int k = 0; k < lanes.depth; ++k) {
    sums = AddDots<kRole>(sums, SplatWord(&kOffsets),
                          LoadBytes(lanes.words + k * lanes.pitch + lane));
  }
  return NegatedDots(sums);
}

// A word of each lane's four numbers, rounded. Each is from -128 to 255.
inline Words PackWord(const Floats* numbers, Floats factor) {
  Words word = {};
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const Floats rounded = Fma(numbers[i], factor, Splat(kRounder));
    word |= (BitsAs<Words>(rounded) & 0xff) << (8 * i);
  }
  return word;
}

// Gives a code to each byte. Keys come out as [width / 4, kPageTokens] words,
// and values as [kPageTokens / 4, width].
template <Role kRole, int kBits>
void UnpackCodes(const std::byte* codes, int width, uint32_t* words) {
  using Group [[gnu::vector_size(32)]] = uint32_t;
  constexpr int kFields = 8 / kBits;
  constexpr int kGroups = kRole == Role::kKeys ? kBits / 2 : kBits;
  const int blocks = width / (kRole == Role::kKeys ? 4 : 8);
  for (int block = 0; block < blocks; ++block) {
#pragma GCC unroll 8
    for (int i = 0; i < kGroups * kFields; ++i) {
      Group group;
      std::memcpy(&group, codes + (block * kGroups + i / kFields) * 32, 32);
      group = group >> (i % kFields * kBits) & 0x01010101U * ((1 << kBits) - 1);
      const int at = kRole == Role::kKeys ? block * kPageTokens + i * 8
                                          : i * width + block * 8;
      std::memcpy(words + at, &group, 32);
    }
  }
}

// The same for a page of values, which comes out as one of keys does.
template <int kBits>
void UnpackAsKeys(const std::byte* codes, int width, uint32_t* words) {
  using Square [[gnu::vector_size(16)]] = uint8_t;  // Of channels and tokens.
  using Tokens [[gnu::vector_size(16)]] = uint32_t;
  constexpr int kFields = 8 / kBits;
  for (int quad = 0; quad < width / 4; ++quad) {
#pragma GCC unroll 4
    for (int group = 0; group < kBits; ++group) {
      Square s;
      std::memcpy(&s, codes + (quad / 2 * kBits + group) * 32 + quad % 2 * 16,
                  16);
      const auto turned = BitsAs<Tokens>(
          Square{s[0], s[4], s[8], s[12], s[1], s[5], s[9], s[13], s[2], s[6],
                 s[10], s[14], s[3], s[7], s[11], s[15]});
#pragma GCC unroll 4
      for (int f = 0; f < kFields; ++f) {
        const Tokens four =
            turned >> (f * kBits) & 0x01010101U * ((1 << kBits) - 1);
        std::memcpy(words + quad * kPageTokens + (group * kFields + f) * 4,
                    &four, 16);
      }
    }
  }
}

#if defined(KVTIDE_I8MM)

// The matrix instructions take two rows of two words, so the words of each two
// depths are interleaved.
inline void ArrangeForPanels(const WordMatrix& matrix, int columns) {
  for (int k = 0; k < matrix.depth; k += 2) {
    uint32_t* first = matrix.words + k * matrix.pitch;
    for (uint32_t* at = first; at < first + columns; at += kLanes) {
      const uint32x4x2_t zipped =
          vzipq_u32(LoadBytes(at), LoadBytes(at + matrix.pitch));
      vst1q_u32(at, zipped.val[0]);
      vst1q_u32(at + matrix.pitch, zipped.val[1]);
    }
  }
}

template <Role kRole, int kVectors>
inline void SumPanel(const WordMatrix& codes, int row, const WordMatrix& lanes,
                     int lane, Bytes (&sums)[kPanelRows * kVectors]) {
  // Between two rows of four lanes, and two squares of two rows by two lanes.
  const auto swap_corners = [&] {
#pragma GCC unroll 8
    for (int i = 0; i < 2 * kVectors; ++i) {
      Bytes& upper = sums[i / kVectors * 2 * kVectors + i % kVectors];
      Bytes& lower = (&upper)[kVectors];
      const Bytes left = vcombine_u32(vget_low_u32(upper), vget_low_u32(lower));
      lower = vcombine_u32(vget_high_u32(upper), vget_high_u32(lower));
      upper = left;
    }
  };
  swap_corners();
  for (int k = 0; k < codes.depth; k += 2) {
#pragma GCC unroll 16
    for (int i = 0; i < kPanelRows * kVectors; ++i) {
      const int square = i / kVectors;
      const uint8x16_t a = vreinterpretq_u8_u32(
          LoadBytes(codes.words + (k + square / 2) * codes.pitch + row));
      const uint8x16_t b = vreinterpretq_u8_u32(
          LoadBytes(lanes.words + (k + square % 2) * lanes.pitch + lane +
                    i % kVectors * kLanes));
      sums[i] =
          kRole == Role::kKeys
              ? vreinterpretq_u32_s32(vusmmlaq_s32(
                    vreinterpretq_s32_u32(sums[i]), a, vreinterpretq_s8_u8(b)))
              : vmmlaq_u32(sums[i], a, b);
    }
  }
  swap_corners();
}

#else

inline void ArrangeForPanels(const WordMatrix& /*matrix*/, int /*columns*/) {}

// sums[r, v] += the codes of row + r, times vector v of the lanes from `lane`.
template <Role kRole, int kVectors>
inline void SumPanel(const WordMatrix& codes, int row, const WordMatrix& lanes,
                     int lane, Bytes (&sums)[kPanelRows * kVectors]) {
  const uint32_t* a = codes.words + row;
  const uint32_t* b = lanes.words + lane;
  int left = codes.depth;
  do {
#pragma GCC unroll 16
    for (int i = 0; i < kPanelRows * kVectors; ++i) {
      sums[i] = AddDots<kRole>(sums[i], SplatWord(a + i / kVectors),
                               LoadBytes(b + i % kVectors * kLanes));
    }
    a += codes.pitch;
    b += lanes.pitch;
  } while (--left > 0);
}

#endif

// Calls `body(vectors, lane)` for each panel's lanes, with a constant count.
template <typename Body>
inline void ForNarrowPanels(int lanes, Body body) {
  constexpr int kWidest = kMostSums / kPanelRows;
  int lane = 0;
  for (; lane + kWidest * kLanes <= lanes; lane += kWidest * kLanes) {
    body(Constant<kWidest>(), lane);
  }
  if (kWidest > 2 && lane + 2 * kLanes <= lanes) {
    body(Constant<2>(), lane);
    lane += 2 * kLanes;
  }
  if (lane < lanes) body(Constant<1>(), lane);
}

}  // namespace kvtide::kernels::KVTIDE_ISA
KVTIDE_END_SIMD

#endif  // KVTIDE_KERNELS_SIMD_NARROW_PANELS_H_
