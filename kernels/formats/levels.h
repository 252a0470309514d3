// What turbo3, turbo4 and nvm4 share. A rotated row is divided by its root mean
// square, and each channel takes the nearest of 8 or 16 ascending levels.
//
// Page::codes is the rows' codes, packed from the lowest bit up. Page::scales
// holds each row's root mean square as f16.

#ifndef KVTIDE_KERNELS_FORMATS_LEVELS_H_
#define KVTIDE_KERNELS_FORMATS_LEVELS_H_

#include <array>
#include <cstddef>
#include <span>

#include "kernels/format.h"
#include "kernels/page.h"

namespace kvtide::kernels {

using Levels = std::span<const float>;

template <size_t kHalf>
constexpr std::array<float, 2 * kHalf> Mirrored(
    const float (&positive)[kHalf]) {
  std::array<float, 2 * kHalf> levels{};
  for (size_t i = 0; i < kHalf; ++i) {
    levels[kHalf + i] = positive[i];
    levels[kHalf - 1 - i] = -positive[i];
  }
  return levels;
}

// Lloyd and Max's, for a unit Gaussian.
inline constexpr auto kThreeBitLevels =
    Mirrored({0.2451F, 0.7560F, 1.3439F, 2.1519F});
inline constexpr auto kFourBitLevels = Mirrored(
    {0.1284F, 0.3880F, 0.6568F, 0.9423F, 1.2562F, 1.6180F, 2.0690F, 2.7326F});

int NearestLevel(Levels levels, float value);

// Divides a row by its root mean square, and returns that.
float Normalize(std::span<float> row);

PageBytes LevelBytes(Levels levels, const PageShape& shape);
// Normalizes the rows of `tile`, and stores their scales.
void StoreScales(const Transcoding& move, float* tile);
void StoreCodes(Levels levels, const Transcoding& move, const float* tile);
void DecodeLevels(Levels levels, const Page& page, const PageShape& shape,
                  float* tile);

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_FORMATS_LEVELS_H_
