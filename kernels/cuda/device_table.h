#ifndef KVTIDE_KERNELS_CUDA_DEVICE_TABLE_H_
#define KVTIDE_KERNELS_CUDA_DEVICE_TABLE_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/attention.h"
#include "kernels/cuda/scratch.h"
#include "kernels/cuda/work_queue.h"

namespace kvtide::kernels::cuda {

// What HeadJob::report points to on a device: a head's part of a DeviceTable.
struct DeviceHead : HeadReport {
  // The job's first windows, which the table holds. The others are the two
  // parts of the window being filled, and go with each launch.
  int lasting = 0;
  const WindowView* device_windows = nullptr;
  WindowMass* device_masses = nullptr;
  HeadTotals* device_totals = nullptr;
};

// The device's copy of one layer's page table, beside the attention that those
// windows have drawn. Single tokens add to it for as long as they fall in one
// window, so such a step costs the host the same at any length.
//
// It is one piece of device memory: every head's totals and masses, which come
// back in one copy, and then every head's lasting windows.
class DeviceTable {
 public:
  // `total_bytes` counts the memory for as long as it is held.
  DeviceTable(WorkQueue& queue, int64_t& total_bytes,
              std::span<const HeadJob> heads);

  // Points a step's jobs at the table.
  void Bind(std::span<HeadJob> heads);
  // No more jobs will come. Starts the sums on their way to the host; this must
  // live until the queue has got that far.
  void Close();
  // Once it has.
  std::vector<HeadReport> TakeReports();

 private:
  WorkQueue& queue_;
  std::vector<DeviceHead> heads_;
  std::vector<std::byte> sums_;  // The first part, as the host has it.
  Scratch memory_;
};

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_TABLE_H_
