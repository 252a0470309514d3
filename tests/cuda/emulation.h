// A GPU on the host, for tests only. It runs the kernels' own sources, with a
// fiber for each thread of a block. That proves their logic, and nothing about
// speed or memory ordering.
//
// A fault fails the device, as it would a real one: an access that is outside
// every allocation or is misaligned, or threads that can never meet at a
// barrier or an instruction of the whole warp. New memory and shared memory are
// filled with NaN.

#ifndef KVTIDE_TESTS_CUDA_EMULATION_H_
#define KVTIDE_TESTS_CUDA_EMULATION_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "kernels/cuda/device.h"

namespace kvtide::test {

// The order of a block's warps, and of a warp's lanes. Each lane runs as far as
// it can before the next one does.
enum class LaneOrder { kForward, kReverse, kRandom };

struct Emulation {
  LaneOrder order = LaneOrder::kRandom;
  // By default no work is done until the host waits for it.
  bool eager = false;

  // Faults to bring about.
  std::string omitted_barrier;                      // One of `barriers`.
  std::optional<kernels::cuda::KernelCode> kernel;  // Run in place of any.
  std::optional<void*> capturing;                   // A stream.
  int64_t failing_call = -1;
  int64_t memory_bytes = INT64_MAX;

  // What has happened.
  std::set<std::string> barriers;  // Each SyncBlock reached, as "file:line".
  int64_t calls = 0;
  int64_t allocations = 0;
  int64_t waits = 0;
  int64_t launches = 0;
  int64_t copied_bytes = 0;
};

// `emulation` must outlive the device.
std::unique_ptr<kernels::cuda::Device> NewEmulatedDevice(Emulation& emulation);

}  // namespace kvtide::test

#endif  // KVTIDE_TESTS_CUDA_EMULATION_H_
