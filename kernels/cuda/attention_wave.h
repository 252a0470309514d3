#ifndef KVTIDE_KERNELS_CUDA_ATTENTION_WAVE_H_
#define KVTIDE_KERNELS_CUDA_ATTENTION_WAVE_H_

#include <cstdint>
#include <vector>

#include "kernels/attention.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/launch_data.h"
#include "kernels/cuda/scratch.h"
#include "kernels/cuda/work_queue.h"

namespace kvtide::kernels::cuda {

// Gathers jobs of one head size, and launches as many at once as the scratch
// holds. How a job is cut up never depends on the others.
class AttentionWave {
 public:
  // Only a single token that needs more makes the scratch grow past this.
  static constexpr int64_t kScratchBytes = 32 << 20;

  AttentionWave(WorkQueue& queue, LaunchData& data, Scratch& scratch, int dim)
      : queue_(queue), data_(data), scratch_(scratch), dim_(dim) {}

  void Add(const HeadJob& job);
  void Launch();

 private:
  QueryBlock BlockAt(const HeadJob& job, int64_t first_token) const;
  // Lays the block's scratch out from `start`, and gives its end.
  int64_t PlaceScratch(QueryBlock& block, int64_t start) const;
  bool Fits(int64_t scratch_bytes, int64_t blocks) const;
  const Job* Describe(const HeadJob& job);

  WorkQueue& queue_;
  LaunchData& data_;
  Scratch& scratch_;
  const int dim_;
  std::vector<QueryBlock> blocks_;
  int64_t scratch_used_ = 0;
};

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_ATTENTION_WAVE_H_
