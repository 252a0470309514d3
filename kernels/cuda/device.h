// The part of the CUDA runtime that the back end uses. The tests put an
// emulator behind it.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_H_
#define KVTIDE_KERNELS_CUDA_DEVICE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/cuda/launch.h"
#include "kernels/tokens.h"

namespace kvtide::kernels::cuda {

using Event = void*;

// cudaStreamPerThread, which names another stream in each thread.
inline bool IsPerThread(Stream stream) {
  return reinterpret_cast<uintptr_t>(stream.handle) == 2;
}

enum class Memory : uint8_t { kDevice, kPinned };

// A call that takes a stream only adds work to it.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;  // Such as "cuda:0".
  virtual int multiprocessors() const = 0;

  // A stream that lasts as long as the device, and waits for no other.
  virtual Stream own_stream() const = 0;
  // Whether work on the stream would be recorded in a graph, and not run.
  virtual absl::StatusOr<bool> IsCapturing(Stream stream) = 0;

  // Kernels can reach both kinds. Running out is kResourceExhausted, and does
  // the device no harm.
  virtual absl::StatusOr<std::byte*> Allocate(Memory kind, int64_t bytes) = 0;
  // No work may still be using the memory.
  virtual absl::Status Free(Memory kind, std::byte* memory) = 0;

  // Between pinned and device memory.
  virtual absl::Status Copy(std::byte* to, const std::byte* from, int64_t bytes,
                            Stream stream) = 0;
  virtual absl::Status Launch(const KernelLaunch& launch, Stream stream) = 0;

  // Events last as long as the device, and may be recorded again.
  virtual absl::StatusOr<Event> NewEvent() = 0;
  virtual absl::Status Record(Event event, Stream stream) = 0;
  virtual absl::Status Follow(Event event, Stream stream) = 0;
  virtual absl::StatusOr<bool> Reached(Event event) = 0;
  virtual absl::Status Wait(Event event) = 0;
};

// A real GPU. Fails with kUnavailable, and says why, if there is none that this
// build can use.
absl::StatusOr<std::unique_ptr<Device>> OpenDevice(int index);

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_H_
