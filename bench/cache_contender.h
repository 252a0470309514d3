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

// A Cache that holds a context of Gaussian tokens.
class CacheContender final : public Contender {
 public:
  // `options` lacks only the layers.
  static absl::StatusOr<std::unique_ptr<CacheContender>> Create(
      const Shape& shape, CacheOptions options, const PoolOptions& pool);

  CacheContender(const Shape& shape, Cache cache, const FastForward& backend)
      : shape_(shape), cache_(std::move(cache)), backend_(backend) {}

  absl::Status Attend(int layer, const Step& step) override {
    return Feed(layer, 1, step);
  }
  KeptRows Rows(int kv_head) const override { return *cache_.Read(0, kv_head); }
  bool appends() const override { return true; }
  std::optional<double> managing_seconds() const override;

  const Cache& cache() const { return cache_; }
  absl::StatusOr<std::unique_ptr<CacheContender>> Fork() const;

 private:
  absl::Status Fill();
  absl::Status Feed(int layer, int64_t tokens, const Step& step);

  const Shape shape_;
  Cache cache_;
  const FastForward& backend_;  // Owned by the cache's pool.
  double seconds_ = 0;
};

}  // namespace kvtide::bench

#endif  // KVTIDE_BENCH_CACHE_CONTENDER_H_
