#include "kernels/cuda/cuda_backend.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "kernels/cuda/attention_wave.h"
#include "kernels/cuda/batch.h"
#include "kernels/cuda/launch_data.h"
#include "kernels/cuda/scratch.h"
#include "kernels/cuda/table_work.h"
#include "kernels/cuda/work_queue.h"
#include "kernels/format.h"

namespace kvtide::kernels::cuda {
namespace {

// A larger chip needs more work at once to fill it.
int64_t ScratchBytes(const Device& device) {
  return int64_t{std::bit_floor(static_cast<unsigned>(
             std::clamp(device.multiprocessors(), 8, 128)))}
         << 20;
}

class CudaBackend final : public Backend, public DeviceAttention {
 public:
  explicit CudaBackend(std::unique_ptr<Device> device)
      : queue_(std::move(device)) {}

  absl::string_view name() const override { return "cuda"; }
  std::string device() const override { return queue_.device().name(); }
  absl::Status status() const override { return queue_.status(); }
  DeviceAttention* on_device() override { return this; }

  absl::Status Enter(Stream stream) override {
    const std::lock_guard lock(mutex_);
    return queue_.Enter(stream);
  }
  void Leave(Stream stream) override {
    const std::lock_guard lock(mutex_);
    queue_.Leave(stream);
  }

  absl::Status CheckSupported(const AttentionSpec& spec,
                              Format format) const override {
    if (format > Format::kInt2) {
      return absl::InvalidArgumentError(
          absl::StrCat("kv_types has ", FormatName(format),
                       ", which only the CPU takes; use a tide format, or the "
                       "device \"cpu\""));
    }
    if (spec.latent) {
      constexpr int kKeys = KeyDim(kLatentQueryDim);
      constexpr int kValues = ValueDim(kLatentQueryDim);
      if (spec.key_dim == kKeys && spec.value_dim == kValues)
        return absl::OkStatus();
      return absl::InvalidArgumentError(absl::StrCat(
          "a latent layer has head_dim ", spec.key_dim, " and value_dim ",
          spec.value_dim, ", but on a GPU they must be ", kKeys, " and ",
          kValues, "; use the device \"cpu\""));
    }
    if (spec.key_dim == spec.value_dim &&
        std::ranges::count(kHeadDims, spec.key_dim) > 0) {
      return absl::OkStatus();
    }
    return absl::InvalidArgumentError(absl::StrCat(
        "head_dim is ", spec.key_dim, " and value_dim is ", spec.value_dim,
        ", but on a GPU they must be equal, and one of ",
        absl::StrJoin(kHeadDims, ", "), "; use the device \"cpu\""));
  }

  absl::StatusOr<std::byte*> Allocate(int64_t bytes) override {
    const std::lock_guard lock(mutex_);
    return queue_.Allocate(bytes);
  }
  void Free(std::byte* memory, int64_t bytes) override {
    const std::lock_guard lock(mutex_);
    queue_.Free(memory, bytes);
  }
  void Discard(std::byte* /*memory*/, int64_t /*bytes*/) override {}

  absl::StatusOr<std::byte*> AllocateOnHost(int64_t bytes) override {
    const std::lock_guard lock(mutex_);
    return queue_.AllocatePinned(bytes);
  }
  void FreeOnHost(std::byte* memory, int64_t /*bytes*/) override {
    const std::lock_guard lock(mutex_);
    queue_.FreePinned(memory);
  }
  void Upload(std::byte* to, std::span<const std::byte> from) override {
    const std::lock_guard lock(mutex_);
    queue_.Upload(to, from);
  }
  void Download(std::span<std::byte> to, const std::byte* from) override {
    const std::lock_guard lock(mutex_);
    queue_.Download(to, from);
  }

  std::optional<float> Magnitude(const Tokens& /*rows*/) override {
    return std::nullopt;
  }

  void Edit(std::span<const TableEdit> edits) override {
    const std::lock_guard lock(mutex_);
    tables_.Edit(edits);
  }
  void Attend(std::span<const LayerJob> jobs) override {
    std::unique_lock lock(mutex_);
    wave_.Attend(jobs, lock);
  }
  void Collect(std::span<const TableRef> tables, Take take) override {
    const std::lock_guard lock(mutex_);
    tables_.Collect(tables, take);
  }

  void Measure(const AttentionSpec& spec, std::span<const WindowView> windows,
               std::span<WindowMoments> results) override {
    const std::lock_guard lock(mutex_);
    results_.Grow(static_cast<int64_t>(results.size_bytes()));
    if (!queue_.status().ok()) return;
    for (const int dim : kHeadDims) {
      if (dim != spec.key_dim && dim != spec.value_dim) continue;
      auto* result = reinterpret_cast<WindowMoments*>(results_.data());
      Batch<PageMoment> batch(queue_, data_, Kernel::kMeasure, dim);
      for (const WindowView& window : windows) {
        if (dim == spec.key_dim)
          batch.Add({{window.keys, Role::kKeys, window.tokens},
                     &result->key_variance});
        if (dim == spec.value_dim)
          batch.Add({{window.values, Role::kValues, window.tokens},
                     &result->value_energy});
        ++result;
      }
      batch.Launch();
    }
    queue_.Download(std::as_writable_bytes(results), results_.data());
  }

  void Transcode(std::span<const Transcoding> moves) override {
    if (moves.empty()) return;
    const std::lock_guard lock(mutex_);
    for (const int dim : kHeadDims) {
      Batch<PageMove> batch(queue_, data_, Kernel::kTranscode, dim);
      for (const auto& [from, to, shape] : moves) {
        if (shape.dim != dim) continue;
        batch.Add({{from, shape.role, shape.tokens, shape.position,
                    data_.Add(shape.rope)},
                   to});
      }
      batch.Launch();
    }
  }

  void Copy(std::span<const BlockCopy> copies) override {
    const std::lock_guard lock(mutex_);
    Batch<BlockCopy> batch(queue_, data_, Kernel::kCopy);
    for (const BlockCopy& copy : copies) batch.Add(copy);
    batch.Launch();
  }

  int64_t Mark() override {
    const std::lock_guard lock(mutex_);
    return queue_.Mark();
  }
  bool Reached(int64_t mark) override {
    const std::lock_guard lock(mutex_);
    return queue_.Reached(mark);
  }
  void Synchronize() override {
    const std::lock_guard lock(mutex_);
    queue_.Wait(queue_.Mark());
  }

  int64_t scratch_bytes() const override {
    const std::lock_guard lock(mutex_);
    return scratch_bytes_;
  }

 private:
  // Guards what follows. A call holds it only to add to the queue, unless it
  // waits for the device, which all later work would have to do anyway.
  mutable std::mutex mutex_;
  WorkQueue queue_;
  int64_t scratch_bytes_ = 0;
  Scratch results_{queue_, scratch_bytes_, ScratchBytes(queue_.device())};
  Scratch launch_memory_{queue_, scratch_bytes_, LaunchData::kBytes};
  LaunchData data_{queue_, launch_memory_.data()};
  AttentionWave wave_{queue_, data_, results_};
  TableWork tables_{queue_, data_};
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(
    std::unique_ptr<Device> device) {
  auto backend = std::make_unique<CudaBackend>(std::move(device));
  KVTIDE_RETURN_IF_ERROR(backend->status());
  return backend;
}

}  // namespace kvtide::kernels::cuda
