#include "cachemgr/pool.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "cachemgr/cache.h"
#include "cachemgr/internal/checks.h"
#include "cachemgr/internal/pool_state.h"
#include "cachemgr/internal/sequence.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/isa.h"

namespace kvtide {
namespace {

absl::StatusOr<const kernels::Isa*> ChooseIsa(const std::string& name) {
  std::string known;
  for (const kernels::Isa* isa : kernels::SupportedIsas()) {
    if (name.empty() || name == isa->name) return isa;
    absl::StrAppend(&known, known.empty() ? "" : ", ", isa->name);
  }
  return absl::InvalidArgumentError(
      absl::StrCat("kernels is \"", absl::Utf8SafeCEscape(name),
                   "\", but this processor runs only: ", known));
}

}  // namespace

absl::StatusOr<Pool> Pool::Create(const PoolOptions& options) {
  KVTIDE_RETURN_IF_ERROR(internal::CheckPoolOptions(options));
  KVTIDE_ASSIGN_OR_RETURN(const kernels::Isa* isa, ChooseIsa(options.kernels));
  const int threads =
      options.threads > 0 ? options.threads : kernels::DefaultThreads();
  return Pool(std::make_shared<internal::PoolState>(
      options, std::make_unique<kernels::CpuBackend>(*isa, threads)));
}

Pool::Pool(std::shared_ptr<internal::PoolState> state)
    : state_(std::move(state)) {}

std::vector<absl::Status> Pool::Attend(
    int layer, std::span<const AttendRequest> requests) const {
  const auto lock = state_->Lock();
  std::vector<absl::Status> statuses;
  std::vector<kernels::HeadJob> jobs;
  absl::flat_hash_set<const Cache*> seen;
  for (const AttendRequest& request : requests) {
    if (request.cache == nullptr || request.cache->pool_.state_ != state_) {
      statuses.push_back(absl::InvalidArgumentError(
          "the request's cache is not in this pool"));
    } else if (!seen.insert(request.cache).second) {
      statuses.push_back(absl::InvalidArgumentError(
          "the cache is in the batch twice; join its tokens in one request"));
    } else {
      statuses.push_back(request.cache->sequence_->Begin(layer, request, jobs));
    }
  }
  state_->backend().Attend(jobs);
  for (size_t i = 0; i < requests.size(); ++i) {
    if (statuses[i].ok()) {
      requests[i].cache->sequence_->Finish(layer, requests[i].fresh);
    }
  }
  return statuses;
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

}  // namespace kvtide
