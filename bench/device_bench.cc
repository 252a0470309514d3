// Times attention through Cache on the first GPU: a prompt, and decoding at
// three sizes of batch. Each is timed whole, and then again kernel by kernel.
// Exits with 77 if there is no GPU.

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <iostream>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "bench/device_workload.h"
#include "bench/seconds.h"

namespace kvtide::bench {
namespace {

namespace cuda = kernels::cuda;
using cuda::Kernel;

constexpr int kLayers = 8;  // So that even one sequence outgrows the L2 cache.
constexpr int kChunk = 2048;
constexpr int kSteps = 64;  // Two routings of each sequence.

constexpr std::array<const char*, cuda::kKernels> kNames = {
    "decode", "prompt",  "general",   "pick",    "merge", "tally",
    "edit",   "collect", "transcode", "measure", "copy"};

struct KernelTotals {
  int64_t launches = 0;
  double seconds = 0;
  double bytes = 0;  // 0 if they are not known.
};

// While `on`, waits for each kernel and notes its time.
struct Profile {
  bool on = false;
  double page_bytes = 0;  // The most that one sequence has in a layer.
  std::array<KernelTotals, cuda::kKernels> kernels;
};

// The least that a kernel reads and writes for a part. Tables are taken to be
// as long as the longest.
double BytesMoved(Kernel kernel, const cuda::Part& part, double page_bytes) {
  const double heads = part.fresh.keys.heads;
  const double rows = heads * part.rows();
  const double outputs = rows * part.spans() * part.spec.value_dim * 4;
  const double tables = part.slots * (heads * sizeof(kernels::TableEntry) +
                                      rows * sizeof(cuda::WindowLogs));
  if (kernel == Kernel::kMerge) return outputs + rows * part.spec.key_dim * 4;
  return kernel == Kernel::kTally ? tables : page_bytes + tables + outputs;
}

class ProfiledDevice final : public cuda::Device {
 public:
  ProfiledDevice(std::unique_ptr<Device> gpu, Profile& profile)
      : gpu_(std::move(gpu)), profile_(profile) {
    cudaEventCreate(&start_);
    cudaEventCreate(&end_);
  }

  absl::Status Launch(const cuda::KernelLaunch& launch, Stream on) override {
    if (!profile_.on) return gpu_->Launch(launch, on);
    cudaEventRecord(start_, static_cast<cudaStream_t>(on.handle));
    KVTIDE_RETURN_IF_ERROR(gpu_->Launch(launch, on));
    cudaEventRecord(end_, static_cast<cudaStream_t>(on.handle));
    KVTIDE_RETURN_IF_ERROR(gpu_->Wait(end_));
    float milliseconds = 0;
    cudaEventElapsedTime(&milliseconds, start_, end_);
    KernelTotals& totals = profile_.kernels[static_cast<int>(launch.kernel)];
    ++totals.launches;
    totals.seconds += milliseconds / 1e3;
    if (launch.kernel > Kernel::kTally) return absl::OkStatus();
    for (const auto& part :
         upload_.Items<cuda::Part>(launch.items, launch.grid.z)) {
      totals.bytes += BytesMoved(launch.kernel, part, profile_.page_bytes);
    }
    return absl::OkStatus();
  }

  absl::Status Copy(std::byte* to, const std::byte* from, int64_t bytes,
                    Stream on) override {
    upload_.Note(to, from, bytes);
    return gpu_->Copy(to, from, bytes, on);
  }

  std::string name() const override { return gpu_->name(); }
  int multiprocessors() const override { return gpu_->multiprocessors(); }
  Stream own_stream() const override { return gpu_->own_stream(); }
  absl::StatusOr<bool> IsCapturing(Stream stream) override {
    return gpu_->IsCapturing(stream);
  }
  absl::StatusOr<std::byte*> Allocate(cuda::Memory kind,
                                      int64_t bytes) override {
    return gpu_->Allocate(kind, bytes);
  }
  absl::Status Free(cuda::Memory kind, std::byte* memory) override {
    return gpu_->Free(kind, memory);
  }
  absl::StatusOr<cuda::Event> NewEvent() override { return gpu_->NewEvent(); }
  absl::Status Record(cuda::Event event, Stream on) override {
    return gpu_->Record(event, on);
  }
  absl::Status Follow(cuda::Event event, Stream on) override {
    return gpu_->Follow(event, on);
  }
  absl::StatusOr<bool> Reached(cuda::Event event) override {
    return gpu_->Reached(event);
  }
  absl::Status Wait(cuda::Event event) override { return gpu_->Wait(event); }

