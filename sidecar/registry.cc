#include "sidecar/registry.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "cachemgr/setup.h"
#include "sidecar/log.h"
#include "sidecar/messages.h"

namespace kvtide::server {
namespace {

constexpr size_t kExpiredRemembered = 1 << 16;
constexpr int kRescueTries = 12;
constexpr std::chrono::seconds kRescuePause(5);
constexpr std::chrono::seconds kRescueWait(10);

uint64_t Draw(std::random_device& random) {
  return std::uniform_int_distribution<uint64_t>(1)(random);
}

std::string RescuePrefix(uint64_t epoch) {
  return absl::StrCat(kRescuePrefix, absl::Hex(epoch), "-");
}

struct Needs {
  int64_t memory_bytes;
  int64_t disk_bytes;
};

// A fork needs as much as a copy, since it may come to share nothing.
Needs NeedsOf(const Cache& cache) {
  const CacheStats stats = cache.stats();
  // The paper's baselines do not charge their bookkeeping to their budget.
  const int64_t margin =
      TraitsOf(cache.options().policy).hard_budget ? 0 : stats.budget_bytes / 4;
  const int64_t on_disk =
      IsOnDisk(cache.options()) ? stats.backing_limit_bytes : 0;
  return {std::max(stats.used_bytes, stats.budget_bytes + margin) +
              stats.index_limit_bytes + stats.backing_limit_bytes - on_disk,
          on_disk};
}

}  // namespace

Registry::Registry(RegistryOptions options, SnapshotStore& snapshots,
                   Metrics& metrics)
    : options_(std::move(options)),
      snapshots_(snapshots),
      metrics_(metrics),
      memory_(options_.memory_bytes, "bytes of the server's memory",
              "lower the budget, park a sequence or raise --memory") {
  epoch_ = Draw(random_);
}

absl::StatusOr<uint64_t> Registry::Open(const Tenant& tenant) {
  KVTIDE_ASSIGN_OR_RETURN(Quota::Share slot, session_slots_.Take(1));
  KVTIDE_ASSIGN_OR_RETURN(const Pool pool, Pool::Create(options_.pool));
  const std::lock_guard lock(mutex_);
  const uint64_t id = Draw(random_);
  leased_[id] = {std::make_shared<Session>(id, tenant, pool, std::move(slot)),
                 Clock::now() + options_.lease};
  return id;
}

absl::StatusOr<Registry::ActiveSession> Registry::Enter(const Tenant& tenant,
                                                        uint64_t epoch,
                                                        uint64_t id) {
  if (epoch == 0) return absl::InvalidArgumentError("session is missing");
  if (epoch != epoch_) {
    return absl::AbortedError("the session is lost: the server has restarted");
  }
  const std::lock_guard lock(mutex_);
  auto found = leased_.find(id);
  if (const auto now = Clock::now();
      found != leased_.end() && found->second.deadline <= now) {
    EndOverdue(now);
    found = leased_.find(id);
  }
  if (found == leased_.end() || found->second.session->tenant() != tenant) {
    if (std::ranges::count(expired_, std::pair(id, tenant)) == 0) {
      return absl::NotFoundError("there is no such session");
    }
    return absl::AbortedError(absl::StrCat("the session is lost: its lease of ",
                                           options_.lease.count(),
                                           " ms ran out"));
  }
  ++found->second.active_calls;
  const std::shared_ptr<Session>& session = found->second.session;
  return ActiveSession(session.get(), [this, session](Session* /*unused*/) {
    const std::lock_guard lock(mutex_);
    if (const auto it = leased_.find(session->id()); it != leased_.end()) {
      --it->second.active_calls;
      it->second.deadline = Clock::now() + options_.lease;
    }
  });
}

void Registry::Close(Session& session) {
  session.Disconnect();
  for (const auto& sequence : session.sequences()) {
    const std::lock_guard sequence_lock(sequence->mutex);
    session.Remove(*sequence);
  }
  const std::lock_guard lock(mutex_);
  leased_.erase(session.id());
}

absl::StatusOr<Sequence::Reservation> Registry::Reserve(const Cache& cache) {
  const Needs needs = NeedsOf(cache);
  Sequence::Reservation reservation;
  KVTIDE_ASSIGN_OR_RETURN(reservation.slot, sequence_slots_.Take(1));
  KVTIDE_ASSIGN_OR_RETURN(reservation.memory, memory_.Take(needs.memory_bytes));
  KVTIDE_ASSIGN_OR_RETURN(reservation.disk, disk_.Take(needs.disk_bytes));
  return reservation;
}

absl::Status Registry::SetBudget(Sequence& sequence,
                                 const std::string& budget) {
  CacheOptions options = sequence.cache.options();
  options.budget = budget;
  KVTIDE_RETURN_IF_ERROR(CheckWithinLimits(options));
  // An empty cache tells what the budget comes to.
  KVTIDE_ASSIGN_OR_RETURN(const Cache like,
                          Cache::Create(options, sequence.cache.pool()));
  const Needs wanted = NeedsOf(like);
  auto& [slot, memory, disk] = sequence.reservation;
  KVTIDE_ASSIGN_OR_RETURN(Quota::Share more_memory,
                          memory_.Take(std::max<int64_t>(
                              0, wanted.memory_bytes - memory.amount())));
  KVTIDE_ASSIGN_OR_RETURN(
      Quota::Share more_disk,
      disk_.Take(std::max<int64_t>(0, wanted.disk_bytes - disk.amount())));
  KVTIDE_RETURN_IF_ERROR(sequence.cache.SetBudget(budget));
  const Needs needs = NeedsOf(sequence.cache);
  memory.Adjust(std::move(more_memory), needs.memory_bytes);
  disk.Adjust(std::move(more_disk), needs.disk_bytes);
  return absl::OkStatus();
}

std::shared_ptr<Sequence> Registry::Admit(Session& session,
                                          Sequence::Reservation reservation,
                                          Cache cache) {
  const uint64_t id = ++last_sequence_;
  auto sequence = std::make_shared<Sequence>(
      id, absl::StrCat(RescuePrefix(epoch_), id), std::move(reservation),
      std::move(cache), metrics_);
  session.Add(sequence);
  return sequence;
}

std::vector<std::shared_ptr<Session>> Registry::LiveSessions() {
  const std::lock_guard lock(mutex_);
  EndOverdue(Clock::now());
  std::vector<std::shared_ptr<Session>> sessions;
  sessions.reserve(leased_.size());
  for (const auto& [id, leased] : leased_) sessions.push_back(leased.session);
  return sessions;
}

void Registry::EndOverdue(Clock::time_point now) {
  std::erase_if(leased_, [&](const auto& entry) {
    const auto& [session, deadline, active_calls] = entry.second;
    if (active_calls > 0 || now < deadline) return false;
    ended_.push_back({session, {}, kRescueTries});
    expired_.emplace_back(session->id(), session->tenant());
    if (expired_.size() > kExpiredRemembered) expired_.pop_front();
    return true;
  });
}

bool Registry::Rescue(Session& session, bool last_try) {
  session.Disconnect();
  absl::Status status;
  for (const auto& sequence : session.sequences()) {
    const std::lock_guard sequence_lock(sequence->mutex);
    const bool parks =
        snapshots_.has_store() && sequence->cache.tokens_seen() > 0;
    // A store that is down costs one timeout, and not one for each sequence.
    absl::Status parked =
        absl::IsUnavailable(status) ? status : absl::OkStatus();
    if (parks && parked.ok()) {
      UndoHalfStep(sequence->cache);
      const absl::StatusOr<std::string> snapshot = sequence->cache.Save();
      parked = snapshot.ok() ? snapshots_.Put(session.tenant(),
                                              sequence->rescue_name, *snapshot)
                             : snapshot.status();
    }
    if (parks && !parked.ok()) {
      status = parked;
      Log("cannot park ", sequence->rescue_name,
          last_try ? ", so it is lost: " : " yet: ", parked.message());
      if (!last_try) continue;
    } else {
      Log(parks ? "parked " : "released ", sequence->rescue_name);
    }
    metrics_.rescues
        .Add({{"outcome", parks && parked.ok() ? "parked" : "dropped"}})
        .Increment();
    session.Remove(*sequence);
  }
  return status.ok();
}

void Registry::Reap() {
  std::unique_lock lock(mutex_);
  EndOverdue(Clock::now());
  // Other threads only append to the list, so its iterators hold.
  for (auto it = ended_.begin(); it != ended_.end();) {
    if (Clock::now() < it->next_try) {
      ++it;
      continue;
    }
    const bool last_try = --it->tries_left == 0;
    it->next_try = Clock::now() + kRescuePause;
    std::shared_ptr<Session> session = it->session;
    lock.unlock();
    const bool done = Rescue(*session, last_try) || last_try;
    lock.lock();
    it = done ? ended_.erase(it) : std::next(it);
    rescued_.notify_all();
    lock.unlock();
    session.reset();
    lock.lock();
  }
}

bool Registry::Stop() {
  std::unique_lock lock(mutex_);
  EndOverdue(Clock::time_point::max());
  const std::list<Ended> ended = std::exchange(ended_, {});
  lock.unlock();
  return std::ranges::count_if(ended, [&](const Ended& one) {
           return !Rescue(*one.session, /*last_try=*/true);
         }) == 0;
}

bool Registry::AwaitsRescue(const Tenant& tenant,
                            const std::string& name) const {
  const std::string prefix = RescuePrefix(epoch_);
  uint64_t id = 0;
  return name.starts_with(prefix) &&
         absl::SimpleAtoi(name.substr(prefix.size()), &id) &&
         std::ranges::any_of(ended_, [&](const Ended& ended) {
           return ended.session->tenant() == tenant && ended.session->Has(id);
         });
}

void Registry::AwaitRescue(const Tenant& tenant, const std::string& name) {
  std::unique_lock lock(mutex_);
  rescued_.wait_until(lock, std::chrono::system_clock::now() + kRescueWait,
                      [&] { return !AwaitsRescue(tenant, name); });
}

void Registry::UpdateGauges() {
  CacheStats sum;
  for (const auto& session : LiveSessions()) {
    for (const auto& sequence : session->sequences()) {
      const CacheStats stats = sequence->CollectStats();
      sum.hot_bytes += stats.hot_bytes;
      sum.warm_bytes += stats.warm_bytes;
      sum.overhead_bytes += stats.overhead_bytes;
      sum.backing_bytes += stats.backing_bytes;
    }
  }
  metrics_.bytes.Add({{"tier", "hot"}}).Set(sum.hot_bytes);
  metrics_.bytes.Add({{"tier", "warm"}}).Set(sum.warm_bytes);
  metrics_.bytes.Add({{"tier", "overhead"}}).Set(sum.overhead_bytes);
  metrics_.backing_bytes.Set(sum.backing_bytes);
  metrics_.memory_bytes.Set(memory_.limit());
  metrics_.reserved_bytes.Set(memory_.taken());
  metrics_.sessions.Set(session_slots_.taken());
  metrics_.sequences.Set(sequence_slots_.taken());
}

}  // namespace kvtide::server
