// The attention kernels for heads of 128, with their paths marked, for sass.py.

#define KVTIDE_MARK_PATHS

// clang-format off
#include "kernels/cuda/device/intrinsics.cuh"
#include "kernels/cuda/device/decode.cuh"
#include "kernels/cuda/device/prompt.cuh"
// clang-format on

namespace kvtide::kernels::cuda {

template __global__ void DecodeKernel<128>(const void* items);
template __global__ void PromptKernel<128>(const void* items);

}  // namespace kvtide::kernels::cuda
