#ifndef KVTIDE_KERNELS_CUDA_BATCH_H_
#define KVTIDE_KERNELS_CUDA_BATCH_H_

#include <cstddef>
#include <span>
#include <vector>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/launch_data.h"
#include "kernels/cuda/work_queue.h"

namespace kvtide::kernels::cuda {

// Gathers the items of a kernel that gives each a thread block.
template <typename Item>
class Batch {
 public:
  Batch(WorkQueue& queue, LaunchData& data, Kernel kernel,
        int dim = kHeadDims[0])
      : queue_(queue), data_(data), kernel_(kernel), dim_(dim) {}

  void Add(const Item& item) {
    items_.push_back(item);
    if (items_.size() == kMostItems || data_.crowded()) Launch();
  }

  void Launch() {
    if (items_.empty()) return;
    const Item* items = data_.Add(std::span<const Item>(items_));
    data_.Send();
    queue_.Launch({kernel_, dim_, {static_cast<int>(items_.size())}, items});
    items_.clear();
  }

 private:
  static constexpr size_t kMostItems = LaunchData::kBytes / 3 / sizeof(Item);

  WorkQueue& queue_;
  LaunchData& data_;
  const Kernel kernel_;
  const int dim_;
  std::vector<Item> items_;
};

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_BATCH_H_
