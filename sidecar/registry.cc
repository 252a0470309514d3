#include "sidecar/registry.h"

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace kvtide::server {
namespace {

constexpr size_t kExpiredRemembered = 1 << 16;

uint64_t Draw(std::random_device& random) {
  return std::uniform_int_distribution<uint64_t>(1)(random);
}

std::string RescuePrefix(uint64_t epoch) {
  return absl::StrCat(kRescuePrefix, absl::Hex(epoch), "-");
}

}  // namespace

Registry::Registry(RegistryOptions options, SnapshotStore& snapshots,
                   Metrics& metrics)
    : options_(std::move(options)),
      metrics_(metrics),
      rescuer_(snapshots, metrics) {
  epoch_ = Draw(random_);
}

absl::StatusOr<uint64_t> Registry::Open(const Tenant& tenant) {
  KVTIDE_ASSIGN_OR_RETURN(const Pool pool, Pool::Create(options_.pool));
  const std::lock_guard lock(mutex_);
  Quotas& quotas =
      tenant_quotas_.try_emplace(tenant.id, tenant.allowance, quotas_)
          .first->second;
  KVTIDE_ASSIGN_OR_RETURN(Quota::Share slot, quotas.sessions.Take(1));
  const uint64_t id = Draw(random_);
  leased_[id] = {
      std::make_shared<Session>(id, tenant, quotas, pool, std::move(slot)),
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
    if (std::ranges::count(expired_, std::pair(id, tenant.id)) == 0) {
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

std::shared_ptr<Sequence> Registry::Admit(Session& session,
                                          Reservation reservation,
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
    rescuer_.Add(session);
    to_disconnect_.push_back(session);
    expired_.emplace_back(session->id(), session->tenant().id);
    if (expired_.size() > kExpiredRemembered) expired_.pop_front();
    return true;
  });
}

void Registry::Reap() {
  std::unique_lock lock(mutex_);
  EndOverdue(Clock::now());
  const auto ended = std::exchange(to_disconnect_, {});
  lock.unlock();
  for (const auto& session : ended) session->Disconnect();
}

bool Registry::Stop() {
  {
    const std::lock_guard lock(mutex_);
    EndOverdue(Clock::time_point::max());
  }
  return rescuer_.Finish();
}

absl::Status Registry::RescueFirst(const Tenant& tenant,
                                   const std::string& name) {
  const std::string prefix = RescuePrefix(epoch_);
  uint64_t id = 0;
  if (!name.starts_with(prefix) ||
      !absl::SimpleAtoi(name.substr(prefix.size()), &id)) {
    return absl::OkStatus();
  }
  for (const auto& session : LiveSessions()) {
    if (session->tenant() != tenant || !session->Has(id)) continue;
    return absl::NotFoundError(absl::StrCat(
        "there is no snapshot named \"", name,
        "\" yet: its sequence is live until its client has been silent for ",
        options_.lease.count(), " ms"));
  }
  return rescuer_.Hasten(tenant, name);
}

void Registry::UpdateGauges() {
  CacheStats sum;
  for (const auto& session : LiveSessions()) {
    for (const auto& sequence : session->sequences()) {
      const CacheStats stats = sequence->RecentStats();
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
  metrics_.memory_bytes.Set(quotas_.memory.limit());
  metrics_.reserved_bytes.Set(quotas_.memory.taken());
  metrics_.sessions.Set(quotas_.sessions.taken());
  metrics_.sequences.Set(quotas_.sequences.taken());
}

}  // namespace kvtide::server
