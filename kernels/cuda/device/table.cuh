// Every kernel, for every head size.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_TABLE_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_TABLE_CUH_

#include "kernels/cuda/device/chunk.cuh"
#include "kernels/cuda/device/decode.cuh"
#include "kernels/cuda/device/merge.cuh"
#include "kernels/cuda/device/moves.cuh"
#include "kernels/cuda/launch.h"

namespace kvtide::kernels::cuda {

template <int D>
KernelCode LookUp(Kernel kernel) {
  // The least that any GPU from sm_80 on gives a thread block.
  static_assert(sizeof(ChunkShared<D>) <= 99 << 10);
  const KernelCode codes[kKernels] = {
      {DecodeKernel<D>, sizeof(DecodeShared<D>)},
      {ChunkKernel<D>, sizeof(ChunkShared<D>)},
      {MergeKernel<D>, sizeof(MergeShared)},
      {TranscodeKernel<D>, sizeof(MoveShared<D>)},
      {MeasureKernel<D>, sizeof(float[D])},
      {CopyKernel<0>, 0}};
  return codes[static_cast<int>(kernel)];
}

inline KernelCode LookUp(Kernel kernel, int dim) {
  if (dim == 64) return LookUp<64>(kernel);
  return dim == 128 ? LookUp<128>(kernel) : LookUp<256>(kernel);
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_TABLE_CUH_
