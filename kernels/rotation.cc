#include "kernels/rotation.h"

#include <array>
#include <bit>
#include <cstdint>

#include "kernels/isa.h"
#include "kernels/page.h"

namespace kvtide::kernels {
namespace {

using Signs = std::array<float, kMaxDim>;

constexpr Signs MakeSigns(uint64_t seed) {
  Signs signs{};
  for (int word = 0; word < kMaxDim / 64; ++word) {
    const uint64_t flips = FlippedChannels(seed, word);
    for (int i = 0; i < 64; ++i) {
      signs[64 * word + i] = (flips >> i & 1) != 0 ? -1.0F : 1.0F;
    }
  }
  return signs;
}

constexpr Signs kFrontSigns = MakeSigns(kFrontSeed);
constexpr Signs kBackSigns = MakeSigns(kBackSeed);

void Flip(const Signs& signs, float* row, int size) {
  for (int i = 0; i < size; ++i) row[i] *= signs[i];
}

int BlockSize(int width) {
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(width)));
}

}  // namespace

void Rotate(const Isa& isa, float* array, int rows, int width) {
  const int block = BlockSize(width);
  for (float* row = array; row != array + rows * width; row += width) {
    Flip(kFrontSigns, row, block);
    isa.hadamard(row, block);
    if (block == width) continue;
    Flip(kBackSigns, row + width - block, block);
    isa.hadamard(row + width - block, block);
  }
}

void Unrotate(const Isa& isa, float* array, int rows, int width) {
  const int block = BlockSize(width);
  for (float* row = array; row != array + rows * width; row += width) {
    if (block != width) {
      isa.hadamard(row + width - block, block);
      Flip(kBackSigns, row + width - block, block);
    }
    isa.hadamard(row, block);
    Flip(kFrontSigns, row, block);
  }
}

}  // namespace kvtide::kernels
