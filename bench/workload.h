// A cache filled with Gaussian tokens, ready to be timed.

#ifndef KVTIDE_BENCH_WORKLOAD_H_
#define KVTIDE_BENCH_WORKLOAD_H_

#include <cstdint>
#include <vector>

#include "cachemgr/cache.h"
#include "cachemgr/options.h"

namespace kvtide::bench {

class FastForward;

class Workload {
 public:
  // Every layer must have the same shape. Aborts if the options are refused.
  Workload(const CacheOptions& options, int64_t tokens, int threads);

  // One decode step of the next layer, in rotation.
  void Step() { Feed(1); }

  const Cache& cache() const { return cache_; }

 private:
  void Feed(int tokens);

  FastForward* backend_ = nullptr;  // Owned by the cache's pool.
  Cache cache_;
  std::vector<float> noise_;
  std::vector<float> output_;
  int64_t calls_ = 0;
};

}  // namespace kvtide::bench

#endif  // KVTIDE_BENCH_WORKLOAD_H_
