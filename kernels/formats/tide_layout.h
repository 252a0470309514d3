// Where things are in a tide2, tide4 or tide8 page, which always holds
// kPageTokens rows of `width` = PaddedDim(dim) channels in the rotated basis:
//
//   row[t] = mean + scale[t] * (code[t] - TideCenter(bits))
//
// Page::scales holds the 32 scales as bf16. For keys, the mean's scale (f32)
// and the mean (int8) follow; values have no mean.

#ifndef KVTIDE_KERNELS_FORMATS_TIDE_LAYOUT_H_
#define KVTIDE_KERNELS_FORMATS_TIDE_LAYOUT_H_

#include "kernels/page.h"

namespace kvtide::kernels {

inline constexpr int kTideMeanScaleOffset = kPageTokens * 2;
inline constexpr int kTideMeanOffset = kTideMeanScaleOffset + 4;

// A row with less energy than this is coded as zero: its squares underflow.
inline constexpr float kTideLeastEnergy = 1e-32F;

constexpr bool IsTide(Format format) {
  return format >= Format::kTide8 && format <= Format::kTide2;
}

constexpr int TideBits(Format format) {
  return 8 >> (static_cast<int>(format) - static_cast<int>(Format::kTide8));
}

constexpr float TideCenter(int bits) {
  return static_cast<float>((1 << bits) - 1) / 2;
}

// The best uniform step for a Gaussian, as a share of its standard deviation.
constexpr float TideStep(int bits) {
  if (bits == 2) return 0.9955F;
  return bits == 4 ? 0.335F : 0.0308F;
}

struct CodeSlot {
  int byte;
  int shift;
};

// 8-bit codes are row-major. Narrower ones come in groups of 32 bytes, arranged
// for four-way byte dot products (maddubs, dp4a) with no horizontal sum: keys
// as 8 tokens x 4 channels, and values as 8 channels x 4 tokens. The higher
// bits of each byte hold the same channel of later tokens.
constexpr CodeSlot TideSlot(Role role, int bits, int width, int token,
                            int channel) {
  if (bits == 8) return {token * width + channel, 0};
  const int per_byte = 8 / bits;
  if (role == Role::kKeys) {
    const int field = token / 8;
    const int group = channel / 4 * (bits / 2) + field / per_byte;
    return {group * 32 + token % 8 * 4 + channel % 4, field % per_byte * bits};
  }
  const int field = token / 4;
  const int group = channel / 8 * bits + field / per_byte;
  return {group * 32 + channel % 8 * 4 + token % 4, field % per_byte * bits};
}

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_FORMATS_TIDE_LAYOUT_H_
