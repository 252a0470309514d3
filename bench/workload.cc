#include "bench/workload.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <random>
#include <span>
#include <utility>

#include "cachemgr/internal/pool_state.h"
#include "kernels/cpu/cpu_backend.h"

namespace kvtide::bench {

// The production back end, except that it can attend just the last query of
// each chunk. That makes filling a long context nearly linear in time, and
// still gives the policy statistics to go by.
class FastForward : public kernels::CpuBackend {
 public:
  using CpuBackend::CpuBackend;

  void Attend(std::span<const kernels::HeadJob> jobs) override {
    if (!skipping) return CpuBackend::Attend(jobs);
    std::vector<kernels::HeadJob> shortened(jobs.begin(), jobs.end());
    for (kernels::HeadJob& job : shortened) {
      const int64_t skipped = job.queries.tokens - 1;
      job.queries = job.queries.SliceTokens(skipped, 1);
      job.position += skipped;
    }
    CpuBackend::Attend(shortened);
  }

  bool skipping = true;
};

namespace {

constexpr int kChunk = 256;
constexpr int kNoiseFloats = 1 << 21;

void Check(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status << "\n";
  std::abort();
}

Cache MakeCache(const CacheOptions& options, int threads,
                FastForward*& backend) {
  auto owned =
      std::make_unique<FastForward>(*kernels::SupportedIsas().front(), threads);
  backend = owned.get();
  absl::StatusOr<Cache> cache =
      Cache::Create(options, Pool(std::make_shared<internal::PoolState>(
                                 PoolOptions{}, std::move(owned))));
  Check(cache.status());
  return *std::move(cache);
}

}  // namespace

Workload::Workload(const CacheOptions& options, int64_t tokens, int threads)
    : cache_(MakeCache(options, threads, backend_)) {
  const LayerOptions& shape = cache_.options().layers.front();
  output_.resize(int64_t{kChunk} * shape.query_heads * shape.head_dim);
  noise_.resize(kNoiseFloats + output_.size());
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  for (float& value : noise_) value = normal(random);
  for (; tokens > 0; tokens -= kChunk) {
    for (size_t l = 0; l < options.layers.size(); ++l) {
      Feed(static_cast<int>(std::min<int64_t>(tokens, kChunk)));
    }
  }
  backend_->skipping = false;
}

void Workload::Feed(int tokens) {
  const std::vector<LayerOptions>& layers = cache_.options().layers;
  const LayerOptions& shape = layers.front();
  const auto rows = [&](int salt, int heads) {
    const int64_t offset = (3 * calls_ + salt) * 300'007 % kNoiseFloats;
    return Tokens::Dense(&noise_[offset], DType::kF32, tokens, heads,
                         shape.head_dim);
  };
  Check(cache_.Attend(static_cast<int>(calls_ % std::ssize(layers)),
                      rows(0, shape.query_heads),
                      {rows(1, shape.kv_heads), rows(2, shape.kv_heads)},
                      MutableTokens::Dense(output_.data(), DType::kF32, tokens,
                                           shape.query_heads, shape.head_dim)));
  ++calls_;
}

}  // namespace kvtide::bench
