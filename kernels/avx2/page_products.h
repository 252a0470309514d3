// The two products of single-token attention, straight from a page: logits from
// keys, and weighted sums from values. Each serves kRows query heads at once,
// so that a page is unpacked once for all of them. `ahead` is the page that
// comes next, which is prefetched at the pace at which this one is read.

#ifndef KVTIDE_KERNELS_AVX2_PAGE_PRODUCTS_H_
#define KVTIDE_KERNELS_AVX2_PAGE_PRODUCTS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/avx2/simd.h"
#include "kernels/formats/tide_layout.h"
#include "kernels/page.h"

KVTIDE_BEGIN_AVX2
namespace kvtide::kernels::avx2 {

inline constexpr int kPageVectors = kPageTokens / kLanes;

// A prefetch may run past the end of a smaller page, so the address is computed
// as an integer.
inline void Prefetch(const std::byte* page, int offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(
      reinterpret_cast<uintptr_t>(page) + offset));
}

// The bytes that eight channels of a row-major format take.
constexpr int VectorBytes(Format format) {
  return kLanes * (IsHot(format) ? ElementBytes(HotDType(format)) : 1);
}

// logits[r][t] = queries[r] . row t, in floats. Lanes past `tokens` repeat the
// last token.
template <Format kFormat, int kRows>
void WideLogits(const std::byte* rows, int64_t row_bytes, int tokens, int width,
                const float* queries, const std::byte* ahead, float* logits) {
  constexpr int kTokens = kRows <= 2 ? 4 : 2;  // Enough sums to hide latency.
  int fetched = 0;
  for (int first = 0; first < tokens; first += kLanes) {
    __m256 dots[kRows][kLanes];
    for (int t = 0; t < kLanes; t += kTokens) {
      const std::byte* row[kTokens];
      for (int i = 0; i < kTokens; ++i) {
        row[i] = rows + std::min(first + t + i, tokens - 1) * row_bytes;
      }
      __m256 sums[kRows][kTokens] = {};
      for (int c = 0; c < width; c += kLanes) {
        Prefetch(ahead, fetched);
        fetched += std::min(kTokens * VectorBytes(kFormat), 64);
        for (int i = 0; i < kTokens; ++i) {
          const __m256 key = LoadChannels<kFormat>(row[i], c);
          for (int r = 0; r < kRows; ++r) {
            sums[r][i] =
                _mm256_fmadd_ps(key, Load(queries + r * width + c), sums[r][i]);
          }
        }
      }
      for (int r = 0; r < kRows; ++r) {
        for (int i = 0; i < kTokens; ++i) dots[r][t + i] = sums[r][i];
      }
    }
    for (int r = 0; r < kRows; ++r) {
      Store(logits + r * kPageTokens + first, SumEach(dots[r]));
    }
  }
}

// output[r] += sum over t of weights[r][t] * row t, for kVectors vectors of
// channels from `channel` on.
template <Format kFormat, int kRows, int kVectors>
void WideSumColumns(const std::byte* rows, int64_t row_bytes, int tokens,
                    int width, int channel, const float* weights,
                    const std::byte* ahead, float* output) {
  __m256 sums[kRows][kVectors] = {};
  for (int t = 0; t < tokens; ++t) {
    Prefetch(ahead,
             (channel / kLanes * tokens + t * kVectors) * VectorBytes(kFormat));
    for (int i = 0; i < kVectors; ++i) {
      const __m256 value =
          LoadChannels<kFormat>(rows + t * row_bytes, channel + i * kLanes);
      for (int r = 0; r < kRows; ++r) {
        sums[r][i] = _mm256_fmadd_ps(value, Splat(weights[r * kPageTokens + t]),
                                     sums[r][i]);
      }
    }
  }
  for (int r = 0; r < kRows; ++r) {
    for (int i = 0; i < kVectors; ++i) {
      float* to = output + r * width + channel + i * kLanes;
      Store(to, Load(to) + sums[r][i]);
    }
  }
}

template <Format kFormat, int kRows>
void WideSum(const std::byte* rows, int64_t row_bytes, int tokens, int width,
             const float* weights, const std::byte* ahead, float* output) {
  constexpr int kVectors = kRows <= 2 ? 4 : 2;
  int c = 0;
  for (; c + kVectors * kLanes <= width; c += kVectors * kLanes) {
    WideSumColumns<kFormat, kRows, kVectors>(rows, row_bytes, tokens, width, c,
                                             weights, ahead, output);
  }
  for (; c < width; c += kLanes) {
    WideSumColumns<kFormat, kRows, 1>(rows, row_bytes, tokens, width, c,
                                      weights, ahead, output);
  }
}

// The codes at bit `shift` of each byte.
template <int kBits>
inline __m256i Field(__m256i bytes, int shift) {
  return _mm256_srli_epi16(bytes, shift) & _mm256_set1_epi8((1 << kBits) - 1);
}

// Adds 16-bit lanes, and keeps the compiler from reordering a chain of such
// sums into a tree that needs more registers than there are.
inline __m256i Accumulate(__m256i sum, __m256i term) {
  sum = _mm256_add_epi16(sum, term);
  asm("" : "+x"(sum));
  return sum;
}

