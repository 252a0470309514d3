#ifndef KVTIDE_KERNELS_CUDA_LAUNCH_DATA_H_
#define KVTIDE_KERNELS_CUDA_LAUNCH_DATA_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/work_queue.h"
#include "kernels/rope.h"

namespace kvtide::kernels::cuda {

// What a launch reads, gathered on the host and sent in one copy. Every launch
// uses the same place, since the queue keeps them in order.
class LaunchData {
 public:
  static constexpr int64_t kBytes = 2 << 20;

  // `address` has kBytes of device memory.
  LaunchData(WorkQueue& queue, std::byte* address)
      : queue_(queue), address_(address) {}

  // Whether the things that items point to take up their half of the room.
  bool crowded() const { return std::ssize(contents_) > kBytes / 2; }

  // Gives the address that the things will have on the device.
  template <typename T>
  const T* Add(std::span<const T> things) {
    if (things.empty()) return nullptr;
    contents_.resize(RoundUp<size_t>(contents_.size(), 16));
    const std::byte* address = address_ + contents_.size();
    const std::span<const std::byte> bytes = std::as_bytes(things);
    contents_.insert(contents_.end(), bytes.begin(), bytes.end());
    return reinterpret_cast<const T*>(address);
  }

  // Adds each rope only once. It may be null.
  RopeTable Add(const Rope* rope) {
    if (rope == nullptr) return {};
    const auto [known, is_new] = ropes_.try_emplace(rope);
    if (is_new) {
      known->second = {Add(rope->frequencies()),
                       static_cast<int>(rope->frequencies().size())};
    }
    return known->second;
  }

  // Leaves it empty.
  void Send() {
    queue_.Upload(address_, contents_);
    contents_.clear();
    ropes_.clear();
  }

 private:
  WorkQueue& queue_;
  std::byte* const address_;
  std::vector<std::byte> contents_;
  std::map<const Rope*, RopeTable> ropes_;
};

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_LAUNCH_DATA_H_
