#include "cachemgr/cache.h"

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "cachemgr/internal/budget.h"
#include "cachemgr/internal/checks.h"
#include "cachemgr/internal/inspect.h"
#include "cachemgr/internal/layout.h"
#include "cachemgr/internal/pool_state.h"
#include "cachemgr/internal/sequence.h"

namespace kvtide {

using internal::Sequence;

absl::StatusOr<Cache> Cache::Create(const CacheOptions& options) {
  KVTIDE_ASSIGN_OR_RETURN(const Pool pool, Pool::Create({}));
  return Create(options, pool);
}

absl::StatusOr<Cache> Cache::Create(const CacheOptions& options,
                                    const Pool& pool) {
  KVTIDE_ASSIGN_OR_RETURN(
      auto layout, internal::MakeLayout(options, pool.state_->extent_bytes()));
  for (const internal::LayerLayout& layer : layout->layers) {
    for (const kernels::Format format : layer.rungs.back().formats) {
      KVTIDE_RETURN_IF_ERROR(
          pool.state_->backend().CheckSupported(layer.spec, format));
    }
  }
  const auto lock = pool.state_->Lock();
  KVTIDE_ASSIGN_OR_RETURN(auto backing,
                          pool.state_->OpenBacking(options.backing));
  return Cache(pool, std::make_unique<Sequence>(std::move(layout), *pool.state_,
                                                std::move(backing)));
}

absl::StatusOr<Cache> Cache::Load(absl::string_view snapshot, const Pool& pool,
                                  const ExpectedModel& expected,
                                  const std::string& backing,
                                  std::string* note) {
  KVTIDE_ASSIGN_OR_RETURN(auto reader,
                          internal::SnapshotReader::Open(snapshot));
  KVTIDE_RETURN_IF_ERROR(
      internal::CheckModel(reader.header().options, expected));
  CacheOptions options = reader.header().options;
  if (!options.backing.empty() && !backing.empty()) options.backing = backing;
  KVTIDE_ASSIGN_OR_RETURN(Cache cache, Create(options, pool));
  const auto restore = [&] {
    const auto lock = pool.state_->Lock();
    return cache.sequence_->Restore(reader);
  };
  KVTIDE_RETURN_IF_ERROR(restore());
  if (note != nullptr) *note = reader.header().note;
  return cache;
}

Cache::Cache(Pool pool, std::unique_ptr<Sequence> sequence)
    : pool_(std::move(pool)), sequence_(std::move(sequence)) {}

Cache::Cache(Cache&& other) noexcept = default;

Cache& Cache::operator=(Cache&& other) noexcept {
  // Our sequence leaves with `taken`, whose destructor locks the right pool.
  Cache taken(std::move(other));
  std::swap(pool_, taken.pool_);
  std::swap(sequence_, taken.sequence_);
  return *this;
}

Cache::~Cache() {
  if (sequence_ == nullptr) return;
  const auto lock = pool_.state_->Lock();
  sequence_.reset();
}

absl::Status Cache::Attend(int layer, const Tokens& queries,
                           const KeyValues& fresh, const MutableTokens& output,
                           Stream stream) {
  const AttendRequest request = {this, queries, fresh, output};
  return pool_.Attend(layer, {&request, 1}, stream).front();
}

absl::Status Cache::Truncate(int64_t tokens) {
  const auto lock = pool_.state_->Lock();
  return sequence_->Truncate(tokens);
}

absl::Status Cache::Pin(int64_t start, int64_t end) {
  const auto lock = pool_.state_->Lock();
  return sequence_->Pin(start, end);
}

absl::StatusOr<Cache> Cache::Fork() const {
  const auto lock = pool_.state_->Lock();
  KVTIDE_ASSIGN_OR_RETURN(auto copy, sequence_->Fork());
  return Cache(pool_, std::move(copy));
}

absl::StatusOr<std::string> Cache::Save(absl::string_view note) const {
  auto lock = pool_.state_->Lock();
  internal::SnapshotWriter writer(
      {sequence_->layout().options, std::string(note)});
  KVTIDE_RETURN_IF_ERROR(sequence_->Save(writer));
  lock.unlock();
  return std::move(writer).Finish();
}

void Cache::Reset() {
  const auto lock = pool_.state_->Lock();
  sequence_ = sequence_->Successor();
}

absl::Status Cache::Restore(absl::string_view snapshot) {
  KVTIDE_ASSIGN_OR_RETURN(auto reader,
                          internal::SnapshotReader::Open(snapshot));
  const auto lock = pool_.state_->Lock();
  const CacheOptions& own = sequence_->layout().options;
  KVTIDE_RETURN_IF_ERROR(internal::CheckModel(reader.header().options,
                                              {own.model_id, own.layers}));
  if (internal::SnapshotWriter({own}).Finish() !=
      internal::SnapshotWriter({reader.header().options}).Finish()) {
    return absl::FailedPreconditionError(
        "the snapshot's budget or other options are not this cache's");
  }
  if (sequence_->pages().table().MostTokens() > 0) {
    return absl::FailedPreconditionError(
        "the cache is not empty; reset it first");
  }
  std::unique_ptr<Sequence> restored = sequence_->Successor();
  KVTIDE_RETURN_IF_ERROR(restored->Restore(reader));
  sequence_ = std::move(restored);
  return absl::OkStatus();
}

absl::Status Cache::AddExtents(std::span<std::byte* const> extents) {
  const auto lock = pool_.state_->Lock();
  KVTIDE_RETURN_IF_ERROR(pool_.state_->CheckExtents(extents));
  KVTIDE_RETURN_IF_ERROR(pool_.state_->MakeStaging());
  return sequence_->Borrow(extents);
}

absl::StatusOr<int64_t> Cache::ExtentsFor(int64_t tokens) const {
  KVTIDE_RETURN_IF_ERROR(
      internal::CheckRange("tokens", tokens, 0, internal::kMaxTokens));
  const auto lock = pool_.state_->Lock();
  KVTIDE_ASSIGN_OR_RETURN(const int64_t bytes,
                          internal::MostRoom(sequence_->layout(), tokens));
  return sequence_->pages().arena().ExtentsFor(bytes);
}

absl::StatusOr<KeptRows> Cache::Read(int layer, int kv_head) const {
  const auto lock = pool_.state_->Lock();
  KVTIDE_RETURN_IF_ERROR(
      internal::CheckHead(sequence_->layout(), layer, kv_head));
  KVTIDE_RETURN_IF_ERROR(sequence_->Settle());
  return internal::ReadRows(sequence_->pages(), pool_.state_->backend(), layer,
                            kv_head);
}

absl::StatusOr<std::vector<TierSpan>> Cache::Tiers(int layer,
                                                   int kv_head) const {
  const auto lock = pool_.state_->Lock();
  KVTIDE_RETURN_IF_ERROR(
      internal::CheckHead(sequence_->layout(), layer, kv_head));
  KVTIDE_RETURN_IF_ERROR(sequence_->Settle());
  return internal::ListTiers(sequence_->pages(), layer, kv_head);
}

CacheStats Cache::stats() const {
  const auto lock = pool_.state_->Lock();
  return internal::CollectStats(sequence_->pages(), *pool_.state_);
}

int64_t Cache::tokens_seen() const {
  const auto lock = pool_.state_->Lock();
  return sequence_->pages().table().MostTokens();
}

const CacheOptions& Cache::options() const {
  const auto lock = pool_.state_->Lock();
  return sequence_->layout().options;
}

int Cache::window_tokens() const {
  const auto lock = pool_.state_->Lock();
  return sequence_->layout().geometry.window_tokens;
}

}  // namespace kvtide