// dots[r][t] = queries[r] . unsigned codes of token t, exactly, for a page of
// 2-bit or 4-bit keys and int8 queries.
template <int kBits, int kRows>
void NarrowLogits(const std::byte* codes, int width, const int8_t* queries,
                  const std::byte* ahead, float* dots) {
  // The channels that a 16-bit sum can take: each lane sees half of them.
  constexpr int kChannels = 32767 / (127 * ((1 << kBits) - 1)) / 2 * 4;
  constexpr int kQuadBytes = kBits * 16;
  for (int half = 0; half < 2; ++half) {  // Of the tokens.
    const auto [byte, shift] =
        TideSlot(Role::kKeys, kBits, width, half * 16, 0);
    __m256i totals[kRows][2] = {};
    for (int first = 0; first < width; first += kChannels) {
      __m256i sums[kRows][2] = {};
      const int end = std::min(width, first + kChannels) / 4;
      for (int quad = first / 4; quad < end; ++quad) {
        Prefetch(ahead, (half * width / 4 + quad) * kQuadBytes / 2);
        const __m256i bytes = LoadBytes(codes + quad * kQuadBytes + byte);
        const __m256i early = Field<kBits>(bytes, shift);
        const __m256i late = Field<kBits>(bytes, shift + kBits);
        for (int r = 0; r < kRows; ++r) {
          const __m256i query = SplatWord(queries + r * width + quad * 4);
          sums[r][0] =
              Accumulate(sums[r][0], _mm256_maddubs_epi16(early, query));
          sums[r][1] =
              Accumulate(sums[r][1], _mm256_maddubs_epi16(late, query));
        }
      }
      for (int r = 0; r < kRows; ++r) {
        for (int i = 0; i < 2; ++i) {
          totals[r][i] = _mm256_add_epi32(
              totals[r][i],
              _mm256_madd_epi16(sums[r][i], _mm256_set1_epi16(1)));
        }
      }
    }
    for (int r = 0; r < kRows; ++r) {
      for (int i = 0; i < 2; ++i) {
        Store(dots + r * kPageTokens + (half * 2 + i) * kLanes,
              _mm256_cvtepi32_ps(totals[r][i]));
      }
    }
  }
}

// One row's weights as 8-bit shares of their maximum.
struct NarrowWeights {
  alignas(32) uint8_t codes[kPageTokens];
  float step;
  float total;  // Of the codes.
};

inline void Narrow(const float* weights, NarrowWeights& narrow) {
  __m256 w[kPageVectors];
  for (int i = 0; i < kPageVectors; ++i) w[i] = Load(weights + i * kLanes);
  // The floor keeps the reciprocal finite when every weight is zero.
  const float max =
      std::max(1e-35F, MaxLane(_mm256_max_ps(_mm256_max_ps(w[0], w[1]),
                                             _mm256_max_ps(w[2], w[3]))));
  __m256i q[kPageVectors];
  for (int i = 0; i < kPageVectors; ++i) {
    q[i] = _mm256_cvtps_epi32(w[i] * (255 / max));
  }
  const __m256i bytes = _mm256_packus_epi16(_mm256_packus_epi32(q[0], q[1]),
                                            _mm256_packus_epi32(q[2], q[3]));
  _mm256_store_si256(reinterpret_cast<__m256i*>(narrow.codes),
                     _mm256_permutevar8x32_epi32(
                         bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  narrow.step = max / 255;
  narrow.total = SumLanes(_mm256_cvtepi32_ps(_mm256_add_epi32(
      _mm256_add_epi32(q[0], q[1]), _mm256_add_epi32(q[2], q[3]))));
}

// output[r] += sum over t of weights[r][t] * centred codes of token t, for a
// page of 2-bit or 4-bit values, with the weights rounded to 8 bits.
template <int kBits, int kRows>
void NarrowSum(const std::byte* codes, int width, const float* weights,
               const std::byte* ahead, float* output) {
  constexpr int kPerByte = 8 / kBits;
  // A 16-bit sum can reach 16 * 255 * 15, which fits only if it starts from the
  // bottom of the range.
  constexpr int16_t kStart = -32768;
  NarrowWeights narrow[kRows];
  float offsets[kRows];
  for (int r = 0; r < kRows; ++r) {
    Narrow(weights + r * kPageTokens, narrow[r]);
    offsets[r] = TideCenter(kBits) * narrow[r].total + 2 * kStart;
  }
  for (int c = 0; c < width; c += kLanes) {
    __m256i sums[kRows];
    for (int r = 0; r < kRows; ++r) sums[r] = _mm256_set1_epi16(kStart);
#pragma GCC unroll 4
    for (int group = 0; group < kBits; ++group) {
      const int offset = (c / kLanes * kBits + group) * 32;
      if (group % 2 == 0) Prefetch(ahead, offset);
      const __m256i bytes = LoadBytes(codes + offset);
#pragma GCC unroll 4
      for (int i = 0; i < kPerByte; ++i) {
        const __m256i field = Field<kBits>(bytes, i * kBits);
        for (int r = 0; r < kRows; ++r) {
          const __m256i four =
              SplatWord(narrow[r].codes + (group * kPerByte + i) * 4);
          sums[r] = Accumulate(sums[r], _mm256_maddubs_epi16(four, field));
        }
      }
    }
    for (int r = 0; r < kRows; ++r) {
      const __m256 total =
          _mm256_cvtepi32_ps(_mm256_madd_epi16(sums[r], _mm256_set1_epi16(1)));
      float* to = output + r * width + c;
      Store(to, _mm256_fmadd_ps(total - offsets[r], Splat(narrow[r].step),
                                Load(to)));
    }
  }
}

}  // namespace kvtide::kernels::avx2
KVTIDE_END_AVX2

#endif  // KVTIDE_KERNELS_AVX2_PAGE_PRODUCTS_H_
