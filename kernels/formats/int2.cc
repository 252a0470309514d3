// QEvict's int2: asymmetric 2-bit codes with an f16 scale and zero for each
// group. A group is one channel of the keys, taken before RoPE, or one token of
// the values.
//
// Page::codes is [tokens / 4, dim]: a byte holds one channel of four tokens,
// the earliest in its low bits. Page::scales holds the scales, then the zeros.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/format.h"
#include "kernels/half.h"
#include "kernels/rope.h"

namespace kvtide::kernels {
namespace {

int Groups(const PageShape& shape) {
  return shape.role == Role::kKeys ? shape.dim : shape.tokens;
}

PageBytes Int2Bytes(Format /*format*/, const PageShape& shape) {
  return {.codes = CeilDiv(shape.tokens, 4) * shape.dim,
          .scales = Groups(shape) * 4};
}

void EncodeInt2(const Isa& /*isa*/, const Transcoding& move, float* tile) {
  const PageShape& shape = move.shape;
  const bool keys = shape.role == Role::kKeys;
  const int width = PaddedDim(shape.dim);
  if (keys && shape.rope != nullptr) {
    shape.rope->Undo(tile, shape.tokens, width, shape.position);
  }
  std::memset(move.to.codes, 0, Int2Bytes(Format::kInt2, shape).codes);
  const int groups = Groups(shape);
  const int members = keys ? shape.tokens : shape.dim;
  const int stride = keys ? width : 1;
  for (int g = 0; g < groups; ++g) {
    const float* group = tile + (keys ? g : g * width);
    float low = group[0];
    float high = group[0];
    for (int m = 1; m < members; ++m) {
      low = std::min(low, group[m * stride]);
      high = std::max(high, group[m * stride]);
    }
    const float zero = FromF16(ToF16(low));
    float scale = FromF16(ToF16((high - low) / 3));
    if (scale == 0) scale = 1;
    StoreAt(move.to.scales, g, ToF16(scale));
    StoreAt(move.to.scales, groups + g, ToF16(zero));
    for (int m = 0; m < members; ++m) {
      const int64_t code =
          std::lrint(std::clamp((group[m * stride] - zero) / scale, 0.F, 3.F));
      const int token = keys ? m : g;
      move.to.codes[token / 4 * shape.dim + (keys ? g : m)] |=
          static_cast<std::byte>(code << (token % 4 * 2));
    }
  }
}

void DecodeInt2(const Isa& isa, const Page& page, const PageShape& shape,
                float* tile) {
  const bool keys = shape.role == Role::kKeys;
  const int dim = shape.dim;
  const int width = PaddedDim(dim);
  const int groups = Groups(shape);
  float scales[kMaxDim];
  float zeros[kMaxDim];
  isa.load_row(page.scales, DType::kF16, groups, scales);
  isa.load_row(page.scales + groups * 2, DType::kF16, groups, zeros);
  for (int t = 0; t < shape.tokens; ++t) {
    const std::byte* codes = page.codes + t / 4 * dim;
    float* row = tile + t * width;
    for (int c = 0; c < dim; ++c) {
      row[c] =
          static_cast<float>((static_cast<int>(codes[c]) >> t % 4 * 2) & 3);
    }
    if (keys) {
      for (int c = 0; c < dim; ++c) row[c] = row[c] * scales[c] + zeros[c];
    } else {
      for (int c = 0; c < dim; ++c) row[c] = row[c] * scales[t] + zeros[t];
    }
    std::fill(row + dim, row + width, 0.0F);
  }
  if (keys && shape.rope != nullptr) {
    shape.rope->Apply(tile, shape.tokens, width, shape.position);
  }
}

}  // namespace

extern const Codec kInt2Codec = {Basis::kPlain, Int2Bytes, EncodeInt2,
                                 DecodeInt2};

}  // namespace kvtide::kernels
