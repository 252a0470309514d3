#ifndef KVTIDE_KERNELS_CPU_CPU_BACKEND_H_
#define KVTIDE_KERNELS_CPU_CPU_BACKEND_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <list>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/backend.h"
#include "kernels/cpu/attention_runner.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/isa.h"

namespace kvtide::kernels {

// Pages in host memory. Every call has finished when it returns.
class CpuBackend : public Backend, public HostAttention {
 public:
  CpuBackend(const Isa& isa, int threads, Lender lender = nullptr)
      : isa_(isa), threads_(threads, std::move(lender)) {}

  absl::string_view name() const override { return isa_.name; }
  std::string device() const override { return "cpu"; }
  absl::Status status() const override { return absl::OkStatus(); }
  absl::Status CheckSupported(const AttentionSpec& /*spec*/,
                              Format /*format*/) const override {
    return absl::OkStatus();
  }
  HostAttention* on_host() override { return this; }

  // It costs nothing until it is written.
  absl::StatusOr<std::byte*> Allocate(int64_t bytes) override;
  void Free(std::byte* memory, int64_t bytes) override;
  void Discard(std::byte* memory, int64_t bytes) override;
  absl::StatusOr<std::byte*> AllocateOnHost(int64_t bytes) override {
    return Allocate(bytes);
  }
  void FreeOnHost(std::byte* memory, int64_t bytes) override {
    Free(memory, bytes);
  }
  void Upload(std::byte* to, std::span<const std::byte> from) override;
  void Download(std::span<std::byte> to, const std::byte* from) override;

  std::optional<float> Magnitude(const Tokens& rows) override;
  void Attend(std::span<const HeadJob> jobs) override;
  void Measure(const AttentionSpec& spec, std::span<const WindowView> windows,
               std::span<WindowMoments> results) override;
  void Transcode(std::span<const Transcoding> moves) override;
  void Copy(std::span<const BlockCopy> copies) override;

  int64_t scratch_bytes() const override { return scratch_bytes_; }

 private:
  const Isa& isa_;
  ThreadPool threads_;
  std::mutex mutex_;
  // Each call of Attend borrows one, so that calls can overlap.
  std::list<AttentionRunner> idle_runners_;
  std::atomic<int64_t> scratch_bytes_ = 0;
};

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_CPU_CPU_BACKEND_H_
