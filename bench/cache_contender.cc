#include "bench/cache_contender.h"

#include <algorithm>
#include <iterator>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "cachemgr/internal/backends.h"
#include "cachemgr/internal/pool_state.h"
#include "kernels/cpu/cpu_backend.h"

namespace kvtide::bench {

// The production back end, except that it can attend just the last query of a
// chunk. That makes filling a long context nearly linear in time, and still
// gives the policy statistics to go by.
class FastForward : public kernels::CpuBackend {
 public:
  using CpuBackend::CpuBackend;

  void Attend(std::span<const kernels::HeadJob> jobs) override {
    std::vector<kernels::HeadJob> shortened(jobs.begin(), jobs.end());
    for (kernels::HeadJob& job : shortened) {
      const int64_t skipped = skipping_ ? job.queries.tokens - 1 : 0;
      job.queries =
          job.queries.SliceTokens(skipped, job.queries.tokens - skipped);
      job.position += skipped;
    }
    seconds_ += Seconds([&] { CpuBackend::Attend(shortened); });
  }

  void set_skipping(bool skipping) { skipping_ = skipping; }
  double seconds() const { return seconds_; }

 private:
  bool skipping_ = false;
  double seconds_ = 0;
};

absl::Status CacheContender::Fill(const Workload& workload) {
  const int64_t chunk =
      std::clamp<int64_t>(shape_.tokens / 32, 1, Workload::kMostStepTokens);
  std::vector<float> output(chunk * shape_.query_heads * shape_.head_dim);
  for (int64_t at = 0; at < shape_.tokens; at += chunk) {
    for (int l = 0; l < shape_.layers; ++l) {
      Step step = workload.At(l, at, std::min(chunk, shape_.tokens - at));
      step.output = output.data();
      KVTIDE_RETURN_IF_ERROR(Feed(cache_, l, step));
    }
  }
  return absl::OkStatus();
}

absl::Status CacheContender::Attend(int layer, const Step& step) {
  if (step.tokens == 1) return Feed(cache_, layer, step);
  KVTIDE_ASSIGN_OR_RETURN(Cache fork, cache_.Fork());
  return Feed(fork, layer, step);
}

absl::Status CacheContender::Feed(Cache& cache, int layer, const Step& step) {
  const int64_t tokens = step.tokens;
  const auto rows = [&](const float* data, int heads) {
    return Tokens::Dense(data, DType::kF32, tokens, heads, shape_.head_dim);
  };
  KeyValues fresh = {rows(step.keys + shape_.latent_dim, shape_.kv_heads),
                     rows(step.values, shape_.kv_heads)};
  fresh.keys.dim -= shape_.latent_dim;
  fresh.values.dim = shape_.output_dim();
  absl::Status status;
  seconds_ += Seconds([&] {
    status = cache.Attend(
        layer, rows(step.queries, shape_.query_heads), fresh,
        MutableTokens::Dense(step.output, DType::kF32, tokens,
                             shape_.query_heads, shape_.output_dim()));
  });
  return status;
}

KeptRows CacheContender::Rows(int kv_head) const {
  KeptRows rows = cache_.Read(0, kv_head).value();
  const int latent = shape_.latent_dim;
  if (latent == 0) return rows;
  const int rest = shape_.head_dim - latent;
  std::vector<float> whole;
  for (size_t t = 0; t < rows.positions.size(); ++t) {
    std::copy_n(&rows.values[t * latent], latent, std::back_inserter(whole));
    std::copy_n(&rows.keys[t * rest], rest, std::back_inserter(whole));
  }
  return {rows.positions, whole, whole};
}

std::optional<double> CacheContender::managing_seconds() const {
  return seconds_ - backend_.seconds();
}

absl::StatusOr<std::unique_ptr<CacheContender>> CacheContender::Fork() const {
  KVTIDE_ASSIGN_OR_RETURN(Cache fork, cache_.Fork());
  return std::make_unique<CacheContender>(shape_, std::move(fork), backend_);
}

absl::StatusOr<std::unique_ptr<CacheContender>> CacheContender::Create(
    const Workload& workload, CacheOptions options, const PoolOptions& pool) {
  const Shape& shape = workload.shape();
  KVTIDE_ASSIGN_OR_RETURN(const auto* isa, internal::ChooseIsa(pool.kernels));
  auto owned = std::make_unique<FastForward>(*isa, pool.threads);
  FastForward& backend = *owned;
  // Only a policy that must choose needs a model's real attention.
  backend.set_skipping(!workload.recorded() || options.budget.back() != '%');
  options.layers.assign(shape.layers,
                        {.query_heads = shape.query_heads,
                         .kv_heads = shape.kv_heads,
                         .head_dim = shape.head_dim - shape.latent_dim,
                         .value_dim = shape.output_dim(),
                         .latent = shape.latent_dim > 0});
  options.max_tokens = shape.tokens;
  KVTIDE_ASSIGN_OR_RETURN(
      Cache cache,
      Cache::Create(options, Pool(std::make_shared<internal::PoolState>(
                                 pool, std::move(owned)))));
  auto contender =
      std::make_unique<CacheContender>(shape, std::move(cache), backend);
  KVTIDE_RETURN_IF_ERROR(contender->Fill(workload));
  backend.set_skipping(false);
  return contender;
}

}  // namespace kvtide::bench
