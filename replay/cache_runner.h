#ifndef KVTIDE_REPLAY_CACHE_RUNNER_H_
#define KVTIDE_REPLAY_CACHE_RUNNER_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cachemgr/cache.h"
#include "kvtide/v1/verdict.pb.h"
#include "replay/tier_map.h"
#include "replay/trace.h"

namespace kvtide::replay {

// A cache being played a trace, with its time and its memory watched.
class CacheRunner {
 public:
  // `cache` is new, and has the layers of `trace`, which must outlive this.
  CacheRunner(Cache cache, const Trace& trace);

  const Cache& cache() const { return cache_; }
  const std::string& policy() const { return cache_.options().policy; }

  // Gives every layer the next tokens at once, and drops the outputs.
  absl::Status Read(int64_t tokens);
  // Gives every layer the next token, and keeps the outputs as those of `step`,
  // which is below kBlockSteps.
  absl::Status Decode(int step);

  std::span<const float> Output(int layer, int step, int query_head) const;
  absl::StatusOr<TierMap> Map(int layer, int kv_head) const;

  // Fills in the peaks, and the recoveries that the cache counts itself.
  void Report(v1::PolicyMetrics& metrics) const;
  const std::vector<double>& step_ns() const { return step_ns_; }

 private:
  void Advance(int64_t tokens);

  Cache cache_;
  const Trace* trace_;
  int64_t position_ = 0;
  std::vector<std::vector<float>> outputs_;  // By layer: [step, heads, dim].
  std::vector<double> step_ns_;
  CacheStats stats_;  // After the last token.
  int64_t peak_hot_bytes_ = 0;
  int64_t peak_warm_bytes_ = 0;
  int64_t peak_overhead_bytes_ = 0;
  int64_t peak_backing_bytes_ = 0;
};

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_CACHE_RUNNER_H_
