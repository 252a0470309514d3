// The C++ surface that docs/surface.md lists. This stops compiling if any of it
// leaves, or changes so that a released program would not compile.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "cachemgr/cache.h"
#include "cachemgr/options.h"
#include "cachemgr/pool.h"
#include "cachemgr/profile.h"
#include "cachemgr/size.h"
#include "cachemgr/snapshot.h"
#include "cachemgr/stats.h"
#include "kernels/tokens.h"

namespace kvtide {
namespace {

using absl::Status;
using absl::StatusOr;
using std::string;

template <typename T>
void Gives(const std::type_identity_t<T>& /*result*/) {}

[[maybe_unused]] void UseOptions(const string& text) {
  const Profile profile = {
      .model_id = text,
      .layers = {LayerProfile{
          .head_dim = 1,
          .heads = {HeadWeights{.keys = 1, .values = 1, .deletion = 1}}}},
      .kv_types = text,
      .nvm4_levels = {1}};
  const LayerOptions layer = {.query_heads = 1,
                              .kv_heads = 1,
                              .head_dim = 1,
                              .value_dim = 1,
                              .scale = 1,
                              .soft_cap = 1,
                              .sliding_window = 1,
                              .sink_logits = {1},
                              .rope_frequencies = {1},
                              .attention_chunk = 1,
                              .latent = true,
                              .shares_layer = std::nullopt};
  Gives<int>(layer.query_dim());
  Gives<CacheOptions>({.layers = {layer},
                       .budget = text,
                       .max_tokens = kMaxLayers,
                       .policy = text,
                       .hot_dtype = DType::kF16,
                       .sink_tokens = std::nullopt,
                       .recent_tokens = 1,
                       .kv_types = text,
                       .model_id = text,
                       .backing = kMemoryBacking,
                       .backing_limit = text,
                       .profile = profile,
                       .nvm_noise = text});
  Gives<CacheOptions>({.rewind_tokens = 1});
  Gives<PoolOptions>({.max_bytes = 1});
  Gives<PoolOptions>({.device = text,
                      .threads = 1,
                      .kernels = text,
                      .memory = PoolOptions::Memory::kOwn,
                      .extent_bytes = kMaxBytes});
  Gives<PoolOptions::Memory>(PoolOptions::Memory::kCaller);
  Gives<float>(kMaxMagnitude);
  Gives<string>(DTypeName(DType::kBF16));
  Gives<StatusOr<DType>>(DTypeNamed(text, text));
  Gives<StatusOr<int64_t>>(ParseBytes(text, text));
  Gives<string>(FormatBytes(1));
}

[[maybe_unused]] void UseAttention(Cache& cache, const Pool& pool, float* data,
                                   std::span<std::byte* const> extents) {
  const Tokens rows = {.data = data,
                       .dtype = DType::kF32,
                       .tokens = 1,
                       .heads = 1,
                       .dim = 1,
                       .token_stride = 1,
                       .head_stride = 1};
  const auto output = MutableTokens::Dense(data, DType::kF32, 1, 1, 1);
  const KeyValues fresh = {.keys = rows.SliceTokens(0, 1),
                           .values = rows.SliceHeads(0, 1)};
  const AttendRequest request = {
      .cache = &cache, .queries = rows, .fresh = fresh, .output = output};
  Gives<const std::byte*>(rows.Row(0, 0) + ElementBytes(rows.dtype));
  Gives<Status>(cache.Attend(0, rows, fresh, output));
  Gives<Status>(cache.Attend(0, rows, fresh, output, Stream{.handle = data}));
  Gives<std::vector<Status>>(pool.Attend(0, {&request, 1}));
  Gives<std::vector<Status>>(pool.Attend(0, {&request, 1}, Stream()));
  Gives<StatusOr<Pool>>(Pool::Create({}));
  Gives<Status>(pool.Synchronize());
  Gives<Status>(pool.AddExtents(extents));
  Gives<Status>(cache.AddExtents(extents));
  Gives<StatusOr<int64_t>>(cache.ExtentsFor(pool.held_bytes()));
  Gives<string>(pool.kernels() + pool.device());
}

[[maybe_unused]] void UseCache(Cache& cache, string& text) {
  const ExpectedModel model = {.model_id = text,
                               .layers = cache.options().layers};
  Gives<StatusOr<Cache>>(Cache::Create(cache.options()));
  Gives<StatusOr<Cache>>(Cache::Create(cache.options(), cache.pool()));
  Gives<StatusOr<Cache>>(Cache::Load(text, cache.pool()));
  Gives<StatusOr<Cache>>(Cache::Load(text, cache.pool(), model, text, &text));
  Gives<StatusOr<Cache>>(cache.Fork());
  Gives<StatusOr<string>>(cache.Save());
  Gives<StatusOr<string>>(cache.Save(text));
  Gives<Status>(cache.Restore(text));
  Gives<Status>(cache.Truncate(cache.tokens_seen()));
  Gives<Status>(cache.Pin(0, cache.window_tokens()));
  Gives<Status>(cache.Unpin(0, cache.stats().whole_tokens));
  Gives<Status>(cache.SetBudget(text));
  Gives<Status>(cache.SaveFile(text));
  Gives<Status>(cache.SaveFile(text, text));
  Gives<StatusOr<Cache>>(Cache::LoadFile(text, cache.pool()));
  Gives<StatusOr<Cache>>(
      Cache::LoadFile(text, cache.pool(), model, text, &text));
  cache.Reset();
  Gives<StatusOr<SnapshotHeader>>(ReadSnapshotHeader(text));
  Gives<SnapshotHeader>({.options = cache.options(), .note = kPartialPrefix});
  Gives<Status>(WriteSnapshotFile(text, text));
  Gives<StatusOr<string>>(ReadSnapshotFile(text));
}

[[maybe_unused]] void UseReports(const Cache& cache) {
  const CacheStats s = cache.stats();
  Gives<std::vector<int64_t>>(
      {s.tokens_seen,        s.sealed_tokens,       s.budget_bytes,
       s.used_bytes,         s.peak_bytes,          s.hot_bytes,
       s.warm_bytes,         s.overhead_bytes,      s.scratch_bytes,
       s.hot_windows,        s.warm_windows,        s.cold_windows,
       s.demotions,          s.promotions,          s.promoted_bytes,
       s.backing_bytes,      s.backing_limit_bytes, s.recalls,
       s.backing_read_bytes, s.backing_faults});
  const KeptRows rows = *cache.Read(0, 0);
  Gives<std::vector<int64_t>>(rows.positions);
  Gives<std::vector<std::vector<float>>>({rows.keys, rows.values});
  const TierSpan span = cache.Tiers(0, 0)->front();
  Gives<std::vector<int64_t>>({span.start, span.end, span.bytes, span.recalls});
  Gives<std::vector<Tier>>({span.tier, Tier::kHot, Tier::kWarm, Tier::kCold});
  Gives<string>(span.key_type + span.value_type);
  Gives<float>(span.backed ? span.score : 0);
}

}  // namespace
}  // namespace kvtide
