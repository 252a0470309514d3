// What the lanes of a warp do together. All 32 must make each call.
//
// A warp holds a row of D channels with channel 32 i + l as number i of lane l.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_WARP_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_WARP_CUH_

#include <bit>
#include <cmath>
#include <cstdint>

#include "kernels/cuda/launch.h"
#include "kernels/rotation.h"

namespace kvtide::kernels::cuda {

KVTIDE_DEVICE int Lane() { return Thread() & (kLanes - 1); }
KVTIDE_DEVICE int Warp() {
  return static_cast<int>(static_cast<unsigned>(Thread()) / kLanes);
}

// N numbers that load and store as one vector, or as few as can be.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

// Afterwards every lane has each value's sum or maximum over its Lanes.
template <int Lanes, int N, typename Combine>
KVTIDE_DEVICE void WarpReduce(float (&values)[N], Combine combine) {
  KVTIDE_UNROLL
  for (int mask = Lanes / 2; mask > 0; mask /= 2) {
    float others[N];
    ShuffleXor(values, mask, others);
    KVTIDE_UNROLL
    for (int i = 0; i < N; ++i) values[i] = combine(values[i], others[i]);
  }
}
template <int N>
KVTIDE_DEVICE void WarpSum(float (&values)[N]) {
  WarpReduce<kLanes>(values, [](float a, float b) { return a + b; });
}
template <int N>
KVTIDE_DEVICE void WarpMax(float (&values)[N]) {
  WarpReduce<kLanes>(values, [](float a, float b) { return fmaxf(a, b); });
}

// Of numbers that have no sign. NaN is the largest of all.
KVTIDE_DEVICE float LargestMagnitude(float magnitude) {
  return std::bit_cast<float>(
      LargestInWarp(std::bit_cast<uint32_t>(magnitude)));
}

// The rest work on several rows at once, laid end to end in `rows`, and on one
// block of each: Width of a lane's numbers, from First on.

template <int D, int First, int Width, int Size>
KVTIDE_DEVICE void Hadamard(float (&rows)[Size]) {
  constexpr int kOwn = D / kLanes;
  constexpr int kCount = Size / kOwn * Width;
  float block[kCount];
  KVTIDE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    block[i] = rows[i / Width * kOwn + First + i % Width];
  }
  KVTIDE_UNROLL
  for (int mask = 1; mask < kLanes; mask *= 2) {
    float others[kCount];
    ShuffleXor(block, mask, others);
    const float sign = (Lane() & mask) != 0 ? -1.0F : 1.0F;
    KVTIDE_UNROLL
    for (int i = 0; i < kCount; ++i) block[i] = sign * block[i] + others[i];
  }
  KVTIDE_UNROLL
  for (int half = 1; half < Width; half *= 2) {
    KVTIDE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if ((i & half) != 0) continue;
      const float difference = block[i] - block[i | half];
      block[i] += block[i | half];
      block[i | half] = difference;
    }
  }
  const float norm = 1 / sqrtf(Width * kLanes);
  KVTIDE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    rows[i / Width * kOwn + First + i % Width] = block[i] * norm;
  }
}

template <int D, int First, int Width, int Size>
KVTIDE_DEVICE void FlipSigns(float (&rows)[Size]) {
  if constexpr (Width > 0) {
    constexpr int kLast = Width - 1;
    constexpr auto kFlips = static_cast<uint32_t>(
        FlippedChannels(First == 0 ? kFrontSeed : kBackSeed, kLast / 2) >>
        kLast % 2 * kLanes);
    KVTIDE_UNROLL
    for (int i = First + kLast; i < Size; i += D / kLanes) {
      if ((kFlips >> Lane() & 1) != 0) rows[i] = -rows[i];
    }
    FlipSigns<D, First, kLast>(rows);
  }
}

template <int D>
inline constexpr int kBlockWidth = std::bit_floor<unsigned>(D / kLanes);
template <int D>
inline constexpr int kBackBlock = D / kLanes - kBlockWidth<D>;

// The transform of rotation.h, and its inverse.
template <int D, int Size>
KVTIDE_DEVICE void RotateRows(float (&rows)[Size]) {
  FlipSigns<D, 0, kBlockWidth<D>>(rows);
  Hadamard<D, 0, kBlockWidth<D>>(rows);
  if constexpr (kBackBlock<D> != 0) {
    FlipSigns<D, kBackBlock<D>, kBlockWidth<D>>(rows);
    Hadamard<D, kBackBlock<D>, kBlockWidth<D>>(rows);
  }
}
template <int D, int Size>
KVTIDE_DEVICE void UnrotateRows(float (&rows)[Size]) {
  if constexpr (kBackBlock<D> != 0) {
    Hadamard<D, kBackBlock<D>, kBlockWidth<D>>(rows);
    FlipSigns<D, kBackBlock<D>, kBlockWidth<D>>(rows);
  }
  Hadamard<D, 0, kBlockWidth<D>>(rows);
  FlipSigns<D, 0, kBlockWidth<D>>(rows);
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_WARP_CUH_
