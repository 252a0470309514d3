// The products of wide_products.h in integers, for 2-bit and 4-bit pages.

#ifndef KVTIDE_KERNELS_SIMD_NARROW_PRODUCTS_H_
#define KVTIDE_KERNELS_SIMD_NARROW_PRODUCTS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/formats/tide_layout.h"
#include "kernels/page.h"
#include "kernels/simd/simd.h"

KVTIDE_BEGIN_SIMD
namespace kvtide::kernels::KVTIDE_ISA {

// dots[r][t] = queries[r] . unsigned codes of token t, exactly. The queries are
// int8, in quads of channels: [width / 4, kRows, 4].
template <int kBits, int kRows>
void NarrowLogits(const std::byte* codes, int width, const int8_t* queries,
                  const std::byte* ahead, float* dots);

// The quads that one sum can take. If it has 16 bits, it sees half of each.
constexpr int MostQuads(int bits) {
  return kShortSums ? INT16_MAX / (127 * ((1 << bits) - 1)) / 2 : kMaxDim;
}

#if defined(KVTIDE_AVX512) || defined(KVTIDE_AVX512BW)

// Eight lanes of `low`, and eight of `high`.
inline Bytes Halves(uint32_t low, uint32_t high) {
  return _mm512_mask_blend_epi32(0xff00, _mm512_set1_epi32(low),
                                 _mm512_set1_epi32(high));
}

// Where the sums have room, the codes are masked where they lie in their bytes,
// and the sums are shifted instead.
template <int kBits, int kRows>
void NarrowLogits(const std::byte* codes, int width, const int8_t* queries,
                  const std::byte* ahead, float* dots) {
  constexpr int kQuadBytes = kBits * 16;
  const Bytes shifts[] = {kBits == 4 ? Halves(0, 0) : Halves(0, 2),
                          kBits == 4 ? Halves(4, 4) : Halves(4, 6)};
  const Bytes lowest = _mm512_set1_epi8((1 << kBits) - 1);
  Floats totals[2 * kRows] = {};
  int quad = 0;
  do {
    const int end = std::min(width / 4, quad + MostQuads(kBits));
    Bytes sums[2 * kRows] = {};
    do {
      Prefetch(ahead, quad * kQuadBytes);
      const std::byte* from = codes + quad * kQuadBytes;
      const Bytes bytes = kBits == 4 ? _mm512_loadu_si512(from)
                                     : _mm512_broadcast_i64x4(LoadHalf(from));
#pragma GCC unroll 8
      for (int i = 0; i < 2 * kRows; ++i) {
        const Bytes field =
            kShortSums ? _mm512_srlv_epi32(bytes, shifts[i % 2]) & lowest
                       : bytes & _mm512_sllv_epi32(lowest, shifts[i % 2]);
        sums[i] = AddKeyDots(sums[i], field,
                             SplatWord(queries + (quad * kRows + i / 2) * 4));
      }
    } while (++quad < end);
#pragma GCC unroll 8
    for (int i = 0; i < 2 * kRows; ++i) {
      totals[i] = kShortSums
                      ? totals[i] + TotalDots(sums[i])
                      : TotalDots(_mm512_srav_epi32(sums[i], shifts[i % 2]));
    }
  } while (kShortSums && quad < width / 4);
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) {
    const Floats early = totals[2 * r];
    const Floats late = totals[2 * r + 1];
    // With 4 bits, each holds two runs of eight tokens that are not neighbours.
    Store(dots + r * kPageTokens,
          kBits == 4 ? _mm512_shuffle_f32x4(early, late, 0x44) : early);
    Store(dots + r * kPageTokens + kLanes,
          kBits == 4 ? _mm512_shuffle_f32x4(early, late, 0xee) : late);
  }
}

#else

template <int kBits, int kRows>
void NarrowLogits(const std::byte* codes, int width, const int8_t* queries,
                  const std::byte* ahead, float* dots) {
  constexpr int kQuadBytes = kBits * 16;
  // A pass takes a vector of tokens, and those 8 later, which share its bytes.
  constexpr int kPasses = kPageVectors / 2;
#pragma GCC unroll 4
  for (int pass = 0; pass < kPasses; ++pass) {
    const int token = pass * kLanes / 8 * 16 + pass * kLanes % 8;
    const auto [byte, shift] = TideSlot(Role::kKeys, kBits, width, token, 0);
    for (int quad = 0; quad < width / 4;) {
      const bool first = quad == 0;
      const int end = std::min(width / 4, quad + MostQuads(kBits));
      Bytes sums[2 * kRows];
#pragma GCC unroll 8
      for (Bytes& sum : sums) sum = Bytes{};
      do {
        Prefetch(ahead, (pass * width / 4 + quad) * kQuadBytes / kPasses);
        const Bytes bytes = LoadGroups(codes + quad * kQuadBytes + byte);
#pragma GCC unroll 8
        for (int i = 0; i < 2 * kRows; ++i) {
          sums[i] =
              AddKeyDots(sums[i], Field<kBits>(bytes, shift + i % 2 * kBits),
                         SplatWord(queries + (quad * kRows + i / 2) * 4));
        }
      } while (++quad < end);
#pragma GCC unroll 8
      for (int i = 0; i < 2 * kRows; ++i) {
        float* to = dots + i / 2 * kPageTokens + token + i % 2 * 8;
        Store(to, first ? TotalDots(sums[i]) : TotalDots(sums[i]) + Load(to));
      }
    }
  }
}

