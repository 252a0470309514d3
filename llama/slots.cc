#include "llama/slots.h"

#include <string>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "llama/messages.h"
#include "llama/settings.h"

namespace kvtide::llama {
namespace {

int64_t DenseBytes(const Model& model, int64_t tokens) {
  int64_t numbers = 0;
  for (const kvtide_layer& layer : model.layers) {
    numbers += layer.kv_heads * (layer.head_dim + layer.value_dim);
  }
  return 2 * numbers * tokens;
}

}  // namespace

kvtide_stats StatsOf(const kvtide_cache* cache) {
  kvtide_stats stats = KVTIDE_STATS_INIT;
  kvtide_cache_stats(cache, &stats);
  return stats;
}

absl::StatusOr<Owned<kvtide_cache>> Fork(const kvtide_cache* cache) {
  kvtide_cache* fork = nullptr;
  KVTIDE_RETURN_IF_ERROR(Called(kvtide_cache_fork(cache, &fork)));
  return Owned<kvtide_cache>(fork);
}

Slots::Slots(Model model, int count) : model_(std::move(model)), slots_(count) {
  kvtide_pool_options options = TheSettings().pool;
  if (options.threads == 0)
    options.threads = std::thread::hardware_concurrency();
  options.run = Team::Run;
  options.run_context = &team_;
  kvtide_pool* pool = nullptr;
  if (kvtide_pool_create(&options, &pool) != KVTIDE_OK) {
    Stop(kvtide_last_error());
  }
  pool_.reset(pool);
  const auto cache = NewCache();
  if (!cache.ok()) {
    Stop(cache.status().message(), absl::IsOutOfRange(cache.status())
                                       ? " (--budget, or KVTIDE_BUDGET)"
                                       : "");
  }
  limits_ = StatsOf(cache->get());
}

Slots::~Slots() {
  Say("attended ", attended_, " tokens");
  for (size_t s = 0; s < slots_.size(); ++s) {
    if (!slots_[s].cache.ok() || slots_[s].whole == 0) continue;
    const kvtide_stats stats = StatsOf(slots_[s].cache->get());
    Say("slot ", s, " holds ", stats.tokens_seen, " tokens in ",
        MiB(stats.used_bytes), ", where 16 bits would take ",
        MiB(DenseBytes(model_, stats.tokens_seen)), "; its windows are ",
        stats.hot_windows, " hot, ", stats.warm_windows, " warm and ",
        stats.cold_windows, " deleted",
        stats.backing_limit_bytes == 0
            ? ""
            : absl::StrCat("; its backing store has ", MiB(stats.backing_bytes),
                           " and an index of ", MiB(stats.index_bytes),
                           ", and gave ", stats.recalls, " recalls"));
  }
}

void Slots::UseThreads(int threads) {
  const int64_t chosen = TheSettings().pool.threads;
  team_.set_threads(chosen > 0 ? chosen : threads);
}

absl::StatusOr<Owned<kvtide_cache>> Slots::NewCache(
    const kvtide_stats* limits) const {
  kvtide_cache_options options = TheSettings().cache;
  options.layers = model_.layers.data();
  options.layer_count = model_.layers.size();
  if (!model_.numbers.empty()) options.layer_numbers = model_.numbers.data();
  if (options.max_tokens == 0) options.max_tokens = model_.cells;
  std::string budget;
  std::string backing_limit;
  if (limits != nullptr) {
    budget = std::to_string(limits->budget_bytes);
    backing_limit = std::to_string(limits->backing_limit_bytes);
    options.budget = budget.c_str();
    if (options.backing != nullptr && limits->backing_limit_bytes > 0) {
      options.backing_limit = backing_limit.c_str();
    }
  }
  kvtide_cache* cache = nullptr;
  KVTIDE_RETURN_IF_ERROR(Called(kvtide_cache_create(pool(), &options, &cache)));
  return Owned<kvtide_cache>(cache);
}

absl::Status Slots::Slot::Has(int64_t tokens) const {
  if (!cache.ok() || tokens <= whole) return cache.status();
  return absl::DataLossError(absl::StrCat(
      "llama.cpp counts on ", tokens, " tokens in a slot that has ", whole));
}

absl::StatusOr<kvtide_cache*> Slots::BeginStep(int slot, int64_t start,
                                               int64_t tokens) {
  if (start == 0) Replace(slot, NewCache());
  Slot& own = slots_[slot];
  KVTIDE_RETURN_IF_ERROR(own.Has(start));
  if (start < own.furthest) {
    KVTIDE_RETURN_IF_ERROR(
        Called(kvtide_cache_truncate(own.cache->get(), start)));
  }
  own.whole = start;
  own.furthest = start + tokens;
  return own.cache->get();
}

void Slots::EndStep(int slot) {
  Slot& own = slots_[slot];
  attended_ += own.furthest - own.whole;
  own.whole = own.furthest;
}

absl::StatusOr<Owned<kvtide_cache>> Slots::Prefix(int slot,
                                                  int64_t tokens) const {
  const Slot& own = slots_[slot];
  KVTIDE_RETURN_IF_ERROR(own.Has(tokens));
  if (tokens == 0) return NewCache();
  KVTIDE_ASSIGN_OR_RETURN(auto fork, Fork(own.cache->get()));
  if (tokens < own.furthest) {
    KVTIDE_RETURN_IF_ERROR(Called(kvtide_cache_truncate(fork.get(), tokens)));
  }
  return fork;
}

void Slots::Copy(int from, int to) {
  Replace(to, Prefix(from, slots_[from].whole));
}

void Slots::Replace(int slot, absl::StatusOr<Owned<kvtide_cache>> cache) {
  const int64_t tokens = cache.ok() ? StatsOf(cache->get()).tokens_seen : 0;
  slots_[slot] = {std::move(cache), tokens, tokens};
}

void Slots::Clear() {
  for (Slot& slot : slots_) slot = {};
}

}  // namespace kvtide::llama
