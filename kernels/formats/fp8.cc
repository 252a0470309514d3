// fp8: e4m3 with no scale, row after row. It rounds to even, and saturates at
// 448.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/format.h"

namespace kvtide::kernels {
namespace {

constexpr auto kValues = [] {
  std::array<float, 256> values{};
  for (uint32_t code = 0; code < 128; ++code) {
    values[code] = code < 8 ? static_cast<float>(code) * 0x1p-9F
                            : std::bit_cast<float>((code << 20) + (120U << 23));
    values[code + 128] = -values[code];
  }
  return values;
}();

std::byte ToFp8(float value) {
  const float magnitude = std::min(std::fabs(value), 448.0F);
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - (120U << 23);
  const uint32_t code =
      magnitude < 0x1p-6F
          ? static_cast<uint32_t>(std::lrint(magnitude * 0x1p9F))
          : (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
  return static_cast<std::byte>(code + (std::signbit(value) ? 128 : 0));
}

PageBytes Fp8Bytes(Format /*format*/, const PageShape& shape) {
  return {.codes = shape.tokens * PaddedDim(shape.dim)};
}

void EncodeFp8(const Isa& /*isa*/, const Transcoding& move, float* tile) {
  std::transform(tile, tile + Fp8Bytes(move.to.format, move.shape).codes,
                 move.to.codes, ToFp8);
}

void DecodeFp8(const Isa& /*isa*/, const Page& page, const PageShape& shape,
               float* tile) {
  std::transform(
      page.codes, page.codes + Fp8Bytes(page.format, shape).codes, tile,
      [](std::byte code) { return kValues[static_cast<size_t>(code)]; });
}

}  // namespace

extern const Codec kFp8Codec = {Basis::kPlain, Fp8Bytes, EncodeFp8, DecodeFp8};

}  // namespace kvtide::kernels
