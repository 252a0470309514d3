#include "bench/cache_contender.h"

#include <algorithm>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "cachemgr/internal/backends.h"
#include "cachemgr/internal/pool_state.h"
#include "kernels/cpu/cpu_backend.h"

namespace kvtide::bench {

// The production back end, except that it attends just the last query of a
// chunk. That makes filling a long context nearly linear in time, and still
// gives the policy statistics to go by.
class FastForward : public kernels::CpuBackend {
 public:
  using CpuBackend::CpuBackend;

  void Attend(std::span<const kernels::HeadJob> jobs) override {
    std::vector<kernels::HeadJob> shortened(jobs.begin(), jobs.end());
    for (kernels::HeadJob& job : shortened) {
      const int64_t skipped = job.queries.tokens - 1;
      job.queries = job.queries.SliceTokens(skipped, 1);
      job.position += skipped;
    }
    seconds_ += Seconds([&] { CpuBackend::Attend(shortened); });
  }

  double seconds() const { return seconds_; }

 private:
  double seconds_ = 0;
};

absl::Status CacheContender::Fill() {
  const int64_t row = shape_.query_heads * shape_.head_dim;
  const int64_t chunk =
      std::clamp<int64_t>(shape_.tokens / 32, 1, kMostNoise / row);
  std::vector<float> output(chunk * row);
  int64_t seed = 0;
  for (int64_t left = shape_.tokens; left > 0; left -= chunk) {
    for (int l = 0; l < shape_.layers; ++l, seed += 3) {
      KVTIDE_RETURN_IF_ERROR(
          Feed(l, std::min(left, chunk),
               {Noise(seed), Noise(seed + 1), Noise(seed + 2), output.data()}));
    }
  }
  return absl::OkStatus();
}

absl::Status CacheContender::Feed(int layer, int64_t tokens, const Step& step) {
  const auto rows = [&](const float* data, int heads) {
    return Tokens::Dense(data, DType::kF32, tokens, heads, shape_.head_dim);
  };
  absl::Status status;
  seconds_ += Seconds([&] {
    status = cache_.Attend(
        layer, rows(step.queries, shape_.query_heads),
        {rows(step.keys, shape_.kv_heads), rows(step.values, shape_.kv_heads)},
        MutableTokens::Dense(step.output, DType::kF32, tokens,
                             shape_.query_heads, shape_.head_dim));
  });
  return status;
}

std::optional<double> CacheContender::managing_seconds() const {
  return seconds_ - backend_.seconds();
}

absl::StatusOr<std::unique_ptr<CacheContender>> CacheContender::Fork() const {
  KVTIDE_ASSIGN_OR_RETURN(Cache fork, cache_.Fork());
  return std::make_unique<CacheContender>(shape_, std::move(fork), backend_);
}

absl::StatusOr<std::unique_ptr<CacheContender>> CacheContender::Create(
    const Shape& shape, CacheOptions options, const PoolOptions& pool) {
  KVTIDE_ASSIGN_OR_RETURN(const auto* isa, internal::ChooseIsa(pool.kernels));
  auto owned = std::make_unique<FastForward>(*isa, pool.threads);
  const FastForward& backend = *owned;
  options.layers.assign(shape.layers,
                        {shape.query_heads, shape.kv_heads, shape.head_dim});
  options.max_tokens = shape.tokens;
  KVTIDE_ASSIGN_OR_RETURN(
      Cache cache,
      Cache::Create(options, Pool(std::make_shared<internal::PoolState>(
                                 pool, std::move(owned)))));
  auto contender =
      std::make_unique<CacheContender>(shape, std::move(cache), backend);
  KVTIDE_RETURN_IF_ERROR(contender->Fill());
  return contender;
}

}  // namespace kvtide::bench
