#include "bench/idle_device.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <string>
#include <vector>

#include "bench/device_workload.h"
#include "bench/seconds.h"

namespace kvtide::bench {
namespace {

namespace cuda = kernels::cuda;

// Addresses that no process has.
constexpr uintptr_t kDeviceMemory = uintptr_t{1} << 60;

class IdleDevice final : public cuda::Device {
 public:
  explicit IdleDevice(DeviceCounts& counts) : counts_(counts) {}

  std::string name() const override { return "cuda:0"; }
  int multiprocessors() const override { return 132; }
  Stream own_stream() const override { return {}; }
  absl::StatusOr<bool> IsCapturing(Stream /*stream*/) override { return false; }

  absl::StatusOr<std::byte*> Allocate(cuda::Memory kind,
                                      int64_t bytes) override {
    if (kind == cuda::Memory::kPinned)
      return pinned_.emplace_back(bytes).data();
    const uintptr_t start = next_address_;
    next_address_ += kernels::RoundUp<int64_t>(bytes, 256);
    return std::bit_cast<std::byte*>(start);
  }
  absl::Status Free(cuda::Memory /*kind*/, std::byte* /*memory*/) override {
    return absl::OkStatus();
  }

  absl::Status Copy(std::byte* to, const std::byte* from, int64_t bytes,
                    Stream /*stream*/) override {
    ++counts_.copies;
    counts_.copied_bytes += bytes;
    if (std::bit_cast<uintptr_t>(to) >= kDeviceMemory) {
      upload_.Note(to, from, bytes);
    } else {
      std::fill_n(reinterpret_cast<float*>(to), bytes / sizeof(float), 1.0F);
    }
    return absl::OkStatus();
  }

  absl::Status Launch(const cuda::KernelLaunch& launch,
                      Stream /*stream*/) override {
    ++counts_.launches;
    if (launch.kernel != cuda::Kernel::kCollect) return absl::OkStatus();
    counts_.seconds += Seconds([&] {
      for (const cuda::Collection& item :
           upload_.Items<cuda::Collection>(launch.items, launch.grid.x)) {
        MakeUp(item);
      }
    });
    return absl::OkStatus();
  }

  absl::StatusOr<cuda::Event> NewEvent() override { return this; }
  absl::Status Record(cuda::Event /*event*/, Stream /*stream*/) override {
    return absl::OkStatus();
  }
  absl::Status Follow(cuda::Event /*event*/, Stream /*stream*/) override {
    return absl::OkStatus();
  }
  absl::StatusOr<bool> Reached(cuda::Event /*event*/) override { return true; }
  absl::Status Wait(cuda::Event /*event*/) override {
    ++counts_.waits;
    return absl::OkStatus();
  }

 private:
  void MakeUp(const cuda::Collection& item) {
    *item.root = {};
    auto hash = static_cast<uint32_t>(
        std::bit_cast<uintptr_t>(item.table.root) / kernels::kSegmentBytes);
    for (int slot = 0; slot < item.table.entries; ++slot) {
      hash = hash * 0x9e3779b1U + 1;
      // From 2^-16 to 2^-8.
      item.drawn[slot] = {1, std::bit_cast<float>((111U << 23) + (hash >> 6))};
    }
    counts_.collected_bytes += static_cast<int64_t>(
        sizeof(*item.root) + item.table.entries * sizeof(*item.drawn));
  }

  DeviceCounts& counts_;
  uintptr_t next_address_ = kDeviceMemory;
  std::vector<std::vector<std::byte>> pinned_;
  LastUpload upload_;
};

}  // namespace

std::unique_ptr<cuda::Device> NewIdleDevice(DeviceCounts& counts) {
  return std::make_unique<IdleDevice>(counts);
}

}  // namespace kvtide::bench
