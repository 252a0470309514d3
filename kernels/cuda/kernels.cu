// The kernels, as nvcc builds them. The emulator builds the same headers.

// clang-format off
#include "kernels/cuda/device/intrinsics.cuh"
#include "kernels/cuda/device/kernels.cuh"
// clang-format on

namespace kvtide::kernels::cuda {

KernelCode FindKernel(Kernel kernel, int dim) { return LookUp(kernel, dim); }

}  // namespace kvtide::kernels::cuda
