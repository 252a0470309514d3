#include "kernels/formats/levels.h"

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>

#include "kernels/half.h"

namespace kvtide::kernels {
namespace {

int BitsOf(Levels levels) { return std::countr_zero(levels.size()); }

template <int kBits>
void DecodeRow(const float* levels, const std::byte* codes, float scale,
               int width, float* row) {
  for (int c = 0; c < width; c += 8, codes += kBits) {
    uint32_t eight = 0;
    for (int b = 0; b < kBits; ++b)
      eight |= static_cast<uint32_t>(codes[b]) << 8 * b;
    for (int i = 0; i < 8; ++i)
      row[c + i] = scale * levels[eight >> i * kBits & ((1 << kBits) - 1)];
  }
}

}  // namespace

int NearestLevel(Levels levels, float value) {
  int code = 0;
  for (size_t i = 1; i < levels.size(); ++i)
    code += 2 * value > levels[i - 1] + levels[i] ? 1 : 0;
  return code;
}

float Normalize(std::span<float> row) {
  const float energy =
      std::inner_product(row.begin(), row.end(), row.begin(), 0.0F);
  const float rms = std::sqrt(energy / static_cast<float>(row.size()));
  for (float& x : row) x = rms > 0 ? x / rms : 0;
  return rms;
}

PageBytes LevelBytes(Levels levels, const PageShape& shape) {
  return {.codes = shape.tokens * PaddedDim(shape.dim) * BitsOf(levels) / 8,
          .scales = shape.tokens * 2};
}

void StoreScales(const Transcoding& move, float* tile) {
  const size_t width = PaddedDim(move.shape.dim);
  for (int t = 0; t < move.shape.tokens; ++t) {
    StoreAt(move.to.scales, t, ToF16(Normalize({tile + t * width, width})));
  }
}

void StoreCodes(Levels levels, const Transcoding& move, const float* tile) {
  const int bits = BitsOf(levels);
  for (int at = 0; at < LevelBytes(levels, move.shape).codes; at += bits) {
    uint32_t eight = 0;
    for (int i = 0; i < 8; ++i)
      eight |= static_cast<uint32_t>(NearestLevel(levels, *tile++)) << i * bits;
    std::memcpy(move.to.codes + at, &eight, bits);
  }
}

void DecodeLevels(Levels levels, const Page& page, const PageShape& shape,
                  float* tile) {
  const int width = PaddedDim(shape.dim);
  const int bits = BitsOf(levels);
  for (int t = 0; t < shape.tokens; ++t) {
    (bits == 3 ? DecodeRow<3>
               : DecodeRow<4>)(levels.data(), page.codes + t * width * bits / 8,
                               FromF16(LoadAt<uint16_t>(page.scales, t)), width,
                               tile + t * width);
  }
}

}  // namespace kvtide::kernels
