#ifndef KVTIDE_KERNELS_CUDA_ATTENTION_WAVE_H_
#define KVTIDE_KERNELS_CUDA_ATTENTION_WAVE_H_

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/launch_data.h"
#include "kernels/cuda/scratch.h"
#include "kernels/cuda/work_queue.h"
#include "kernels/device_attention.h"

namespace kvtide::kernels::cuda {

// Cuts jobs into parts, and launches as many at once as the scratch holds. How
// a job is cut up never depends on the others.
class AttentionWave {
 public:
  // Only a single token that needs more makes `scratch` grow.
  AttentionWave(WorkQueue& queue, LaunchData& data, Scratch& scratch)
      : queue_(queue),
        data_(data),
        scratch_(scratch),
        capacity_bytes_(scratch.bytes()) {}

  // `lock` guards all of this. It is let go while a job's reader reads.
  void Attend(std::span<const LayerJob> jobs,
              std::unique_lock<std::mutex>& lock);

 private:
  void Add(const LayerJob& job, std::unique_lock<std::mutex>& lock);
  // Gives the room for the pages that a reader reads.
  std::byte* Place(const LayerJob& job, Part part);
  // For a job that has a reader. The part is launched alone.
  void AttendReading(const LayerJob& job, const Part& part,
                     std::unique_lock<std::mutex>& lock);
  // Gives `part` as many of its job's remaining tokens as fit.
  void Cut(const LayerJob& job, Part& part) const;
  void Size(const LayerJob& job, int tokens, Part& part) const;
  // Lays the part's scratch out from `start`, and gives its end.
  int64_t PlaceScratch(const LayerJob& job, Part& part, int64_t start,
                       std::byte** room = nullptr) const;
  // Goes on past the picks only if `picked` says so.
  void Launch(absl::FunctionRef<bool()> picked = [] { return true; });

  WorkQueue& queue_;
  LaunchData& data_;
  Scratch& scratch_;
  const int64_t capacity_bytes_;
  std::vector<Part> parts_;
  int64_t scratch_used_ = 0;
};

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_ATTENTION_WAVE_H_
