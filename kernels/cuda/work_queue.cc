#include "kernels/cuda/work_queue.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <utility>

#include "base/status_macros.h"

namespace kvtide::kernels::cuda {
namespace {

constexpr int64_t kPieceBytes = WorkQueue::kRingBytes / 8;
constexpr int64_t kMostSpareBytes = 256 << 20;

}  // namespace

WorkQueue::WorkQueue(std::unique_ptr<Device> device)
    : device_(std::move(device)) {
  const auto ring = device_->Allocate(Memory::kPinned, kRingBytes);
  if (Check(ring.status())) ring_ = *ring;
}

WorkQueue::~WorkQueue() {
  ReleaseSpares();
  if (ring_ != nullptr) Check(device_->Free(Memory::kPinned, ring_));
}

bool WorkQueue::Check(const absl::Status& status) {
  // Even running out of memory is for good here, as work has been lost.
  if (status_.ok() && !status.ok()) {
    status_ = absl::InternalError(status.message());
    failed_ = true;
  }
  return status_.ok();
}

absl::Status WorkQueue::Enter(Stream stream) {
  KVTIDE_RETURN_IF_ERROR(status_);
  const absl::StatusOr<bool> capturing = device_->IsCapturing(stream);
  if (!Check(capturing.status())) return status_;
  if (*capturing) {
    return absl::FailedPreconditionError(
        "the stream is being captured into a CUDA graph, but each step of a "
        "cache differs from the last; leave attention outside the graph");
  }
  Leave(stream);
  return status_;
}

void WorkQueue::Leave(Stream stream) {
  SwitchTo(stream);
  // The next call may come from a thread to which that is another stream.
  if (IsPerThread(stream)) SwitchTo(device_->own_stream());
}

void WorkQueue::SwitchTo(Stream stream) {
  if (stream.handle == stream_.handle) return;
  Mark();
  stream_ = stream;
  if (status_.ok()) Check(device_->Follow(milestones_.back().event, stream_));
}

absl::StatusOr<std::byte*> WorkQueue::Allocate(int64_t bytes) {
  KVTIDE_RETURN_IF_ERROR(status_);
  if (const auto spare = spares_.extract(bytes)) {
    spare_bytes_ -= bytes;
    return spare.mapped();
  }
  absl::StatusOr<std::byte*> memory = device_->Allocate(Memory::kDevice, bytes);
  if (absl::IsResourceExhausted(memory.status())) {
    ReleaseSpares();
    memory = device_->Allocate(Memory::kDevice, bytes);
  }
  if (!absl::IsResourceExhausted(memory.status())) Check(memory.status());
  return memory;
}

void WorkQueue::Free(std::byte* memory, int64_t bytes) {
  spares_.emplace(bytes, memory);
  spare_bytes_ += bytes;
  if (spare_bytes_ > kMostSpareBytes) ReleaseSpares();
}

void WorkQueue::ReleaseSpares() {
  Wait(Mark());
  for (const auto& [bytes, memory] : std::exchange(spares_, {})) {
    Check(device_->Free(Memory::kDevice, memory));
  }
  spare_bytes_ = 0;
}

absl::StatusOr<std::byte*> WorkQueue::AllocatePinned(int64_t bytes) {
  KVTIDE_RETURN_IF_ERROR(status_);
  absl::StatusOr<std::byte*> memory = device_->Allocate(Memory::kPinned, bytes);
  if (memory.ok()) pinned_[*memory + bytes] = *memory;
  if (!absl::IsResourceExhausted(memory.status())) Check(memory.status());
  return memory;
}

void WorkQueue::FreePinned(std::byte* memory) {
  Wait(Mark());
  pinned_.erase(pinned_.upper_bound(memory));
  Check(device_->Free(Memory::kPinned, memory));
}

std::byte* WorkQueue::TakeFromRing(int64_t bytes) {
  if (ring_taken_ - ring_marked_ > kPieceBytes) Mark();
  int64_t start = RoundUp<int64_t>(ring_taken_, 16);
  if (start % kRingBytes + bytes > kRingBytes) {
    start = RoundUp(start, kRingBytes);
  }
  while (status_.ok() && start + bytes - ring_freed_ > kRingBytes) {
    Wait(reached_ + 1);
  }
  ring_taken_ = start + bytes;
  return ring_ + start % kRingBytes;
}

void WorkQueue::Upload(std::byte* to, std::span<const std::byte> from) {
  if (const auto own = pinned_.upper_bound(from.data());
      own != pinned_.end() && !std::less()(from.data(), own->second)) {
    if (status_.ok())
      Check(device_->Copy(to, from.data(), std::ssize(from), stream_));
    return;
  }
  for (int64_t at = 0; at < std::ssize(from) && status_.ok();
       at += kPieceBytes) {
    const int64_t bytes = std::min(kPieceBytes, std::ssize(from) - at);
    std::byte* pinned = TakeFromRing(bytes);
    if (!status_.ok()) return;
    std::copy_n(&from[at], bytes, pinned);
    Check(device_->Copy(to + at, pinned, bytes, stream_));
  }
}

void WorkQueue::Download(std::span<std::byte> to, const std::byte* from) {
  for (int64_t at = 0; at < std::ssize(to) && status_.ok(); at += kPieceBytes) {
    const int64_t bytes = std::min(kPieceBytes, std::ssize(to) - at);
    std::byte* pinned = TakeFromRing(bytes);
    if (!status_.ok()) return;
    Check(device_->Copy(pinned, from + at, bytes, stream_));
    deliveries_.push_back({to.subspan(at, bytes), pinned});
  }
}

void WorkQueue::Launch(const KernelLaunch& launch) {
  if (status_.ok()) Check(device_->Launch(launch, stream_));
}

WorkQueue::Ticket WorkQueue::Mark() {
  // Frees the events that are done with, so that there stay few.
  if (idle_events_.empty()) Reached(reached_ + std::ssize(milestones_));
  if (idle_events_.empty() && status_.ok()) {
    const absl::StatusOr<Event> event = device_->NewEvent();
    if (Check(event.status())) idle_events_.push_back(*event);
  }
  if (status_.ok() && Check(device_->Record(idle_events_.back(), stream_))) {
    ring_marked_ = ring_taken_;
    milestones_.push_back(
        {idle_events_.back(), ring_marked_, std::exchange(deliveries_, {})});
    idle_events_.pop_back();
  }
  return reached_ + std::ssize(milestones_);
}

void WorkQueue::PassMilestone() {
  const Milestone& passed = milestones_.front();
  for (const auto& [to, from] : passed.deliveries) {
    std::copy_n(from, to.size(), to.data());
  }
  ring_freed_ = passed.ring_end;
  idle_events_.push_back(passed.event);
  milestones_.pop_front();
  ++reached_;
}

bool WorkQueue::Reached(Ticket ticket) {
  while (status_.ok() && reached_ < ticket) {
    const absl::StatusOr<bool> done =
        device_->Reached(milestones_.front().event);
    if (!Check(done.status())) break;
    if (!*done) return false;
    PassMilestone();
  }
  return true;
}

void WorkQueue::Wait(Ticket ticket) {
  if (!status_.ok() || ticket <= reached_ ||
      !Check(device_->Wait(milestones_[ticket - reached_ - 1].event))) {
    return;
  }
  while (reached_ < ticket) PassMilestone();
}

}  // namespace kvtide::kernels::cuda
