// Linked in place of runtime_device.cc where there is no CUDA toolkit.

#include "kernels/cuda/device.h"

namespace kvtide::kernels::cuda {

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(int /*index*/) {
  return absl::UnavailableError(
      "this kvtide was built without CUDA; use the device \"cpu\", or install "
      "it again with nvcc 12 or later on the PATH");
}

}  // namespace kvtide::kernels::cuda
