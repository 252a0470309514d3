// What the lanes of a warp do together. All 32 must make each call.
//
// A warp holds a row of D channels as D / 32 consecutive ones in each lane.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_WARP_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_WARP_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/launch.h"
#include "kernels/rotation.h"

namespace kvtide::kernels::cuda {

KVTIDE_DEVICE int Lane() { return Thread() % kLanes; }
KVTIDE_DEVICE int Warp() { return Thread() / kLanes; }

// N numbers that load and store as one vector, or as few as can be.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

// Afterwards every lane has each value's sum over the warp, or its maximum.
template <int N, typename Combine>
KVTIDE_DEVICE void WarpReduce(float (&values)[N], Combine combine) {
  KVTIDE_UNROLL
  for (int mask = kLanes / 2; mask > 0; mask /= 2) {
    float others[N];
    ShuffleXor(values, mask, others);
    KVTIDE_UNROLL
    for (int i = 0; i < N; ++i) values[i] = combine(values[i], others[i]);
  }
}
template <int N>
KVTIDE_DEVICE void WarpSum(float (&values)[N]) {
  WarpReduce(values, [](float a, float b) { return a + b; });
}
template <int N>
KVTIDE_DEVICE void WarpMax(float (&values)[N]) {
  WarpReduce(values, [](float a, float b) { return fmaxf(a, b); });
}

// The rest work on several rows at once, laid end to end in `rows`.
template <int D, int Size>
KVTIDE_DEVICE void Hadamard(float (&rows)[Size]) {
  KVTIDE_UNROLL
  for (int half = 1; half < D / kLanes; half *= 2) {
    KVTIDE_UNROLL
    for (int i = 0; i < Size; ++i) {
      if ((i & half) != 0) continue;
      const float difference = rows[i] - rows[i | half];
      rows[i] += rows[i | half];
      rows[i | half] = difference;
    }
  }
  KVTIDE_UNROLL
  for (int mask = 1; mask < kLanes; mask *= 2) {
    float others[Size];
    ShuffleXor(rows, mask, others);
    const float sign = (Lane() & mask) != 0 ? -1.0F : 1.0F;
    KVTIDE_UNROLL
    for (int i = 0; i < Size; ++i) rows[i] = sign * rows[i] + others[i];
  }
  const float norm = 1 / sqrtf(D);
  KVTIDE_UNROLL
  for (int i = 0; i < Size; ++i) rows[i] *= norm;
}

template <int D, int Size>
KVTIDE_DEVICE void FlipSigns(float (&rows)[Size]) {
  constexpr uint64_t k0 = FlippedChannels(kFrontSeed, 0);
  constexpr uint64_t k1 = FlippedChannels(kFrontSeed, 1);
  constexpr uint64_t k2 = FlippedChannels(kFrontSeed, 2);
  constexpr uint64_t k3 = FlippedChannels(kFrontSeed, 3);
  const int first = Lane() * (D / kLanes);
  const uint64_t word =
      first < 128 ? (first < 64 ? k0 : k1) : (first < 192 ? k2 : k3);
  const auto flips = static_cast<uint32_t>(word >> first % 64);
  KVTIDE_UNROLL
  for (int i = 0; i < Size; ++i) {
    if ((flips >> i % (D / kLanes) & 1) != 0) rows[i] = -rows[i];
  }
}

// The transform of rotation.h, and its inverse.
template <int D, int Size>
KVTIDE_DEVICE void RotateRows(float (&rows)[Size]) {
  FlipSigns<D>(rows);
  Hadamard<D>(rows);
}
template <int D, int Size>
KVTIDE_DEVICE void UnrotateRows(float (&rows)[Size]) {
  Hadamard<D>(rows);
  FlipSigns<D>(rows);
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_WARP_CUH_
