#include "cachemgr/pool.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "base/status_macros.h"
#include "cachemgr/cache.h"
#include "cachemgr/internal/backends.h"
#include "cachemgr/internal/checks.h"
#include "cachemgr/internal/pool_state.h"
#include "cachemgr/internal/sequence.h"

namespace kvtide {

absl::StatusOr<Pool> Pool::Create(const PoolOptions& options) {
  KVTIDE_RETURN_IF_ERROR(internal::CheckPoolOptions(options));
  KVTIDE_ASSIGN_OR_RETURN(auto backend, internal::MakeBackend(options));
  return Pool(
      std::make_shared<internal::PoolState>(options, std::move(backend)));
}

Pool::Pool(std::shared_ptr<internal::PoolState> state)
    : state_(std::move(state)) {}

std::vector<absl::Status> Pool::Attend(int layer,
                                       std::span<const AttendRequest> requests,
                                       Stream stream) const {
  const auto lock = state_->Lock();
  kernels::Backend& backend = state_->backend();
  backend.UseStream(stream);
  std::vector<absl::Status> statuses;
  internal::StepWork work;
  absl::flat_hash_set<const Cache*> seen;
  for (const AttendRequest& request : requests) {
    if (request.cache == nullptr || request.cache->pool_.state_ != state_) {
      statuses.push_back(absl::InvalidArgumentError(
          "the request's cache is not in this pool"));
    } else if (!seen.insert(request.cache).second) {
      statuses.push_back(absl::InvalidArgumentError(
          "the cache is in the batch twice; join its tokens in one request"));
    } else {
      statuses.push_back(request.cache->sequence_->Begin(layer, request, work));
    }
  }
  backend.Attend(work.jobs);
  for (size_t i = 0; i < requests.size(); ++i) {
    if (statuses[i].ok())
      requests[i].cache->sequence_->Recall(layer, requests[i].fresh);
  }
  backend.Transcode(work.appends);
  for (size_t i = 0; i < requests.size(); ++i) {
    if (!statuses[i].ok()) continue;
    internal::Sequence& sequence = *requests[i].cache->sequence_;
    sequence.Finish(layer, requests[i].fresh);
    statuses[i] = sequence.status();
  }
  return statuses;
}

absl::Status Pool::Synchronize() const {
  const auto lock = state_->Lock();
  state_->backend().Synchronize();
  return state_->backend().status();
}

absl::Status Pool::AddExtents(std::span<std::byte* const> extents) const {
  const auto lock = state_->Lock();
  return state_->AddExtents(extents);
}

int64_t Pool::held_bytes() const {
  const auto lock = state_->Lock();
  return state_->held_bytes();
}

std::string Pool::kernels() const {
  return std::string(state_->backend().name());
}

std::string Pool::device() const { return state_->backend().device(); }

}  // namespace kvtide
