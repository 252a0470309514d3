#include "sidecar/rescuer.h"

#include <utility>

#include "base/status_macros.h"
#include "cachemgr/streams.h"
#include "sidecar/limits.h"
#include "sidecar/log.h"

namespace kvtide::server {
namespace {

constexpr std::chrono::seconds kPause(1);
constexpr int kTries = 60;
constexpr int kTriesWhenFinishing = 3;

}  // namespace

Rescuer::Rescuer(SnapshotStore& snapshots, Metrics& metrics)
    : snapshots_(snapshots), metrics_(metrics) {
  while (threads_.size() < kRescueThreads)
    threads_.emplace_back([this] { Work(); });
}

void Rescuer::Add(const std::shared_ptr<Session>& session) {
  const std::lock_guard lock(mutex_);
  for (const auto& sequence : session->sequences()) {
    jobs_[sequence->rescue_name] = {session, sequence};
    due_.emplace(Clock::now(), sequence->rescue_name);
  }
  changed_.notify_all();
}

absl::Status Rescuer::Hasten(const Tenant& tenant, const std::string& name) {
  std::unique_lock lock(mutex_);
  const auto found = jobs_.find(name);
  if (found == jobs_.end() || found->second.session->tenant() != tenant)
    return absl::OkStatus();
  const Job job = found->second;
  outage_ends_ = {};
  lock.unlock();
  return Try(job);
}

bool Rescuer::Finish() {
  {
    const std::lock_guard lock(mutex_);
    finishing_ = true;
    changed_.notify_all();
  }
  threads_.clear();
  return !lost_any_;
}

void Rescuer::Work() {
  std::unique_lock lock(mutex_);
  while (!finishing_ || !due_.empty()) {
    if (due_.empty()) {
      changed_.wait(lock);
    } else if (const auto left = due_.begin()->first - Clock::now();
               left.count() > 0) {
      // By the wall clock, as older ThreadSanitizers know no other wait.
      changed_.wait_until(lock, WallClock::now() + left);
    } else {
      const std::string name = std::move(due_.extract(due_.begin()).mapped());
      lock.unlock();
      TakeTurn(name);
      lock.lock();
    }
  }
}

void Rescuer::TakeTurn(const std::string& name) {
  std::unique_lock lock(mutex_);
  const auto found = jobs_.find(name);
  if (found == jobs_.end()) return;
  const Job job = found->second;
  lock.unlock();
  const absl::Status status = Try(job);
  if (status.ok()) return;

  const std::lock_guard sequence_lock(job.sequence->mutex);
  if (job.sequence->released) return;
  lock.lock();
  const bool again =
      ++jobs_[name].failures < (finishing_ ? kTriesWhenFinishing : kTries);
  if (again) due_.emplace(Clock::now() + kPause, name);
  lost_any_ = lost_any_ || (finishing_ && !again);
  lock.unlock();
  if (!again || job.failures == 0) {
    Log("cannot park ", name,
        again ? " yet: " : ", so it is lost: ", status.message());
  }
  if (!again) Release(job, metrics_.dropped);
}

absl::Status Rescuer::Try(const Job& job) {
  Sequence& sequence = *job.sequence;
  const std::lock_guard sequence_lock(sequence.mutex);
  if (sequence.released) return absl::OkStatus();
  const bool parks = snapshots_.has_store() && sequence.cache.tokens_seen() > 0;
  if (parks) KVTIDE_RETURN_IF_ERROR(Park(job));
  Release(job, parks ? metrics_.parked : metrics_.dropped);
  Log(parks ? "parked " : "released ", sequence.rescue_name);
  return absl::OkStatus();
}

absl::Status Rescuer::Park(const Job& job) {
  if (const std::lock_guard lock(mutex_); Clock::now() < outage_ends_)
    return outage_;
  Cache& cache = job.sequence->cache;
  UndoHalfStep(cache);
  absl::Status status = snapshots_.Put(
      job.session->tenant(), job.sequence->rescue_name, Keeping::kUntilExpiry,
      [&](ByteSink sink) { return SaveTo(cache, "", sink); }, absl::OkStatus);
  if (absl::IsUnavailable(status)) {
    const std::lock_guard lock(mutex_);
    outage_ = status;
    outage_ends_ = Clock::now() + kPause;
  }
  return status;
}

void Rescuer::Release(const Job& job, prometheus::Counter& outcome) {
  outcome.Increment();
  job.session->Remove(*job.sequence);
  const std::lock_guard lock(mutex_);
  jobs_.erase(job.sequence->rescue_name);
}

}  // namespace kvtide::server
