// tide2, tide4 and tide8: rotated uniform codes with one scale a token, and
// keys centred on their window's mean. See tide_layout.h.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/format.h"
#include "kernels/formats/tide_layout.h"
#include "kernels/half.h"

namespace kvtide::kernels {
namespace {

PageBytes TideBytes(Format format, const PageShape& shape) {
  const int width = PaddedDim(shape.dim);
  return {.codes = kPageTokens * width * TideBits(format) / 8,
          .scales = shape.role == Role::kKeys ? kTideMeanOffset + width
                                              : kTideMeanScaleOffset};
}

void StoreMean(const float* tile, int tokens, int width, const Page& page) {
  float mean[kMaxDim] = {};
  const float share = 1 / static_cast<float>(tokens);
  for (int t = 0; t < tokens; ++t) {
    for (int c = 0; c < width; ++c) mean[c] += tile[t * width + c] * share;
  }
  float largest = 0;
  for (int c = 0; c < width; ++c)
    largest = std::max(largest, std::fabs(mean[c]));
  const float scale = largest * largest < kTideLeastEnergy ? 0 : largest / 127;
  StoreAt(page.scales + kTideMeanScaleOffset, 0, scale);
  for (int c = 0; c < width; ++c) {
    StoreAt(page.scales + kTideMeanOffset, c,
            static_cast<int8_t>(scale == 0 ? 0 : std::lrint(mean[c] / scale)));
  }
}

// Adds `sign` times the page's rounded mean to every row.
void AddMean(const Page& page, float sign, int width, float* tile) {
  const float scale =
      sign * LoadAt<float>(page.scales + kTideMeanScaleOffset, 0);
  float mean[kMaxDim];
  for (int c = 0; c < width; ++c) {
    mean[c] = scale * static_cast<float>(
                          LoadAt<int8_t>(page.scales + kTideMeanOffset, c));
  }
  for (int t = 0; t < kPageTokens; ++t) {
    for (int c = 0; c < width; ++c) tile[t * width + c] += mean[c];
  }
}

// Lays the codes, [kPageTokens, width], out as TideSlot says: four bytes at a
// time, which are four channels of the keys or four tokens of the values.
template <int kBits>
void PackKeys(const uint8_t* codes, int width, std::byte* page) {
  constexpr int kFields = 8 / kBits;
  for (int first = 0; first < kPageTokens; first += 8 * kFields) {
    for (int t = first; t < first + 8; ++t) {
      for (int c = 0; c < width; c += 4) {
        uint32_t word = 0;
        for (int f = 0; f < kFields; ++f) {
          word |= LoadAt<uint32_t>(codes + (t + 8 * f) * width + c, 0)
                  << f * kBits;
        }
        StoreAt(page + TideSlot(Role::kKeys, kBits, width, t, c).byte, 0, word);
      }
    }
  }
}

template <int kBits>
void PackValues(const uint8_t* codes, int width, std::byte* page) {
  constexpr int kTokens = 4 * 8 / kBits;  // In a word.
  for (int first = 0; first < kPageTokens; first += kTokens) {
    uint32_t words[kMaxDim];
    for (int c = 0; c < width; ++c) {
      words[c] = 0;
#pragma GCC unroll 16
      for (int t = 0; t < kTokens; ++t) {
        words[c] |= uint32_t{codes[(first + t) * width + c]}
                    << (t % 4 * 8 + t / 4 * kBits);
      }
    }
    for (int c = 0; c < width; c += 8) {
      std::memcpy(page + TideSlot(Role::kValues, kBits, width, first, c).byte,
                  words + c, 8 * sizeof(uint32_t));
    }
  }
}

void Pack(const uint8_t* codes, Role role, int bits, int width,
          std::byte* page) {
  if (bits == 8) {
    std::memcpy(page, codes, kPageTokens * width);
  } else if (role == Role::kKeys) {
    (bits == 4 ? PackKeys<4> : PackKeys<2>)(codes, width, page);
  } else {
    (bits == 4 ? PackValues<4> : PackValues<2>)(codes, width, page);
  }
}

void EncodeTide(const Isa& isa, const Transcoding& move, float* tile) {
  const Page& page = move.to;
  const int width = PaddedDim(move.shape.dim);
  const int bits = TideBits(page.format);
  // A window that truncation left without its first tokens has spare rows.
  std::fill(tile + move.shape.tokens * width, tile + kPageTokens * width, 0.0F);
  if (move.shape.role == Role::kKeys) {
    if (IsTide(move.from.format)) {  // A further demotion keeps the mean.
      std::memcpy(page.scales + kTideMeanScaleOffset,
                  move.from.scales + kTideMeanScaleOffset,
                  kTideMeanOffset - kTideMeanScaleOffset + width);
    } else {
      StoreMean(tile, move.shape.tokens, width, page);
    }
    AddMean(page, -1, width, tile);
  }
  uint8_t codes[kTileFloats];
  for (int t = 0; t < kPageTokens; ++t) {
    const float scale =
        isa.quantize(tile + t * width, width, bits, codes + t * width);
    StoreAt(page.scales, t, ToBF16(scale));
  }
  Pack(codes, move.shape.role, bits, width, page.codes);
}

void DecodeTide(const Isa& isa, const Page& page, const PageShape& shape,
                float* tile) {
  const int width = PaddedDim(shape.dim);
  isa.dequantize(page, shape.role, width, tile);
  if (shape.role == Role::kKeys) AddMean(page, 1, width, tile);
}

}  // namespace

extern const Codec kTideCodec = {Basis::kRotated, TideBytes, EncodeTide,
                                 DecodeTide};

}  // namespace kvtide::kernels
