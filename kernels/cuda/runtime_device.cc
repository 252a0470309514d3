// Device, on the CUDA runtime.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "kernels/cuda/device.h"

namespace kvtide::kernels::cuda {
namespace {

// The runtime can choose a GPU only by making a context on it. So choosing the
// caller's again, in a thread that has used none, would make one on GPU 0.
struct Contexts {
  template <typename Function>
  static Function* Find(const char* name) {
    return reinterpret_cast<Function*>(
        dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name));
  }

  decltype(cuCtxGetCurrent)* get =
      Find<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(cuCtxSetCurrent)* set =
      Find<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
};

class RuntimeDevice final : public Device {
 public:
  // There must be a driver.
  explicit RuntimeDevice(int index) : index_(index) {}

  ~RuntimeDevice() override {
    if (own_stream_ != nullptr) {
      Call("cudaStreamDestroy", [&] {
        return cudaStreamDestroy(own_stream_);
      }).IgnoreError();
    }
    for (cudaEvent_t event : events_) {
      Call("cudaEventDestroy", [&] {
        return cudaEventDestroy(event);
      }).IgnoreError();
    }
  }

  absl::Status Start() {
    KVTIDE_RETURN_IF_ERROR(Call("cudaSetDevice", [&] {
      const cudaError_t error = cudaSetDevice(index_);
      contexts_.get(&context_);
      return error;
    }));
    KVTIDE_RETURN_IF_ERROR(Call("cudaDeviceGetAttribute", [&] {
      return cudaDeviceGetAttribute(&multiprocessors_,
                                    cudaDevAttrMultiProcessorCount, index_);
    }));
    return Call("cudaStreamCreate", [&] {
      return cudaStreamCreateWithFlags(&own_stream_, cudaStreamNonBlocking);
    });
  }

  // Also shows whether the kernels were built for this GPU.
  absl::Status LoadKernels() {
    for (int kind = 0; kind < kKernels; ++kind) {
      for (const int dim : kQueryDims) {
        const KernelCode code = FindKernel(static_cast<Kernel>(kind), dim);
        if (code.function == nullptr) continue;
        KVTIDE_RETURN_IF_ERROR(Call("loading a kernel", [&] {
          return cudaFuncSetAttribute(
              reinterpret_cast<const void*>(code.function),
              cudaFuncAttributeMaxDynamicSharedMemorySize, code.shared_bytes);
        }));
      }
    }
    return absl::OkStatus();
  }

  std::string name() const override { return absl::StrCat("cuda:", index_); }
  int multiprocessors() const override { return multiprocessors_; }
  Stream own_stream() const override { return {own_stream_}; }

  absl::StatusOr<bool> IsCapturing(Stream stream) override {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    KVTIDE_RETURN_IF_ERROR(Call("cudaStreamIsCapturing", [&] {
      const cudaError_t error = cudaStreamIsCapturing(Of(stream), &capture);
      // The default stream would join another that is being captured.
      if (error != cudaErrorStreamCaptureImplicit) return error;
      capture = cudaStreamCaptureStatusActive;
      return cudaSuccess;
    }));
    return capture != cudaStreamCaptureStatusNone;
  }

  absl::StatusOr<std::byte*> Allocate(Memory kind, int64_t bytes) override {
    void* memory = nullptr;
    KVTIDE_RETURN_IF_ERROR(
        Call(absl::StrCat("allocating ", bytes, " bytes"), [&] {
          return kind == Memory::kDevice ? cudaMalloc(&memory, bytes)
                                         : cudaMallocHost(&memory, bytes);
        }));
    return static_cast<std::byte*>(memory);
  }

  absl::Status Free(Memory kind, std::byte* memory) override {
    return Call("cudaFree", [&] {
      return kind == Memory::kDevice ? cudaFree(memory) : cudaFreeHost(memory);
    });
  }

