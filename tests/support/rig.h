// The device under test, and ways to give its back end what is on the host.
//
// KVTIDE_TEST_DEVICE names it: cpu (the default), cuda, or the emulator with
// its lanes in forward, reverse or random order.

#ifndef KVTIDE_TESTS_SUPPORT_RIG_H_
#define KVTIDE_TESTS_SUPPORT_RIG_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "cachemgr/buffer.h"
#include "cachemgr/pool.h"
#include "kernels/backend.h"

namespace kvtide::test {

bool OnCpu();

// If the device is not there, exits with 77, which CTest shows as skipped.
std::unique_ptr<kernels::Backend> NewBackend(const PoolOptions& options = {});
Pool NewPool(const PoolOptions& options = {});

// Windows whose views are all at hand.
struct ViewList final : kernels::WindowList {
  int size() const override { return static_cast<int>(views.size()); }
  void View(int first, std::span<kernels::WindowView> to) const override {
    std::copy_n(views.begin() + first, to.size(), to.begin());
  }

  std::vector<kernels::WindowView> views;
};

// Each part of each page gets an allocation of exactly its size, so that any
// overrun is seen.
class Rig {
 public:
  explicit Rig(std::unique_ptr<kernels::Backend> backend,
               const PoolOptions& options = {});

  const Pool& pool() const { return pool_; }

  // These are the back end's calls, on the host's memory. Each waits.
  absl::Status Transcode(std::span<const kernels::Transcoding> moves) const;
  absl::Status Measure(const kernels::AttentionSpec& spec,
                       const kernels::WindowView& window,
                       kernels::WindowMoments& result) const;
  // Only on a device. The queries take the type of the newest tokens, and those
  // are put `misalignment` bytes past an aligned address.
  absl::Status Attend(std::span<const kernels::HeadJob> jobs,
                      int misalignment = 0) const;

  kernels::Backend& backend() const { return *backend_; }

 private:
  kernels::Backend* backend_;
  Pool pool_;
};

// As kernels::Transcode, for OwnedPage.
void Transcode(const Rig& rig, const kernels::Transcoding& move);

}  // namespace kvtide::test

#endif  // KVTIDE_TESTS_SUPPORT_RIG_H_
