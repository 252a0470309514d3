#ifndef KVTIDE_KERNELS_CUDA_TABLE_WORK_H_
#define KVTIDE_KERNELS_CUDA_TABLE_WORK_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/cuda/launch_data.h"
#include "kernels/cuda/work_queue.h"
#include "kernels/device_attention.h"

namespace kvtide::kernels::cuda {

// DeviceAttention's Edit and Collect.
class TableWork {
 public:
  // Of pinned memory, which the device writes statistics straight into.
  static constexpr int64_t kCollectedBytes = 4 << 20;

  TableWork(WorkQueue& queue, LaunchData& data);
  TableWork(const TableWork&) = delete;
  TableWork& operator=(const TableWork&) = delete;
  ~TableWork();

  void Edit(std::span<const TableEdit> edits);
  void Collect(std::span<const TableRef> tables, DeviceAttention::Take take);

 private:
  WorkQueue& queue_;
  LaunchData& data_;
  std::byte* collected_ = nullptr;
};

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_TABLE_WORK_H_