#endif

// Each row's weights as 8-bit shares of its greatest.
template <int kRows>
struct NarrowWeights {
  NarrowWeights(const float* weights, int bits) {
    Floats folds[kRows];
    for (int r = 0; r < kRows; ++r) {
      // The floor keeps the reciprocal finite when every weight is zero.
      folds[r] = Splat(1e-35F);
      for (int t = 0; t < kPageTokens; t += kLanes) {
        folds[r] = Max(folds[r], Load(weights + r * kPageTokens + t));
      }
    }
    const Four greatest = FoldEach(folds, Greatest());
    const Four per_step = 255.0F / greatest;
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      folds[r] = Splat(0);
      for (int t = 0; t < kPageTokens; t += kLanes) {
        const Floats code =
            Round(Load(weights + r * kPageTokens + t) * per_step[r]);
        StoreLowBytes(&codes[r][t], code);
        folds[r] += code;
      }
    }
    StoreFour(steps, greatest * (1.0F / 255));
    StoreFour(offsets,
              FoldEach(folds, Plus()) * TideCenter(bits) + kLowestDots);
  }

  alignas(64) uint8_t codes[kRows][kPageTokens];
  float steps[4];
  float offsets[4];  // What a total has beyond that of the centred codes.
};

template <int kBits, int kRows, int kVectors>
inline void NarrowSumColumns(const std::byte* codes, int width, int channel,
                             const NarrowWeights<kRows>& weights,
                             const std::byte* ahead, float* output) {
  constexpr int kPerByte = 8 / kBits;
  constexpr int kChannelBytes = kPageTokens / kPerByte;
  Bytes sums[kRows * kVectors];
#pragma GCC unroll 8
  for (Bytes& sum : sums) sum = LowestDots();
  PrefetchLines<kVectors * kLanes * kChannelBytes>(ahead,
                                                   channel * kChannelBytes);
  // Or the compiler would hoist every weight's broadcast, and spill them all.
  const uint8_t* fours = weights.codes[0];
  asm volatile("" : "+r"(fours));
#pragma GCC unroll 8
  for (int four = 0; four < kPageTokens / 4; ++four) {  // Tokens at a time.
#pragma GCC unroll 2
    for (int i = 0; i < kVectors; ++i) {
      // A group has eight channels, and `channel` begins one.
      const int c = i * kLanes;
      const Bytes field = Field<kBits>(
          LoadGroups(codes + (channel + c / 8 * 8) * kChannelBytes + c % 8 * 4 +
                         four / kPerByte * 32,
                     8 * kChannelBytes),
          four % kPerByte * kBits);
      for (int r = 0; r < kRows; ++r) {
        Bytes& sum = sums[r * kVectors + i];
        sum = AddValueDots(sum, field,
                           SplatWord(fours + r * kPageTokens + four * 4));
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = i / kVectors;
    float* to = output + r * width + channel + i % kVectors * kLanes;
    Store(to, Fma(TotalDots(sums[i]) - weights.offsets[r],
                  Splat(weights.steps[r]), Load(to)));
  }
}

// output[r] += sum over t of weights[r][t] * centred codes of token t, with the
// weights rounded to 8 bits.
template <int kBits, int kRows>
void NarrowSum(const std::byte* codes, int width, const float* weights,
               const std::byte* ahead, float* output) {
  constexpr int kVectors = kMostSums / 8;
  const NarrowWeights<kRows> narrow(weights, kBits);
  int c = 0;
  for (; c + kVectors * kLanes <= width; c += kVectors * kLanes) {
    NarrowSumColumns<kBits, kRows, kVectors>(codes, width, c, narrow, ahead,
                                             output);
  }
  if (kLanes >= 8 && c < width)
    NarrowSumColumns<kBits, kRows, 1>(codes, width, c, narrow, ahead, output);
}

}  // namespace kvtide::kernels::KVTIDE_ISA
KVTIDE_END_SIMD

#endif  // KVTIDE_KERNELS_SIMD_NARROW_PRODUCTS_H_
