#ifndef KVTIDE_BENCH_CACHE_CONTENDER_H_
#define KVTIDE_BENCH_CACHE_CONTENDER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "bench/contender.h"
#include "cachemgr/cache.h"

namespace kvtide::bench {

class FastForward;

// A Cache that holds the context of a workload.
class CacheContender final : public Contender {
 public:
  // `options` lacks only the layers.
  static absl::StatusOr<std::unique_ptr<CacheContender>> Create(
      const Workload& workload, CacheOptions options, const PoolOptions& pool);

  CacheContender(const Shape& shape, Cache cache, FastForward& backend)
      : shape_(shape), cache_(std::move(cache)), backend_(backend) {}

  // A chunk goes to a fork, so that each finds the same context.
  absl::Status Attend(int layer, const Step& step) override;
  KeptRows Rows(int kv_head) const override;
  bool appends() const override { return true; }
  std::optional<double> managing_seconds() const override;

  const Cache& cache() const { return cache_; }
  absl::StatusOr<std::unique_ptr<CacheContender>> Fork() const;

 private:
  absl::Status Fill(const Workload& workload);
  absl::Status Feed(Cache& cache, int layer, const Step& step);

  const Shape shape_;
  Cache cache_;
  FastForward& backend_;  // Owned by the cache's pool.
  double seconds_ = 0;
};

}  // namespace kvtide::bench

#endif  // KVTIDE_BENCH_CACHE_CONTENDER_H_
