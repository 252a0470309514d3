// The table of page formats, and conversion between any two of them.

#ifndef KVTIDE_KERNELS_FORMAT_H_
#define KVTIDE_KERNELS_FORMAT_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/backend.h"
#include "kernels/isa.h"
#include "kernels/page.h"

namespace kvtide::kernels {

struct PageBytes {
  int codes = 0;
  int scales = 0;
};

// A *tile* is a page as floats, [tokens, PaddedDim(dim)], in the codec's basis.
struct Codec {
  Basis basis;
  PageBytes (*bytes)(Format format, const PageShape& shape);
  // Fills `move.to` from `tile`, which it may overwrite. The tile holds the
  // rows of `move.from`.
  void (*encode)(const Isa& isa, const Transcoding& move, float* tile);
  void (*decode)(const Isa& isa, const Page& page, const PageShape& shape,
                 float* tile);
  int dim_multiple = 1;        // Of the head sizes that it takes.
  bool has_f16_range = false;  // Larger numbers would overflow its scales.
};

inline constexpr int kTileFloats = kPageTokens * kMaxDim;

const Codec& CodecOf(Format format);
absl::string_view FormatName(Format format);
absl::StatusOr<Format> FormatNamed(absl::string_view name);

inline PageBytes BytesOf(Format format, const PageShape& shape) {
  return CodecOf(format).bytes(format, shape);
}

// Decodes any page into a tile in the given basis.
void Decode(const Isa& isa, const Page& page, const PageShape& shape,
            Basis basis, float* tile);

// Carries out one move, through a tile on the stack.
void Transcode(const Isa& isa, const Transcoding& move);

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_FORMAT_H_
