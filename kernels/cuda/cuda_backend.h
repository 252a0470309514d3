#ifndef KVTIDE_KERNELS_CUDA_CUDA_BACKEND_H_
#define KVTIDE_KERNELS_CUDA_CUDA_BACKEND_H_

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cuda/device.h"

namespace kvtide::kernels::cuda {

// Pages in a device's memory. Calls return before their work is done.
absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(
    std::unique_ptr<Device> device);

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_CUDA_BACKEND_H_
