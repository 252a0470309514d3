#include "kernels/rotation.h"

#include <array>
#include <bit>
#include <cstdint>

#include "kernels/isa.h"
#include "kernels/page.h"

namespace kvtide::kernels {
namespace {

using Signs = std::array<float, kMaxDim>;

// The top bits of a linear congruential generator. They are part of the tide
// formats: changing them changes the meaning of every coded page.
constexpr Signs MakeSigns(uint64_t state) {
  Signs signs{};
  for (float& sign : signs) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    sign = (state >> 63) != 0 ? -1.0F : 1.0F;
  }
  return signs;
}

constexpr Signs kFrontSigns = MakeSigns(1);
constexpr Signs kBackSigns = MakeSigns(2);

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
