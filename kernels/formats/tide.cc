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

void StoreMean(const float* tile, int width, const Page& page) {
  float mean[kMaxDim] = {};
  for (int t = 0; t < kPageTokens; ++t) {
    for (int c = 0; c < width; ++c)
      mean[c] += tile[t * width + c] / kPageTokens;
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

// ORs the codes of one token into a page that began as zeros.
void Pack(const uint8_t* codes, Role role, int bits, int width, int token,
          std::byte* page) {
  const CodeSlot first = TideSlot(role, bits, width, token, 0);
  const int next_eight =
      TideSlot(role, bits, width, token, 8).byte - first.byte;
  for (int lane = 0; lane < 8; ++lane) {
    int byte = TideSlot(role, bits, width, token, lane).byte;
    for (int c = lane; c < width; c += 8, byte += next_eight) {
      page[byte] |= static_cast<std::byte>(codes[c] << first.shift);
    }
  }
}

void EncodeTide(const Isa& isa, const Transcoding& move, float* tile) {
  const Page& page = move.to;
  const int width = PaddedDim(move.shape.dim);
  const int bits = TideBits(page.format);
  if (move.shape.role == Role::kKeys) {
    if (IsTide(move.from.format)) {  // A further demotion keeps the mean.
      std::memcpy(page.scales + kTideMeanScaleOffset,
                  move.from.scales + kTideMeanScaleOffset,
                  kTideMeanOffset - kTideMeanScaleOffset + width);
    } else {
      StoreMean(tile, width, page);
    }
    AddMean(page, -1, width, tile);
  }
  std::memset(page.codes, 0, TideBytes(page.format, move.shape).codes);
  for (int t = 0; t < kPageTokens; ++t) {
    uint8_t codes[kMaxDim];
    const float scale = isa.quantize(tile + t * width, width, bits, codes);
    StoreAt(page.scales, t, ToBF16(scale));
    Pack(codes, move.shape.role, bits, width, t, page.codes);
  }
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
