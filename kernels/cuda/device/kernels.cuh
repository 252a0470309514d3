// Every kernel, for every head size.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_KERNELS_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_KERNELS_CUH_

#include <iterator>

#include "kernels/cuda/device/decode.cuh"
#include "kernels/cuda/device/merge.cuh"
#include "kernels/cuda/device/moves.cuh"
#include "kernels/cuda/device/pick.cuh"
#include "kernels/cuda/device/prompt.cuh"
#include "kernels/cuda/device/tables.cuh"
#include "kernels/cuda/device/tally.cuh"
#include "kernels/cuda/launch.h"

namespace kvtide::kernels::cuda {

// These are static, since a test may hold both nvcc's and the emulator's.
template <int D>
static KernelCode PromptCode() {
  if constexpr (IsWide(D)) {
    return {};
  } else {
    // The least that any GPU from sm_80 on gives a thread block.
    static_assert(sizeof(PromptShared<D>) <= 99 << 10);
    return {PromptKernel<D>, sizeof(PromptShared<D>), kPromptWarps * kLanes};
  }
}

template <int D>
static KernelCode CodeOf(Kernel kernel) {
  constexpr int kPage = ValueDim(D);
  static_assert(sizeof(MoveShared<kPage>) <= 99 << 10);
  const KernelCode codes[kKernels] = {
      {DecodeKernel<D>, sizeof(DecodeShared<D, 1>)},
      PromptCode<D>(),
      {GeneralKernel<D>, sizeof(GeneralShared<D>)},
      {PickKernel<0>, sizeof(PickShared)},
      {MergeKernel<D>, 0},
      {TallyKernel<0>, 0},
      {EditKernel<0>, sizeof(EditShared)},
      {CollectKernel<0>, 0},
      {TranscodeKernel<kPage>, sizeof(MoveShared<kPage>)},
      {MeasureKernel<kPage>, sizeof(float[kPage])},
      {CopyKernel<0>, 0}};
  return codes[static_cast<int>(kernel)];
}

template <int Index = 0>
static KernelCode LookUp(Kernel kernel, int dim) {
  if constexpr (Index + 1 < std::ssize(kQueryDims)) {
    if (dim != kQueryDims[Index]) return LookUp<Index + 1>(kernel, dim);
  }
  return CodeOf<kQueryDims[Index]>(kernel);
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_KERNELS_CUH_