 private:
  std::unique_ptr<Device> gpu_;
  Profile& profile_;
  cudaEvent_t start_ = nullptr;
  cudaEvent_t end_ = nullptr;
  LastUpload upload_;
};

// Bytes read and written in a second, by the copy kernel.
absl::StatusOr<double> Bandwidth(const DeviceWorkload& work, Profile& profile) {
  constexpr int64_t kBytes = 512 << 20;
  constexpr int64_t kBlockBytes = 64 << 10;
  KVTIDE_ASSIGN_OR_RETURN(const Buffer memory,
                          Buffer::Create(work.pool(), 2 * kBytes));
  std::vector<kernels::BlockCopy> copies;
  for (int64_t at = 0; at < kBytes; at += kBlockBytes) {
    copies.push_back(
        {memory.data() + at, memory.data() + kBytes + at, kBlockBytes});
  }
  for (int round = 0; round < 5; ++round) {
    profile = {.on = true};
    work.backend().Copy(copies);
  }
  profile.on = false;
  KVTIDE_RETURN_IF_ERROR(work.pool().Synchronize());
  return 2 * kBytes / profile.kernels[static_cast<int>(Kernel::kCopy)].seconds;
}

// `work` is `steps` steps in every layer.
absl::Status Report(const std::string& name, int steps, double bandwidth,
                    Profile& profile, absl::FunctionRef<absl::Status()> work) {
  const double scale = 1e6 / steps / kLayers;
  absl::Status status;
  const double whole = Seconds([&] { status = work(); });
  KVTIDE_RETURN_IF_ERROR(status);
  absl::PrintF("\n%s: %.1f us a layer\n", name, whole * scale);
  profile.kernels = {};
  profile.on = true;
  status = work();
  profile.on = false;
  for (int k = 0; k < cuda::kKernels; ++k) {
    const auto [launches, seconds, bytes] = profile.kernels[k];
    if (launches == 0) continue;
    absl::PrintF("  %-10s %10.1f us %8.2f launches", kNames[k], seconds * scale,
                 static_cast<double>(launches) * scale / 1e6);
    if (bytes > 0)
      absl::PrintF(" %4.0f%% of the bandwidth",
                   100 * bytes / seconds / bandwidth);
    std::cout << std::endl;
  }
  return status;
}

absl::Status Run() {
  KVTIDE_ASSIGN_OR_RETURN(auto gpu, cuda::OpenDevice(0));
  Profile profile;
  KVTIDE_ASSIGN_OR_RETURN(
      DeviceWorkload work,
      DeviceWorkload::Create(
          std::make_unique<ProfiledDevice>(std::move(gpu), profile), kLayers));
  KVTIDE_ASSIGN_OR_RETURN(const double bandwidth, Bandwidth(work, profile));
  absl::PrintF("A copy moves %.0f GB/s.\n", bandwidth / 1e9);
  KVTIDE_RETURN_IF_ERROR(work.AddSequence(kChunk));
  const CacheStats stats = work.sequences().front().stats();
  profile.page_bytes =
      static_cast<double>(stats.hot_bytes + stats.warm_bytes) / kLayers;
  KVTIDE_RETURN_IF_ERROR(Report("prompt", 1, bandwidth, profile, [&] {
    work.sequences().clear();
    return work.AddSequence(kChunk);
  }));
  for (const int batch : {1, 16, 64}) {
    while (std::ssize(work.sequences()) < batch) {
      KVTIDE_RETURN_IF_ERROR(work.AddSequence(kChunk));
    }
    KVTIDE_RETURN_IF_ERROR(work.Decode(kSteps));
    KVTIDE_RETURN_IF_ERROR(Report(absl::StrCat("batch ", batch), kSteps,
                                  bandwidth, profile,
                                  [&] { return work.Decode(kSteps); }));
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace kvtide::bench

int main() {
  const absl::Status status = kvtide::bench::Run();
  if (status.ok()) return 0;
  std::cerr << status.message() << '\n';
  return absl::IsUnavailable(status) ? 77 : 1;
}
