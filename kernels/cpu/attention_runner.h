#ifndef KVTIDE_KERNELS_CPU_ATTENTION_RUNNER_H_
#define KVTIDE_KERNELS_CPU_ATTENTION_RUNNER_H_

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/attention.h"
#include "kernels/cpu/query_block.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/isa.h"
#include "kernels/workspace.h"

namespace kvtide::kernels {

// Runs attention jobs on a thread pool within a few MiB of scratch. Each job is
// cut into blocks of queries, and as many blocks as fit the scratch run at
// once, as a *wave*. Which blocks share a wave has no effect on any result.
class AttentionRunner {
 public:
  AttentionRunner(const Isa& isa, ThreadPool& threads)
      : isa_(isa), threads_(threads), thread_scratch_(threads.threads()) {}

  void Run(std::span<const HeadJob> jobs);

  int64_t scratch_bytes() const;

 private:
  void RunWave();

  const Isa& isa_;
  ThreadPool& threads_;
  std::vector<Workspace> thread_scratch_;
  Workspace wave_scratch_;
  std::vector<QueryBlock> wave_;
  int64_t wave_floats_ = 0;
};

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_CPU_ATTENTION_RUNNER_H_
