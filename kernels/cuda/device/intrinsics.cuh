// All that the kernels ask of the hardware. It is included before them, and the
// emulator gives them the same names in place of it.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_INTRINSICS_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_INTRINSICS_CUH_

#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/launch.h"

#define KVTIDE_DEVICE __device__ __forceinline__
// That many blocks must fit the registers of one multiprocessor.
#define KVTIDE_KERNEL(threads, blocks) \
  __global__ __launch_bounds__(threads, blocks)
// An array stays in registers only if every index into it is a constant.
#define KVTIDE_UNROLL _Pragma("unroll")
#define KVTIDE_NO_UNROLL _Pragma("unroll 1")

namespace kvtide::kernels::cuda {

inline constexpr uint32_t kWholeWarp = 0xffffffffU;

// It is volatile so that all that follows from it is not worked out before a
// loop, and held in registers throughout.
KVTIDE_DEVICE int Thread() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  __builtin_assume(thread < kPromptWarps * kLanes);
  return static_cast<int>(thread);
}
KVTIDE_DEVICE Grid Block() {
  return {static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.y),
          static_cast<int>(blockIdx.z)};
}

template <typename T>
KVTIDE_DEVICE T& Shared() {
  extern __shared__ __align__(16) unsigned char shared_memory[];
  return *reinterpret_cast<T*>(shared_memory);
}

// Element `index` of an array in device or pinned memory.
template <typename T>
KVTIDE_DEVICE T& At(T* array, int64_t index = 0) {
  __builtin_assume(__isGlobal(array));
  return array[index];
}

KVTIDE_DEVICE void Prefetch(const std::byte* address) {
  asm volatile(
      "prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// Marks a path through a loop, for bench/sass.py to count its instructions.
template <int Number>
KVTIDE_DEVICE void MarkPath() {
#ifdef KVTIDE_MARK_PATHS
  asm volatile("pmevent.mask %0;" ::"n"(Number));
#endif
}

KVTIDE_DEVICE void SyncBlock() { __syncthreads(); }

// Gives each lane the `values` of the lane whose number is its own xor `mask`.
template <int N>
KVTIDE_DEVICE void ShuffleXor(const float (&values)[N], int mask,
                              float (&others)[N]) {
  KVTIDE_UNROLL
  for (int i = 0; i < N; ++i) {
    others[i] = __shfl_xor_sync(kWholeWarp, values[i], mask);
  }
}

// Bit i is what lane i gives.
KVTIDE_DEVICE uint32_t Ballot(bool holds) {
  return __ballot_sync(kWholeWarp, holds);
}
KVTIDE_DEVICE uint32_t LargestInWarp(uint32_t value) {
  return __reduce_max_sync(kWholeWarp, value);
}
KVTIDE_DEVICE int LowestBit(uint32_t bits) { return __ffs(bits) - 1; }
KVTIDE_DEVICE int CountBits(uint32_t bits) { return __popc(bits); }

KVTIDE_DEVICE void AtomicOr(uint32_t& word, uint32_t bits) {
  atomicOr(&word, bits);
}
KVTIDE_DEVICE void AtomicMax(uint32_t& word, uint32_t value) {
  atomicMax(&word, value);
}
KVTIDE_DEVICE void AtomicAdd(double& sum, double value) {
  atomicAdd(&sum, value);
}

// Nibble i of `choice` tells which of the eight bytes becomes byte i.
KVTIDE_DEVICE uint32_t PickBytes(uint32_t low, uint32_t high, uint32_t choice) {
  return __byte_perm(low, high, choice);
}
KVTIDE_DEVICE uint32_t RotateRight(uint32_t word, int bits) {
  return __funnelshift_r(word, word, bits);
}

KVTIDE_DEVICE float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
KVTIDE_DEVICE float Log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// A product that is never fused into a later sum.
KVTIDE_DEVICE float RoundedProduct(float a, float b) { return __fmul_rn(a, b); }
// NaN gives 0.
KVTIDE_DEVICE int Truncate(float x) { return __float2int_rz(x); }

// Of an angle in whole turns.
KVTIDE_DEVICE void SinCos(float turns, float& sine, float& cosine) {
  sincospif(2 * turns, &sine, &cosine);
}

KVTIDE_DEVICE float WidenF16(uint16_t bits) {
  return __half2float(__ushort_as_half(bits));
}

// A *pair* is two numbers of a 16-bit type in a word, the first in its low
// half.
template <DType T>
KVTIDE_DEVICE uint32_t MakePair(float first, float second) {
  uint32_t pair;
  if constexpr (T == DType::kF16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

// a * b + c, rounded once.
template <DType T>
KVTIDE_DEVICE uint32_t PairFma(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (T == DType::kF16) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// Loads four 8 x 8 matrices of 16-bit numbers from shared memory. Lane l names
// row l % 8 of matrix l / 8, and gets pair l % 4 of row l / 4 of each matrix.
KVTIDE_DEVICE void LoadMatrices(const void* row, uint32_t (&pairs)[4]) {
  asm volatile(
      "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
      : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))
      : "memory");
}

#define KVTIDE_MMA(type)                                                    \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "        \
               "{%0, %1, %2, %3};"                                          \
               : "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3]) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[n][0]),  \
                 "r"(b[n][1]))

// Adds to each of four 16 x 8 matrices the product of `a`, which is 16 x 16,
// and one of four that are 16 x 8. With g = lane / 4 and t = lane % 4:
//
//   a[i]     is row g + 8 (i % 2), and columns 2 t + 8 (i / 2) and the next;
//   b[n][i]  is column g, and rows 2 t + 8 i and the next;
//   c[n][i]  is row g + 8 (i / 2), and column 2 t + i % 2.
template <DType T>
KVTIDE_DEVICE void MultiplyAdd(const uint32_t (&a)[4],
                               const uint32_t (&b)[4][2], float (&c)[4][4]) {
  KVTIDE_UNROLL
  for (int n = 0; n < 4; ++n) {
    if constexpr (T == DType::kF16) {
      KVTIDE_MMA("f16");
    } else {
      KVTIDE_MMA("bf16");
    }
  }
}

#undef KVTIDE_MMA

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_INTRINSICS_CUH_
