#include "kernels/format.h"

#include <cstddef>
#include <iterator>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/rotation.h"

namespace kvtide::kernels {

// Defined in formats/.
extern const Codec kHotCodec, kTideCodec, kInt2Codec, kQ8Codec, kQ5Codec,
    kQ4Codec, kFp8Codec, kTurbo3Codec, kTurbo4Codec, kNvmCodec;

namespace {

struct FormatRow {
  const char* name;
  const Codec* codec;
};

// Indexed by Format, whose named values come first.
constexpr FormatRow kFormats[] = {
    {"f16", &kHotCodec},       {"bf16", &kHotCodec},
    {"f32", &kHotCodec},       {"tide8", &kTideCodec},
    {"tide4", &kTideCodec},    {"tide2", &kTideCodec},
    {"int2", &kInt2Codec},     {"q8_0", &kQ8Codec},
    {"q5_1", &kQ5Codec},       {"q4_0", &kQ4Codec},
    {"fp8", &kFp8Codec},       {"turbo3", &kTurbo3Codec},
    {"turbo4", &kTurbo4Codec}, {"nvm4", &kNvmCodec},
};

}  // namespace

const Codec& CodecOf(Format format) {
  return *kFormats[static_cast<size_t>(format)].codec;
}

absl::string_view FormatName(Format format) {
  return kFormats[static_cast<size_t>(format)].name;
}

absl::StatusOr<Format> FormatNamed(absl::string_view name) {
  std::string known;
  for (size_t i = 0; i < std::size(kFormats); ++i) {
    if (name == kFormats[i].name) return static_cast<Format>(i);
    absl::StrAppend(&known, i == 0 ? "" : ", ", kFormats[i].name);
  }
  return absl::InvalidArgumentError(absl::StrCat("unknown KV type \"",
                                                 absl::Utf8SafeCEscape(name),
                                                 "\"; use one of ", known));
}

void Decode(const Isa& isa, const Page& page, const PageShape& shape,
            Basis basis, float* tile) {
  const Codec& codec = CodecOf(page.format);
  codec.decode(isa, page, shape, tile);
  if (codec.basis == basis) return;
  (basis == Basis::kRotated ? Rotate : Unrotate)(isa, tile, shape.tokens,
                                                 PaddedDim(shape.dim));
}

void Transcode(const Isa& isa, const Transcoding& move) {
  alignas(64) float tile[kTileFloats];
  const Codec& codec = CodecOf(move.to.format);
  Decode(isa, move.from, move.shape, codec.basis, tile);
  codec.encode(isa, move, tile);
}

}  // namespace kvtide::kernels
