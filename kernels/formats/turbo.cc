// turbo3 and turbo4: rotated rows on Gaussian levels. See levels.h.

#include "kernels/format.h"
#include "kernels/formats/levels.h"

namespace kvtide::kernels {
namespace {

template <const auto& kLevels>
constexpr Codec kTurboCodec = {
    .basis = Basis::kRotated,
    .bytes = [](Format,
                const PageShape& shape) { return LevelBytes(kLevels, shape); },
    .encode =
        [](const Isa&, const Transcoding& move, float* tile) {
          StoreScales(move, tile);
          StoreCodes(kLevels, move, tile);
        },
    .decode = [](const Isa&, const Page& page, const PageShape& shape,
                 float* tile) { DecodeLevels(kLevels, page, shape, tile); },
    .has_f16_range = true};

}  // namespace

extern const Codec kTurbo3Codec = kTurboCodec<kThreeBitLevels>;
extern const Codec kTurbo4Codec = kTurboCodec<kFourBitLevels>;

}  // namespace kvtide::kernels
