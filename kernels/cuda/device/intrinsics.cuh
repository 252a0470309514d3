// All that the kernels ask of the hardware. It is included before them, and the
// emulator gives them the same names in place of it.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_INTRINSICS_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_INTRINSICS_CUH_

#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/launch.h"
#include "kernels/half.h"

#define KVTIDE_DEVICE __device__ __forceinline__
// That many blocks must fit the registers of one multiprocessor.
#define KVTIDE_KERNEL(blocks) __global__ __launch_bounds__(kThreads, blocks)
// An array stays in registers only if every index into it is a constant.
#define KVTIDE_UNROLL _Pragma("unroll")

namespace kvtide::kernels::cuda {

KVTIDE_DEVICE int Thread() { return threadIdx.x; }
KVTIDE_DEVICE Grid Block() {
  return {static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.y),
          static_cast<int>(blockIdx.z)};
}

template <typename T>
KVTIDE_DEVICE T& Shared() {
  extern __shared__ __align__(16) unsigned char shared_memory[];
  return *reinterpret_cast<T*>(shared_memory);
}

// Element `index` of an array in device memory.
template <typename T>
KVTIDE_DEVICE T& At(T* array, int64_t index = 0) {
  __builtin_assume(__isGlobal(array));
  return array[index];
}

KVTIDE_DEVICE void Prefetch(const std::byte* address) {
  asm volatile(
      "prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

KVTIDE_DEVICE void SyncBlock() { __syncthreads(); }
KVTIDE_DEVICE void SyncWarp() { __syncwarp(); }

// Gives each lane the `values` of the lane whose number is its own xor `mask`.
template <int N>
KVTIDE_DEVICE void ShuffleXor(const float (&values)[N], int mask,
                              float (&others)[N]) {
  KVTIDE_UNROLL
  for (int i = 0; i < N; ++i) {
    others[i] = __shfl_xor_sync(0xffffffffU, values[i], mask);
  }
}

KVTIDE_DEVICE void AtomicOr(uint32_t& shared_word, uint32_t bits) {
  atomicOr(&shared_word, bits);
}

// `sum` plus the dot product of four bytes with four bytes.
KVTIDE_DEVICE int32_t DotSigned(uint32_t a, uint32_t b, int32_t sum) {
  return __dp4a(static_cast<int>(a), static_cast<int>(b), sum);
}
KVTIDE_DEVICE uint32_t DotUnsigned(uint32_t a, uint32_t b, uint32_t sum) {
  return __dp4a(a, b, sum);
}

KVTIDE_DEVICE float Exp(float x) { return __expf(x); }

// Of an angle in whole turns.
KVTIDE_DEVICE void SinCos(float turns, float& sine, float& cosine) {
  sincospif(2 * turns, &sine, &cosine);
}

KVTIDE_DEVICE float WidenF16(uint16_t bits) {
  return __half2float(__ushort_as_half(bits));
}
// Saturates.
KVTIDE_DEVICE uint16_t NarrowF16(float value) {
  return __half_as_ushort(
      __float2half_rn(fminf(fmaxf(value, -kMaxF16), kMaxF16)));
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_INTRINSICS_CUH_
