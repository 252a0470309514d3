#include "cachemgr/pool.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "cachemgr/cache.h"
#include "cachemgr/internal/backends.h"
#include "cachemgr/internal/cache_state.h"
#include "cachemgr/internal/checks.h"
#include "cachemgr/internal/pool_state.h"
#include "cachemgr/internal/step.h"
#include "cachemgr/setup.h"

namespace kvtide {

absl::StatusOr<Pool> Pool::Create(const PoolOptions& options) {
  return PoolOnLentThreads(options, nullptr);
}

absl::StatusOr<Pool> PoolOnLentThreads(const PoolOptions& options,
                                       kernels::Lender lender) {
  KVTIDE_RETURN_IF_ERROR(internal::CheckPoolOptions(options));
  KVTIDE_ASSIGN_OR_RETURN(auto backend,
                          internal::MakeBackend(options, std::move(lender)));
  return Pool(
      std::make_shared<internal::PoolState>(options, std::move(backend)));
}

Pool::Pool(std::shared_ptr<internal::PoolState> state)
    : state_(std::move(state)) {}

std::vector<absl::Status> Pool::Attend(int layer,
                                       std::span<const AttendRequest> requests,
                                       Stream stream) const {
  const auto call = state_->BeginCall();
  if (!call.ok()) return {requests.size(), call.status()};
  std::vector<internal::StepEntry> batch(requests.size());
  // In the order of their addresses, so that two batches cannot deadlock.
  std::vector<std::pair<internal::CacheState*, internal::StepEntry*>> caches;
  caches.reserve(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    const Cache* cache = requests[i].cache;
    batch[i].request = requests[i];
    if (cache == nullptr || cache->pool_.state_ != state_) {
      batch[i].status =
          absl::InvalidArgumentError("the request's cache is not in this pool");
    } else {
      caches.emplace_back(cache->state_.get(), &batch[i]);
    }
  }
  std::ranges::sort(caches);
  std::vector<std::unique_lock<std::mutex>> turns;
  turns.reserve(caches.size());
  for (const auto& [cache, entry] : caches) {
    if (!turns.empty() && turns.back().mutex() == &cache->mutex) {
      entry->status = absl::InvalidArgumentError(
          "the cache is in the batch twice; join its tokens in one request");
      continue;
    }
    turns.emplace_back(cache->mutex);
    entry->sequence = cache->sequence.get();
    entry->status = cache->CheckProcess();
  }
  if (const absl::Status entered = state_->backend().Enter(stream);
      !entered.ok())
    return {requests.size(), entered};
  internal::RunStep(*state_, layer, batch);
  // Another thread may have put some of our work on its own stream.
  state_->backend().Leave(stream);

  std::vector<absl::Status> statuses(batch.size());
  std::ranges::transform(batch, statuses.begin(), &internal::StepEntry::status);
  return statuses;
}

absl::Status Pool::Synchronize() const {
  KVTIDE_ASSIGN_OR_RETURN(const auto call, state_->BeginCall());
  state_->backend().Synchronize();
  return state_->backend().status();
}

int64_t Pool::Mark() const {
  return state_->BeginCall().ok() ? state_->backend().Mark() : 0;
}

bool Pool::Reached(int64_t mark) const {
  return !state_->BeginCall().ok() || state_->backend().Reached(mark);
}

absl::Status Pool::AddExtents(std::span<std::byte* const> extents) const {
  KVTIDE_ASSIGN_OR_RETURN(const auto call, state_->BeginCall());
  return state_->AddExtents(extents);
}

int64_t Pool::held_bytes() const { return state_->held_bytes(); }

void Pool::LimitBacking(int64_t bytes) const {
  state_->backing_quota().limit_bytes = bytes;
}

int64_t Pool::backing_bytes() const {
  return state_->backing_quota().used_bytes;
}

std::string Pool::kernels() const {
  return std::string(state_->backend().name());
}

std::string Pool::device() const { return state_->backend().device(); }

}  // namespace kvtide
