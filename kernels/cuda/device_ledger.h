#ifndef KVTIDE_KERNELS_CUDA_DEVICE_LEDGER_H_
#define KVTIDE_KERNELS_CUDA_DEVICE_LEDGER_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/scratch.h"
#include "kernels/cuda/work_queue.h"

namespace kvtide::kernels::cuda {

// One piece of device memory: every head's totals and masses, which come back
// in one copy, and then every head's lasting windows.
class DeviceLedger final : public Ledger {
 public:
  DeviceLedger(WorkQueue& queue, int64_t& total_bytes,
               std::span<const HeadJob> heads);
  ~DeviceLedger() override;

  // Points the job at a head's part of the ledger.
  void Bind(int head, Job& job) const;

  void Close() override;
  bool Deliver() override;

 private:
  struct Head {
    HeadReport* report;
    int64_t totals;  // Offsets into the memory; the masses follow the totals.
    int64_t windows;
  };

  WorkQueue& queue_;
  std::vector<Head> heads_;
  std::vector<std::byte> reports_;  // The first part, as the host has it.
  Scratch memory_;
  std::optional<WorkQueue::Ticket> closed_;
};

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_LEDGER_H_
