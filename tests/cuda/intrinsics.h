// The emulator's version of kernels/cuda/device/intrinsics.cuh. NaN and numbers
// out of range fare as PTX says.

#ifndef KVTIDE_TESTS_CUDA_INTRINSICS_H_
#define KVTIDE_TESTS_CUDA_INTRINSICS_H_

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numbers>

#include "kernels/cuda/launch.h"
#include "kernels/half.h"
#include "tests/cuda/block_runner.h"
#include "tests/cuda/warp_operations.h"

#define KVTIDE_DEVICE inline
// A program may also hold nvcc's kernels, which have the same names.
#define KVTIDE_KERNEL(threads, blocks) static
#define KVTIDE_UNROLL
#define KVTIDE_NO_UNROLL

namespace kvtide::kernels::cuda {

inline int Thread() { return test::running.thread; }
inline Grid Block() { return test::running.block; }

template <typename T>
T& Shared() {
  return *reinterpret_cast<T*>(test::running.shared);
}

template <typename T>
T& At(T* array, int64_t index = 0) {
  // After a race, either may be any number.
  T* element = std::bit_cast<T*>(std::bit_cast<uintptr_t>(array) +
                                 static_cast<uintptr_t>(index) * sizeof(T));
  if (test::LikelyRange(element).Holds(element, sizeof(T)) &&
      reinterpret_cast<uintptr_t>(element) % alignof(T) == 0) {
    return *element;
  }
  return *static_cast<T*>(test::Access(element, sizeof(T), alignof(T)));
}

inline void Prefetch(const std::byte* address) { At(address); }

template <int Number>
void MarkPath() {}

inline void SyncBlock(const char* file = __builtin_FILE(),
                      int line = __builtin_LINE()) {
  test::WaitForBlock({file, line});
}

template <int N>
void ShuffleXor(const float (&values)[N], int mask, float (&others)[N]) {
  std::copy_n(values, N, others);
  test::Meet(test::Shuffle{values, others, N, mask}, {"a shuffle", N});
}

inline uint32_t Ballot(bool holds) {
  return test::Meet(test::Vote{holds}, {"a vote", 0}).bits;
}
inline uint32_t LargestInWarp(uint32_t value) {
  return test::Meet(test::Largest{value}, {"a reduction", 0}).value;
}
inline int LowestBit(uint32_t bits) { return std::countr_zero(bits); }
inline int CountBits(uint32_t bits) { return std::popcount(bits); }

inline void AtomicOr(uint32_t& word, uint32_t bits) { word |= bits; }
inline void AtomicMax(uint32_t& word, uint32_t value) {
  word = std::max(word, value);
}
inline void AtomicAdd(double& sum, double value) { sum += value; }

inline uint32_t PickBytes(uint32_t low, uint32_t high, uint32_t choice) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t picked = 0;
  for (int i = 0; i < 4; ++i) {
    picked |= (bytes >> (choice >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  }
  return picked;
}
inline uint32_t RotateRight(uint32_t word, int bits) {
  return std::rotr(word, bits);
}

inline float Exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float Log2(float x) { return std::log2(x < 0x1p-126F ? 0 : x); }
inline float RoundedProduct(float a, float b) {
  const volatile float product = a * b;
  return product;
}
inline int Truncate(float x) {
  return std::isnan(x)
             ? 0
             : static_cast<int>(std::clamp<double>(x, INT32_MIN, INT32_MAX));
}

inline void SinCos(float turns, float& sine, float& cosine) {
  sine = std::sin(2 * std::numbers::pi_v<float> * turns);
  cosine = std::cos(2 * std::numbers::pi_v<float> * turns);
}

inline float WidenF16(uint16_t bits) { return FromF16(bits); }

template <DType T>
uint32_t MakePair(float first, float second) {
  return test::Narrow(T, first) | uint32_t{test::Narrow(T, second)} << 16;
}

template <DType T>
uint32_t PairFma(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int i) {
    return test::Widen(T, a, i) * test::Widen(T, b, i) + test::Widen(T, c, i);
  };
  return MakePair<T>(half(0), half(1));
}

inline void LoadMatrices(const void* row, uint32_t (&pairs)[4]) {
  std::fill_n(pairs, 4, 0);
  test::Meet(test::MatrixLoad{row, pairs}, {"an ldmatrix", 0});
}

template <DType T>
void MultiplyAdd(const uint32_t (&a)[4], const uint32_t (&b)[4][2],
                 float (&c)[4][4]) {
  test::Meet(test::Product{T, a, b, c}, {"an mma", static_cast<int>(T)});
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_TESTS_CUDA_INTRINSICS_H_
