// clang-format off
#include "tests/cuda/intrinsics.h"
#include "kernels/cuda/device/kernels.cuh"
// clang-format on

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <utility>

#include "base/status_macros.h"
#include "tests/cuda/block_runner.h"
#include "tests/cuda/emulation.h"

namespace kvtide::test {
namespace {

using kernels::cuda::Event;
using kernels::cuda::KernelLaunch;
using kernels::cuda::Memory;

class EmulatedDevice final : public kernels::cuda::Device {
 public:
  explicit EmulatedDevice(Emulation& emulation) : emulation_(emulation) {}

  // As a context does, it takes with it what a failure left allocated.
  ~EmulatedDevice() override {
    for (std::byte* memory : owned_) std::free(memory);
  }

  std::string name() const override { return "cuda:0"; }
  int multiprocessors() const override { return 8; }
  Stream own_stream() const override { return {&emulation_}; }

  absl::StatusOr<bool> IsCapturing(Stream stream) override {
    KVTIDE_RETURN_IF_ERROR(Call());
    return emulation_.capturing == stream.handle;
  }

  absl::StatusOr<std::byte*> Allocate(Memory kind, int64_t bytes) override {
    KVTIDE_RETURN_IF_ERROR(Call());
    ++emulation_.allocations;
    if (kind == Memory::kDevice && bytes > emulation_.memory_bytes - used_) {
      return absl::ResourceExhaustedError("the emulated GPU is out of memory");
    }
    void* memory = nullptr;
    if (posix_memalign(&memory, 256, bytes) != 0) std::abort();
    if (kind == Memory::kDevice) {
      std::memset(memory, 0xff, bytes);
      used_ += bytes;
    }
    const auto start = reinterpret_cast<uintptr_t>(memory);
    Of(kind)[start] = reachable_[start] = {start, start + bytes};
    return *owned_.insert(static_cast<std::byte*>(memory)).first;
  }

  absl::Status Free(Memory kind, std::byte* memory) override {
    KVTIDE_RETURN_IF_ERROR(Call());
    const auto node = Of(kind).extract(reinterpret_cast<uintptr_t>(memory));
    if (node.empty()) std::abort();
    if (kind == Memory::kDevice) used_ -= node.mapped().end - node.key();
    reachable_.erase(node.key());
    owned_.erase(memory);
    std::free(memory);
    return absl::OkStatus();
  }

  absl::Status Copy(std::byte* to, const std::byte* from, int64_t bytes,
                    Stream stream) override {
    emulation_.copied_bytes += bytes;
    return Enqueue(stream, [=, this] {
      const auto in = [&](Memory kind, const std::byte* address) {
        return Holding(Of(kind), address, bytes).end != 0;
      };
      if (!(in(Memory::kDevice, to) && in(Memory::kPinned, from)) &&
          !(in(Memory::kPinned, to) && in(Memory::kDevice, from))) {
        return absl::InternalError("a copy is out of bounds");
      }
      std::memcpy(to, from, bytes);
      return absl::OkStatus();
    });
  }

  absl::Status Launch(const KernelLaunch& launch, Stream stream) override {
    ++emulation_.launches;
    const auto [x, y, z] = launch.grid;
    if (std::min({x, y, z}) < 1 || std::max(y, z) > 65535) {
      return absl::InternalError("no GPU takes a grid of that size");
    }
    return Enqueue(stream, [launch, this] {
      return RunKernel(emulation_.kernel.value_or(
                           kernels::cuda::LookUp(launch.kernel, launch.dim)),
                       launch, reachable_, emulation_);
    });
  }

  absl::StatusOr<Event> NewEvent() override {
    KVTIDE_RETURN_IF_ERROR(Call());
    return &events_.emplace_back();
  }

  absl::Status Record(Event event, Stream stream) override {
    Queue& queue = QueueOf(stream);
    PointOf(event) = {&queue, queue.done + std::ssize(queue.work)};
    return Call();
  }

  absl::Status Follow(Event event, Stream stream) override {
    return Enqueue(stream,
                   [point = PointOf(event), this] { return RunTo(point); });
  }

  absl::StatusOr<bool> Reached(Event event) override {
    KVTIDE_RETURN_IF_ERROR(Call());
    return PointOf(event).queue->done >= PointOf(event).count;
  }

  absl::Status Wait(Event event) override {
    KVTIDE_RETURN_IF_ERROR(Call());
    ++emulation_.waits;
    return RunTo(PointOf(event));
  }

 private:
  // A stream's. Its work is done only when something needs it to be.
  struct Queue {
    std::deque<std::function<absl::Status()>> work;
    int64_t done = 0;
  };

  struct Point {
    Queue* queue = nullptr;
    int64_t count = 0;
  };

  static Point& PointOf(Event event) { return *static_cast<Point*>(event); }
  Allocations& Of(Memory kind) { return allocations_[kind]; }

  Queue& QueueOf(Stream stream) {
    return queues_[{stream.handle, kernels::cuda::IsPerThread(stream)
                                       ? std::this_thread::get_id()
                                       : std::thread::id()}];
  }

  absl::Status Call() {
    if (emulation_.calls++ == emulation_.failing_call) {
      fault_.Update(absl::InternalError("the emulated GPU was made to fail"));
    }
    return fault_;
  }

  absl::Status Enqueue(Stream stream, std::function<absl::Status()> work) {
    KVTIDE_RETURN_IF_ERROR(Call());
    Queue& queue = QueueOf(stream);
    queue.work.push_back(std::move(work));
    return emulation_.eager ? RunTo({&queue, queue.done + 1})
                            : absl::OkStatus();
  }

  absl::Status RunTo(Point point) {
    Queue& queue = *point.queue;
    for (; fault_.ok() && queue.done < point.count; ++queue.done) {
      fault_.Update(queue.work.front()());
      queue.work.pop_front();
    }
    return fault_;
  }

  Emulation& emulation_;
  absl::Status fault_;
  std::map<Memory, Allocations> allocations_;
  Allocations reachable_;  // Of both kinds.
  std::set<std::byte*> owned_;
  int64_t used_ = 0;
  std::map<std::pair<void*, std::thread::id>, Queue> queues_;
  std::deque<Point> events_;
};

}  // namespace

std::unique_ptr<kernels::cuda::Device> NewEmulatedDevice(Emulation& emulation) {
  return std::make_unique<EmulatedDevice>(emulation);
}

}  // namespace kvtide::test
