#include "sidecar/session.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "sidecar/log.h"

namespace kvtide::server {

absl::Status NoSuchSequence(uint64_t id) {
  return absl::NotFoundError(absl::StrCat("the session has no sequence ", id,
                                          "; it may be parked or released"));
}

void UndoHalfStep(Cache& cache) {
  const CacheStats stats = cache.stats();
  if (stats.whole_tokens == stats.tokens_seen) return;
  const absl::Status status = cache.Truncate(stats.whole_tokens);
  if (!status.ok()) Log("cannot undo a half step: ", status.message());
}

Sequence::Sequence(uint64_t id, std::string rescue_name,
                   Reservation reservation, Cache cache, Metrics& metrics)
    : id(id),
      rescue_name(std::move(rescue_name)),
      reservation(std::move(reservation)),
      cache(std::move(cache)),
      metrics_(metrics),
      last_stats_(this->cache.stats()) {}

CacheStats Sequence::CollectStats() {
  const std::lock_guard lock(stats_mutex_);
  const CacheStats before = std::exchange(last_stats_, cache.stats());
  // A reset takes the counts back to zero.
  const auto since = [&](int64_t CacheStats::*count) {
    return std::max<double>(0, last_stats_.*count - before.*count);
  };
  for (const auto& [kind, count] :
       {std::pair("demotion", &CacheStats::demotions),
        {"promotion", &CacheStats::promotions},
        {"recall", &CacheStats::recalls}}) {
    metrics_.moves.Add({{"kind", kind}}).Increment(since(count));
  }
  metrics_.backing_faults.Increment(since(&CacheStats::backing_faults));
  return last_stats_;
}

void Session::Add(const std::shared_ptr<Sequence>& sequence) {
  const std::lock_guard lock(mutex_);
  sequences_[sequence->id] = sequence;
}

absl::StatusOr<std::shared_ptr<Sequence>> Session::Find(uint64_t id) const {
  const std::lock_guard lock(mutex_);
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) return NoSuchSequence(id);
  return found->second;
}

bool Session::Has(uint64_t id) const {
  const std::lock_guard lock(mutex_);
  return sequences_.contains(id);
}

void Session::Remove(Sequence& sequence) {
  sequence.released = true;
  const std::lock_guard lock(mutex_);
  sequences_.erase(sequence.id);
}

std::vector<std::shared_ptr<Sequence>> Session::sequences() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Sequence>> all;
  all.reserve(sequences_.size());
  for (const auto& [id, sequence] : sequences_) all.push_back(sequence);
  return all;
}

Region Session::region() const {
  const std::lock_guard lock(mutex_);
  return region_;
}

void Session::set_region(Region region) {
  const std::lock_guard lock(mutex_);
  std::swap(region_, region);
}

absl::StatusOr<Session::Streams::iterator> Session::AddStream(
    std::function<void()> cancel) {
  const std::lock_guard lock(mutex_);
  if (disconnected_) return absl::AbortedError("the session has ended");
  if (streams_.size() >= kMaxStreamsInSession) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "a session has at most ", kMaxStreamsInSession, " step streams"));
  }
  return streams_.insert(streams_.end(), std::move(cancel));
}

void Session::RemoveStream(Streams::iterator stream) {
  const std::lock_guard lock(mutex_);
  streams_.erase(stream);
}

void Session::Disconnect() {
  set_region({});
  const std::lock_guard lock(mutex_);
  disconnected_ = true;
  for (const auto& cancel : streams_) cancel();
}

}  // namespace kvtide::server
