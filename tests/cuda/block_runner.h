// Runs the thread blocks of a kernel, one after another, on fibers.

#ifndef KVTIDE_TESTS_CUDA_BLOCK_RUNNER_H_
#define KVTIDE_TESTS_CUDA_BLOCK_RUNNER_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>

#include "absl/status/status.h"
#include "kernels/cuda/launch.h"
#include "tests/cuda/emulation.h"

namespace kvtide::test {

struct Range {
  bool Holds(const void* address, size_t bytes) const {
    const auto at = reinterpret_cast<uintptr_t>(address);
    return at >= start && at <= end && bytes <= end - at;
  }

  uintptr_t start = 0;
  uintptr_t end = 0;
};

using Allocations = std::map<uintptr_t, Range>;  // By start.

// The allocation that holds all those bytes; an empty range if there is none.
Range Holding(const Allocations& allocations, const void* address,
              size_t bytes);

// Gives the first fault, if there is one. Thread-safe.
absl::Status RunKernel(const kernels::cuda::KernelCode& code,
                       const kernels::cuda::KernelLaunch& launch,
                       const Allocations& memory, Emulation& emulation);

// The rest is for the thread that is running.

struct Site {
  bool operator==(const Site&) const = default;

  const char* file;
  int line;
};

struct RunningThread {
  int thread = 0;
  kernels::cuda::Grid block;
  std::byte* shared = nullptr;
  // The allocations last used, by a hash of the address, to save looking up.
  std::array<Range, 64> ranges{};
};
extern RunningThread running;

inline Range& LikelyRange(const void* address) {
  return running.ranges[(reinterpret_cast<uintptr_t>(address) >> 10) % 64];
}

void WaitForBlock(Site site);

// Waits for the warp, and has `run` called once with every lane's `operands`.
// After a fault it is not called.
void WaitForWarp(void* operands, void (*run)(void* const* lanes), Site site);

template <typename Operation>
Operation Meet(Operation own, Site site) {
  WaitForWarp(
      &own,
      [](void* const* lanes) {
        Operation::Run({reinterpret_cast<Operation* const*>(lanes),
                        kernels::cuda::kLanes});
      },
      site);
  return own;
}

// Gives `address`; or, after a fault, some harmless memory.
void* Access(const void* address, size_t bytes, size_t alignment);

}  // namespace kvtide::test

#endif  // KVTIDE_TESTS_CUDA_BLOCK_RUNNER_H_
