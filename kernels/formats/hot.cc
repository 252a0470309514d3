// f16, bf16 and f32: rows as the model made them, one after another.

#include "kernels/format.h"

namespace kvtide::kernels {
namespace {

PageBytes HotBytes(Format format, const PageShape& shape) {
  return {.codes = shape.tokens * shape.dim * ElementBytes(HotDType(format))};
}

void EncodeHot(const Isa& isa, const Transcoding& move, float* tile) {
  const int width = PaddedDim(move.shape.dim);
  for (int t = 0; t < move.shape.tokens; ++t) {
    isa.store_row(tile + t * width, move.shape.dim, HotDType(move.to.format),
                  move.to.codes + t * move.to.row_bytes);
  }
}

void DecodeHot(const Isa& isa, const Page& page, const PageShape& shape,
               float* tile) {
  const int width = PaddedDim(shape.dim);
  for (int t = 0; t < shape.tokens; ++t) {
    isa.load_row(page.codes + t * page.row_bytes, HotDType(page.format),
                 shape.dim, tile + t * width);
  }
}

}  // namespace

extern const Codec kHotCodec = {Basis::kPlain, HotBytes, EncodeHot, DecodeHot};

}  // namespace kvtide::kernels