  absl::Status Copy(std::byte* to, const std::byte* from, int64_t bytes,
                    Stream stream) override {
    return Call("cudaMemcpyAsync", [&] {
      return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, Of(stream));
    });
  }

  absl::Status Launch(const KernelLaunch& launch, Stream stream) override {
    const KernelCode code = FindKernel(launch.kernel, launch.dim);
    const void* items = launch.items;
    void* arguments[] = {&items};
    return Call("cudaLaunchKernel", [&] {
      return cudaLaunchKernel(reinterpret_cast<const void*>(code.function),
                              dim3(launch.grid.x, launch.grid.y, launch.grid.z),
                              dim3(code.threads), arguments, code.shared_bytes,
                              Of(stream));
    });
  }

  absl::StatusOr<Event> NewEvent() override {
    cudaEvent_t event = nullptr;
    KVTIDE_RETURN_IF_ERROR(Call("cudaEventCreate", [&] {
      return cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
    }));
    events_.push_back(event);
    return event;
  }

  absl::Status Record(Event event, Stream stream) override {
    return Call("cudaEventRecord",
                [&] { return cudaEventRecord(Of(event), Of(stream)); });
  }

  absl::Status Follow(Event event, Stream stream) override {
    return Call("cudaStreamWaitEvent",
                [&] { return cudaStreamWaitEvent(Of(stream), Of(event), 0); });
  }

  absl::StatusOr<bool> Reached(Event event) override {
    bool reached = false;
    KVTIDE_RETURN_IF_ERROR(Call("cudaEventQuery", [&] {
      const cudaError_t error = cudaEventQuery(Of(event));
      reached = error == cudaSuccess;
      return error == cudaErrorNotReady ? cudaSuccess : error;
    }));
    return reached;
  }

  absl::Status Wait(Event event) override {
    return Call("cudaEventSynchronize",
                [&] { return cudaEventSynchronize(Of(event)); });
  }

 private:
  static cudaStream_t Of(Stream stream) {
    return static_cast<cudaStream_t>(stream.handle);
  }
  static cudaEvent_t Of(Event event) { return static_cast<cudaEvent_t>(event); }

  // Runs `call` with this GPU current, and then restores the caller's.
  template <typename Function>
  absl::Status Call(absl::string_view what, Function call) const {
    CUcontext before = nullptr;
    contexts_.get(&before);
    const bool switches = context_ == nullptr || before != context_;
    if (switches) contexts_.set(context_);
    const cudaError_t error = call();
    if (switches) contexts_.set(before);
    if (error == cudaSuccess) return absl::OkStatus();
    const std::string message = absl::StrCat(name(), " failed in ", what, ": ",
                                             cudaGetErrorString(error));
    return error == cudaErrorMemoryAllocation
               ? absl::ResourceExhaustedError(message + "; lower the budget")
               : absl::InternalError(message);
  }

  const int index_;
  const Contexts contexts_;
  CUcontext context_ = nullptr;
  cudaStream_t own_stream_ = nullptr;
  int multiprocessors_ = 0;
  std::vector<cudaEvent_t> events_;
};

template <typename... Parts>
absl::Status Unusable(const Parts&... parts) {
  return absl::UnavailableError(
      absl::StrCat(parts..., "; use the device \"cpu\""));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(int index) {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return Unusable("this machine has no NVIDIA driver");
  }
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count)) {
    return Unusable("CUDA cannot start: ", cudaGetErrorString(error));
  }
  if (index >= count) {
    return Unusable("there is no cuda:", index, " among this machine's ", count,
                    " GPUs");
  }
  auto device = std::make_unique<RuntimeDevice>(index);
  if (const absl::Status started = device->Start(); !started.ok()) {
    return Unusable(started.message());
  }
  if (const absl::Status loaded = device->LoadKernels(); !loaded.ok()) {
    return Unusable(loaded.message(), " (kvtide needs sm_80 or later)");
  }
  return device;
}

}  // namespace kvtide::kernels::cuda
