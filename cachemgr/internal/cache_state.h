#ifndef KVTIDE_CACHEMGR_INTERNAL_CACHE_STATE_H_
#define KVTIDE_CACHEMGR_INTERNAL_CACHE_STATE_H_

#include <memory>
#include <mutex>
#include <utility>

#include "absl/status/status.h"
#include "base/status_macros.h"
#include "cachemgr/internal/pool_state.h"
#include "cachemgr/internal/sequence.h"
#include "cachemgr/options.h"

namespace kvtide {
class Cache;
}  // namespace kvtide

namespace kvtide::internal {

// What a Cache refers to. Calls on one cache take turns, by its mutex; calls on
// different ones share no lock for longer than it takes to change a list.
struct CacheState {
  static CacheState& Of(const Cache& cache);

  CacheState(CacheOptions options, std::unique_ptr<Sequence> sequence)
      : pool(sequence->pool),
        layout(sequence->layout),
        options(std::move(options)),
        sequence(std::move(sequence)) {}

  // Needs the mutex. If it fails, the sequence must not even be destroyed.
  absl::Status CheckProcess() const {
    const auto& store = sequence->exact.store();
    if (store == nullptr || !store->inherited()) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "this process inherited the cache through fork(), and its backing file "
        "is the parent's; save it there and load it here");
  }

  // Gives what `work(sequence)` gives, which is a Status or a StatusOr.
  template <typename Work>
  auto Use(Work work) -> decltype(work(std::declval<Sequence&>())) {
    KVTIDE_ASSIGN_OR_RETURN(const PoolState::Call call, pool.BeginCall());
    const std::lock_guard lock(mutex);
    KVTIDE_RETURN_IF_ERROR(CheckProcess());
    return work(*sequence);
  }

  PoolState& pool;
  const std::shared_ptr<const Layout> layout;
  std::mutex mutex;      // Guards what follows.
  CacheOptions options;  // The layout's, with the budget as it is now.
  std::unique_ptr<Sequence> sequence;
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_CACHE_STATE_H_
