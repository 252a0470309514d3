// The emulator's version of kernels/cuda/device/intrinsics.cuh.

#ifndef KVTIDE_TESTS_CUDA_INTRINSICS_H_
#define KVTIDE_TESTS_CUDA_INTRINSICS_H_

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numbers>

#include "kernels/cuda/launch.h"
#include "kernels/half.h"
#include "tests/cuda/block_runner.h"

#define KVTIDE_DEVICE inline
#define KVTIDE_KERNEL(blocks)
#define KVTIDE_UNROLL

namespace kvtide::kernels::cuda {

inline int Thread() { return test::running.thread; }
inline Grid Block() { return test::running.block; }

template <typename T>
T& Shared() {
  return *reinterpret_cast<T*>(test::running.shared);
}

template <typename T>
T& At(T* array, int64_t index = 0) {
  T* element = array + index;
  if (test::LikelyRange(element).Holds(element, sizeof(T)) &&
      reinterpret_cast<uintptr_t>(element) % alignof(T) == 0) {
    return *element;
  }
  return *static_cast<T*>(test::Access(element, sizeof(T), alignof(T)));
}

inline void Prefetch(const std::byte* address) { At(address); }

inline void SyncBlock(const char* file = __builtin_FILE(),
                      int line = __builtin_LINE()) {
  test::WaitForBlock({file, line});
}
inline void SyncWarp(const char* file = __builtin_FILE(),
                     int line = __builtin_LINE()) {
  test::WaitForWarp({file, line});
}

template <int N>
void ShuffleXor(const float (&values)[N], int mask, float (&others)[N]) {
  static_assert(N <= test::kMostShuffled);
  std::copy_n(test::Exchange(values, N, mask, {"a shuffle", N}), N, others);
}

inline void AtomicOr(uint32_t& shared_word, uint32_t bits) {
  shared_word |= bits;
}

template <typename Byte, typename Sum>
Sum DotBytes(uint32_t a, uint32_t b, Sum sum) {
  for (int shift = 0; shift < 32; shift += 8) {
    sum += static_cast<Byte>(a >> shift) * static_cast<Byte>(b >> shift);
  }
  return sum;
}
inline int32_t DotSigned(uint32_t a, uint32_t b, int32_t sum) {
  return DotBytes<int8_t>(a, b, sum);
}
inline uint32_t DotUnsigned(uint32_t a, uint32_t b, uint32_t sum) {
  return DotBytes<uint8_t>(a, b, sum);
}

inline float Exp(float x) { return x < -100 ? 0 : std::exp(x); }

inline void SinCos(float turns, float& sine, float& cosine) {
  sine = std::sin(2 * std::numbers::pi_v<float> * turns);
  cosine = std::cos(2 * std::numbers::pi_v<float> * turns);
}

inline float WidenF16(uint16_t bits) { return FromF16(bits); }
inline uint16_t NarrowF16(float value) {
  return std::isnan(value) ? 0x7fff : ToF16(value);
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_TESTS_CUDA_INTRINSICS_H_
