#include "cachemgr/cache.h"

#include <cstdint>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "cachemgr/internal/budget.h"
#include "cachemgr/internal/cache_state.h"
#include "cachemgr/internal/checks.h"
#include "cachemgr/internal/device/segments.h"
#include "cachemgr/internal/edits.h"
#include "cachemgr/internal/fork.h"
#include "cachemgr/internal/inspect.h"
#include "cachemgr/internal/layout.h"
#include "cachemgr/internal/limits.h"
#include "cachemgr/internal/statistics.h"

namespace kvtide {

using internal::CacheState;
using internal::Sequence;

absl::StatusOr<Cache> Cache::Create(const CacheOptions& options) {
  KVTIDE_ASSIGN_OR_RETURN(const Pool pool, Pool::Create({}));
  return Create(options, pool);
}

absl::StatusOr<Cache> Cache::Create(const CacheOptions& options,
                                    const Pool& pool) {
  internal::PoolState& state = *pool.state_;
  KVTIDE_ASSIGN_OR_RETURN(const auto call, state.BeginCall());
  KVTIDE_ASSIGN_OR_RETURN(const auto layout,
                          internal::MakeLayout(options, state.extent_bytes()));
  KVTIDE_ASSIGN_OR_RETURN(const internal::Limits limits,
                          internal::LimitsOf(*layout, layout->options));
  for (const internal::LayerLayout& layer : layout->layers) {
    for (const kernels::Role role : internal::kRoles) {
      KVTIDE_RETURN_IF_ERROR(state.backend().CheckSupported(
          layer.spec, layer.rungs.back().formats[role]));
    }
  }
  KVTIDE_ASSIGN_OR_RETURN(auto backing, state.OpenBacking(options.backing));
  return Cache(pool, std::make_unique<CacheState>(
                         layout->options,
                         std::make_unique<Sequence>(layout, limits, state,
                                                    std::move(backing))));
}

Cache::Cache(Pool pool, std::unique_ptr<CacheState> state)
    : pool_(std::move(pool)), state_(std::move(state)) {}

Cache::Cache(Cache&& other) noexcept = default;

Cache& Cache::operator=(Cache&& other) noexcept {
  // Our sequence leaves with `taken`, which keeps its pool alive.
  Cache taken(std::move(other));
  std::swap(pool_, taken.pool_);
  std::swap(state_, taken.state_);
  return *this;
}

Cache::~Cache() {
  if (state_ == nullptr) return;
  const absl::Status ended = state_->Use([&](Sequence& /*sequence*/) {
    state_->sequence.reset();
    return absl::OkStatus();
  });
  // In a child of fork(), what it holds may still be the parent's.
  if (!ended.ok()) std::ignore = state_.release();
}

absl::Status Cache::Attend(int layer, const Tokens& queries,
                           const KeyValues& fresh, const MutableTokens& output,
                           Stream stream) {
  const AttendRequest request = {this, queries, fresh, output};
  return pool_.Attend(layer, {&request, 1}, stream).front();
}

absl::Status Cache::Truncate(int64_t tokens) {
  return state_->Use(
      [&](Sequence& s) { return internal::Truncate(s, tokens); });
}

absl::Status Cache::Pin(int64_t start, int64_t end) {
  return state_->Use([&](Sequence& s) { return internal::Pin(s, start, end); });
}

absl::Status Cache::Unpin(int64_t start, int64_t end) {
  return state_->Use(
      [&](Sequence& s) { return internal::Unpin(s, start, end); });
}

absl::Status Cache::SetBudget(const std::string& budget) {
  return state_->Use([&](Sequence& sequence) -> absl::Status {
    CacheOptions options = state_->options;
    options.budget = budget;
    KVTIDE_ASSIGN_OR_RETURN(internal::Limits limits,
                            internal::LimitsOf(*sequence.layout, options));
    if (limits.backing_bytes < sequence.limits.backing_bytes) {
      limits.backing_bytes = sequence.limits.backing_bytes;
      options.backing_limit = std::to_string(limits.backing_bytes);
    }
    KVTIDE_RETURN_IF_ERROR(internal::SetLimits(sequence, limits));
    state_->options.budget = options.budget;
    state_->options.backing_limit = options.backing_limit;
    return absl::OkStatus();
  });
}

absl::StatusOr<Cache> Cache::Fork() const {
  return state_->Use([&](Sequence& sequence) -> absl::StatusOr<Cache> {
    KVTIDE_ASSIGN_OR_RETURN(auto fork, internal::Fork(sequence));
    return Cache(
        pool_, std::make_unique<CacheState>(state_->options, std::move(fork)));
  });
}

void Cache::Reset() {
  state_
      ->Use([&](Sequence& sequence) {
        state_->sequence = sequence.Successor();
        return absl::OkStatus();
      })
      .IgnoreError();
}

absl::Status Cache::AddExtents(std::span<std::byte* const> extents) {
  return state_->Use([&](Sequence& sequence) {
    KVTIDE_RETURN_IF_ERROR(sequence.pool.CheckExtents(extents));
    return internal::BorrowExtents(sequence, extents);
  });
}

absl::StatusOr<int64_t> Cache::ExtentsFor(int64_t tokens) const {
  KVTIDE_RETURN_IF_ERROR(
      internal::CheckRange("tokens", tokens, 0, internal::kMaxTokens));
  return state_->Use([&](Sequence& sequence) -> absl::StatusOr<int64_t> {
    KVTIDE_ASSIGN_OR_RETURN(
        const int64_t bytes,
        internal::MostRoom(*sequence.layout, sequence.limits.budget_bytes,
                           tokens));
    return sequence.memory->ExtentsFor(bytes) +
           internal::TableExtents(sequence, tokens);
  });
}

absl::StatusOr<KeptRows> Cache::Read(int layer, int kv_head) const {
  KVTIDE_RETURN_IF_ERROR(internal::CheckHead(*state_->layout, layer, kv_head));
  return state_->Use([&](Sequence& sequence) -> absl::StatusOr<KeptRows> {
    KVTIDE_RETURN_IF_ERROR(internal::ObserveAll(sequence));
    return internal::ReadRows(sequence, sequence.layout->uses[layer].layer,
                              kv_head);
  });
}

absl::StatusOr<std::vector<TierSpan>> Cache::Tiers(int layer,
                                                   int kv_head) const {
  KVTIDE_RETURN_IF_ERROR(internal::CheckHead(*state_->layout, layer, kv_head));
  return state_->Use(
      [&](Sequence& sequence) -> absl::StatusOr<std::vector<TierSpan>> {
        KVTIDE_RETURN_IF_ERROR(internal::ObserveAll(sequence));
        return internal::ListTiers(sequence, sequence.layout->uses[layer].layer,
                                   kv_head);
      });
}

CacheStats Cache::stats() const {
  return state_
      ->Use([](Sequence& sequence) -> absl::StatusOr<CacheStats> {
        // A device counts its own recalls.
        if (sequence.exact.store() != nullptr)
          internal::ObserveAll(sequence).IgnoreError();
        return internal::CollectStats(sequence);
      })
      .value_or(CacheStats());
}

int64_t Cache::tokens_seen() const {
  return state_
      ->Use([](Sequence& sequence) -> absl::StatusOr<int64_t> {
        return sequence.table.MostTokens();
      })
      .value_or(0);
}

const CacheOptions& Cache::options() const { return state_->options; }

int Cache::window_tokens() const {
  return state_->layout->geometry.window_tokens;
}

CacheState& CacheState::Of(const Cache& cache) { return *cache.state_; }

}  // namespace kvtide
