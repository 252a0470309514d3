// The fixed orthogonal transform that spreads a row's outliers over all of its
// channels before the tide formats code it.

#ifndef KVTIDE_KERNELS_ROTATION_H_
#define KVTIDE_KERNELS_ROTATION_H_

#include <cstdint>

namespace kvtide::kernels {

struct Isa;

inline constexpr uint64_t kFrontSeed = 1;
inline constexpr uint64_t kBackSeed = 2;

// Bit i tells whether channel 64 * word + i of a block changes sign. They are
// the top bits of a linear congruential generator, and are part of the tide
// formats: changing them changes the meaning of every coded page.
constexpr uint64_t FlippedChannels(uint64_t seed, int word) {
  uint64_t bits = 0;
  for (int c = 0; c < 64 * (word + 1); ++c) {
    seed = seed * 6364136223846793005U + 1442695040888963407U;
    bits = bits >> 1 | (seed >> 63 << 63);
  }
  return bits;
}

// Both work in place on a [rows, width] array; `width` is a padded head size.
// A width that is no power of two gets two overlapping sign-flipped Hadamard
// blocks, one from each end, which mixes every channel with no more padding.
void Rotate(const Isa& isa, float* array, int rows, int width);
void Unrotate(const Isa& isa, float* array, int rows, int width);

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_ROTATION_H_
