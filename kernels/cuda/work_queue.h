#ifndef KVTIDE_KERNELS_CUDA_WORK_QUEUE_H_
#define KVTIDE_KERNELS_CUDA_WORK_QUEUE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/cuda/device.h"

namespace kvtide::kernels::cuda {

// Work for one device, which takes effect in order whatever streams it goes on.
// The first failure is kept, and after it no more work is done.
class WorkQueue {
 public:
  // A point in the work.
  using Ticket = int64_t;

  // Copies pass through a ring of pinned memory of this size, so the host
  // waits only when it is that far ahead of the device.
  static constexpr int64_t kRingBytes = 8 << 20;

  explicit WorkQueue(std::unique_ptr<Device> device);
  WorkQueue(const WorkQueue&) = delete;
  WorkQueue& operator=(const WorkQueue&) = delete;
  ~WorkQueue();

  const Device& device() const { return *device_; }
  // This alone is thread-safe.
  absl::Status status() const { return failed_ ? status_ : absl::OkStatus(); }
  // Keeps `status` if it is the first failure. Tells whether all is still well.
  bool Check(const absl::Status& status);

  // See Backend. The stream in use must live until the next one is.
  absl::Status Enter(Stream stream);
  void Leave(Stream stream);

  // Device memory. Some is kept when it is freed, to be given out again: the
  // device must be idle before any goes back to the driver.
  absl::StatusOr<std::byte*> Allocate(int64_t bytes);
  void Free(std::byte* memory, int64_t bytes);

  absl::StatusOr<std::byte*> AllocatePinned(int64_t bytes);
  void FreePinned(std::byte* memory);

  // `from` may change as soon as this returns, unless AllocatePinned gave it.
  void Upload(std::byte* to, std::span<const std::byte> from);
  // `to` must live until a later ticket is reached, and is filled by then.
  void Download(std::span<std::byte> to, const std::byte* from);
  void Launch(const KernelLaunch& launch);

  Ticket Mark();
  // Never waits. After a failure, every ticket counts as reached.
  bool Reached(Ticket ticket);
  void Wait(Ticket ticket);

 private:
  struct Delivery {
    std::span<std::byte> to;
    const std::byte* from;
  };

  struct Milestone {
    Event event;
    int64_t ring_end;
    std::vector<Delivery> deliveries;
  };

  // Later work goes on `stream`, after all the work so far.
  void SwitchTo(Stream stream);
  std::byte* TakeFromRing(int64_t bytes);
  void PassMilestone();
  void ReleaseSpares();

  const std::unique_ptr<Device> device_;
  absl::Status status_;
  std::atomic<bool> failed_ = false;  // Once it is set, `status_` stays.
  Stream stream_;

  std::byte* ring_ = nullptr;
  // Counts of bytes that only grow: given out, given out when the last ticket
  // was, and free again.
  int64_t ring_taken_ = 0;
  int64_t ring_marked_ = 0;
  int64_t ring_freed_ = 0;

  std::vector<Delivery> deliveries_;  // Since the last ticket.
  std::deque<Milestone> milestones_;  // Those of the tickets after `reached_`.
  Ticket reached_ = 0;
  std::vector<Event> idle_events_;

  std::map<const std::byte*, const std::byte*> pinned_;  // From end to start.
  std::multimap<int64_t, std::byte*> spares_;            // By size.
  int64_t spare_bytes_ = 0;
};

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_WORK_QUEUE_H_
