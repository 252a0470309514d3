// The work of the benchmarks of a device: the layers of an 8B model, at a tenth
// of their 16-bit size.

#ifndef KVTIDE_BENCH_DEVICE_WORKLOAD_H_
#define KVTIDE_BENCH_DEVICE_WORKLOAD_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cachemgr/buffer.h"
#include "cachemgr/cache.h"
#include "kernels/backend.h"
#include "kernels/cuda/device.h"

namespace kvtide::bench {

class DeviceWorkload {
 public:
  static constexpr int kTokens = 32768;
  static constexpr int kLongestChunk = 8192;

  static absl::StatusOr<DeviceWorkload> Create(
      std::unique_ptr<kernels::cuda::Device> device, int layers);

  const Pool& pool() const { return pool_; }
  kernels::Backend& backend() const { return *backend_; }

  // Adds a sequence, and reads its prompt in chunks. Each is a little shorter
  // than the last, so that they do not all route in one step.
  absl::Status AddSequence(int chunk);
  // Gives every sequence so many tokens, one at a time.
  absl::Status Decode(int steps);

  std::vector<Cache>& sequences() { return sequences_; }

 private:
  DeviceWorkload(Pool pool, kernels::Backend* backend, Buffer noise,
                 Buffer output, int layers);

  absl::Status Step(std::span<Cache> caches, int tokens);
  Tokens Noise(int tokens, int heads);

  Pool pool_;
  kernels::Backend* backend_;
  Buffer noise_;
  Buffer output_;
  int layers_;
  std::vector<Cache> sequences_;
  std::minstd_rand random_{1};
};

// Finds the items of a launch on the host, in the copy that took them over.
class LastUpload {
 public:
  void Note(const std::byte* to, const std::byte* from, int64_t bytes) {
    to_ = to;
    from_ = from;
    bytes_ = bytes;
  }

  // Empty if they went in several copies.
  template <typename Item>
  std::span<const Item> Items(const void* items, int count) const {
    const int64_t at = static_cast<const std::byte*>(items) - to_;
    if (at < 0 || at + count * int64_t{sizeof(Item)} > bytes_) return {};
    return {reinterpret_cast<const Item*>(from_ + at),
            static_cast<size_t>(count)};
  }

 private:
  const std::byte* to_ = nullptr;
  const std::byte* from_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace kvtide::bench

#endif  // KVTIDE_BENCH_DEVICE_WORKLOAD_H_
