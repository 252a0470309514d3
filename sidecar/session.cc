#include "sidecar/session.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "sidecar/log.h"

namespace kvtide::server {

namespace {

constexpr std::chrono::milliseconds kStatsLife(100);

absl::Status NoSuchSequence(uint64_t id) {
  return absl::NotFoundError(absl::StrCat("the session has no sequence ", id,
                                          "; it may be parked or released"));
}

}  // namespace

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
  const CacheStats now = cache.stats();
  collected_at_ = std::chrono::steady_clock::now();
  const std::lock_guard lock(stats_mutex_);
  const CacheStats before = std::exchange(last_stats_, now);
  // A reset takes the counts back to zero.
  const auto since = [&](int64_t CacheStats::*count) {
    return std::max<double>(0, last_stats_.*count - before.*count);
  };
  metrics_.demotions.Increment(since(&CacheStats::demotions));
  metrics_.promotions.Increment(since(&CacheStats::promotions));
  metrics_.recalls.Increment(since(&CacheStats::recalls));
  metrics_.backing_faults.Increment(since(&CacheStats::backing_faults));
  return last_stats_;
}

void Sequence::RefreshStats() {
  if (std::chrono::steady_clock::now() - collected_at_ > kStatsLife)
    CollectStats();
}

CacheStats Sequence::RecentStats() {
  if (const std::unique_lock idle(mutex, std::try_to_lock); idle)
    return CollectStats();
  const std::lock_guard lock(stats_mutex_);
  return last_stats_;
}

absl::Status Sequence::BeginCall(uint64_t round) {
  if (released) return NoSuchSequence(id);
  if (round < round_) {
    return absl::FailedPreconditionError(
        absl::StrCat("the call is of round ", round,
                     ", but its client has gone on to ", round_));
  }
  round_ = round;
  return absl::OkStatus();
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
