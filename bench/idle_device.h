#ifndef KVTIDE_BENCH_IDLE_DEVICE_H_
#define KVTIDE_BENCH_IDLE_DEVICE_H_

#include <cstdint>
#include <memory>

#include "kernels/cuda/device.h"

namespace kvtide::bench {

struct DeviceCounts {
  int64_t launches = 0;
  int64_t copies = 0;
  int64_t copied_bytes = 0;
  int64_t collected_bytes = 0;  // What kernels write into the host's memory.
  int64_t waits = 0;
  double seconds = 0;  // Spent on making statistics up.
};

// An H100 that runs no kernel and has no memory, but counts what it is asked to
// do. So that a policy has something to choose by, it makes statistics up:
// windows' squares that differ by orders of magnitude, and moments of 1.
std::unique_ptr<kernels::cuda::Device> NewIdleDevice(DeviceCounts& counts);

}  // namespace kvtide::bench

#endif  // KVTIDE_BENCH_IDLE_DEVICE_H_
