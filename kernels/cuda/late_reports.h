#ifndef KVTIDE_KERNELS_CUDA_LATE_REPORTS_H_
#define KVTIDE_KERNELS_CUDA_LATE_REPORTS_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "kernels/cuda/device_table.h"
#include "kernels/cuda/work_queue.h"
#include "kernels/reports.h"

namespace kvtide::kernels::cuda {

// A sequence's reports on a device. A layer's sums stay there while single
// tokens fill one window, and then come back together.
class LateReports final : public ReportQueue {
 public:
  // `mutex` guards the other two.
  LateReports(std::mutex& mutex, WorkQueue& queue, int64_t& scratch_bytes)
      : mutex_(mutex), queue_(queue), scratch_bytes_(scratch_bytes) {}
  ~LateReports() override;

  void Expect(int layer, int64_t arrangement,
              std::span<HeadJob> heads) override;
  std::span<WindowMoments> ExpectMoments(LayerReport blank) override;
  std::optional<LayerReport> Take() override;
  void Await() override;

 private:
  struct Pending {
    LayerReport report;
    int64_t arrangement = 0;
    std::unique_ptr<DeviceTable> table;        // Null for moments.
    std::optional<WorkQueue::Ticket> arrives;  // Set once it is sent for.
  };

  void End(int layer);
  void SendForEnded();

  std::mutex& mutex_;
  WorkQueue& queue_;
  int64_t& scratch_bytes_;
  std::map<int, Pending> open_;  // By layer: those that a step may add to.
  std::deque<Pending> ended_;    // Oldest first.
};

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_LATE_REPORTS_H_
