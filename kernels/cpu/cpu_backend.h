#ifndef KVTIDE_KERNELS_CPU_CPU_BACKEND_H_
#define KVTIDE_KERNELS_CPU_CPU_BACKEND_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/backend.h"
#include "kernels/cpu/attention_runner.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/isa.h"

namespace kvtide::kernels {

// Pages in host memory. Every call has finished when it returns.
class CpuBackend : public Backend {
 public:
  CpuBackend(const Isa& isa, int threads)
      : isa_(isa), threads_(threads), attention_(isa, threads_) {}

  absl::string_view name() const override { return isa_.name; }

  absl::StatusOr<std::byte*> Allocate(int64_t bytes) override;
  void Free(std::byte* memory, int64_t bytes) override;
  void Discard(std::byte* memory, int64_t bytes) override;

  float Magnitude(const Tokens& rows) override;
  void Attend(std::span<const HeadJob> jobs) override { attention_.Run(jobs); }
  void Measure(std::span<const Measurement> measurements) override;
  void Transcode(std::span<const Transcoding> moves) override;
  void Copy(std::span<const BlockCopy> copies) override;

  int report_lag() const override { return 0; }
  void Synchronize() override {}

  int64_t scratch_bytes() const override { return attention_.scratch_bytes(); }

 private:
  const Isa& isa_;
  ThreadPool threads_;
  AttentionRunner attention_;
};

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_CPU_CPU_BACKEND_H_
