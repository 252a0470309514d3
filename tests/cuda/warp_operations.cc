#include "tests/cuda/warp_operations.h"

#include <algorithm>
#include <cstdlib>

#include "tests/cuda/fragments.h"

namespace kvtide::test {

void Shuffle::Run(std::span<Shuffle* const> lanes) {
  for (int lane = 0; lane < 32; ++lane) {
    const Shuffle& own = *lanes[lane];
    const float* values = lanes[lane ^ own.mask]->values;
    for (int i = 0; i < own.count; ++i) own.others[i] = values[i];
  }
}

void Vote::Run(std::span<Vote* const> lanes) {
  uint32_t bits = 0;
  for (int lane = 0; lane < 32; ++lane) {
    if (lanes[lane]->holds) bits |= 1U << lane;
  }
  for (Vote* lane : lanes) lane->bits = bits;
}

void Largest::Run(std::span<Largest* const> lanes) {
  const uint32_t largest = std::ranges::max(lanes, {}, &Largest::value)->value;
  for (Largest* lane : lanes) lane->value = largest;
}

void MatrixLoad::Run(std::span<MatrixLoad* const> lanes) {
  for (int lane = 0; lane < 32; ++lane) {
    if (reinterpret_cast<uintptr_t>(lanes[lane]->row) % 16 != 0) std::abort();
    for (int i = 0; i < 8; ++i) {
      const auto [row, column] = CellLoaded(lane, i);
      lanes[lane]->pairs[i / 2] |=
          uint32_t{kernels::LoadAt<uint16_t>(lanes[row]->row, column)}
          << i % 2 * 16;
    }
  }
}

void Product::Run(std::span<Product* const> lanes) {
  const DType type = lanes[0]->type;
  float a[16][16];
  float b[16][32];  // All four, side by side.
  for (int lane = 0; lane < 32; ++lane) {
    const Product& own = *lanes[lane];
    for (int i = 0; i < 8; ++i) {
      const auto [row, column] = CellOfA(lane, i);
      a[row][column] = Widen(type, own.a[i / 2], i % 2);
    }
    for (int i = 0; i < 16; ++i) {
      const auto [row, column] = CellOfB(lane, i % 4);
      b[row][i / 4 * 8 + column] = Widen(type, own.b[i / 4][i % 4 / 2], i % 2);
    }
  }
  float c[16][32] = {};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < 32; ++n) c[row][n] += a[row][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 16; ++i) {
      const auto [row, column] = CellOfC(lane, i % 4);
      lanes[lane]->c[i / 4][i % 4] += c[row][i / 4 * 8 + column];
    }
  }
}

}  // namespace kvtide::test
