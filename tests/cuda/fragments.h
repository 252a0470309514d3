// Which lane and register has which element of a matrix, in mma.m16n8k16 and in
// ldmatrix.x4. The emulator follows these, and cute_layouts.cu checks them
// against NVIDIA's own. An element `i` counts 16-bit numbers, or floats in C.

#ifndef KVTIDE_TESTS_CUDA_FRAGMENTS_H_
#define KVTIDE_TESTS_CUDA_FRAGMENTS_H_

namespace kvtide::test {

struct Cell {
  int row;
  int column;
};

// C (16 x 8) += A (16 x 16) B (16 x 8).
constexpr Cell CellOfA(int lane, int i) {
  return {lane / 4 + i / 2 % 2 * 8, lane % 4 * 2 + i % 2 + i / 4 * 8};
}
constexpr Cell CellOfB(int lane, int i) {
  return {lane % 4 * 2 + i % 2 + i / 2 * 8, lane / 4};
}
constexpr Cell CellOfC(int lane, int i) {
  return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2};
}

// Its row is the lane that named the address.
constexpr Cell CellLoaded(int lane, int i) {
  return {i / 2 * 8 + lane / 4, lane % 4 * 2 + i % 2};
}

}  // namespace kvtide::test

#endif  // KVTIDE_TESTS_CUDA_FRAGMENTS_H_
