#ifndef KVTIDE_SIDECAR_REGISTRY_H_
#define KVTIDE_SIDECAR_REGISTRY_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sidecar/limits.h"
#include "sidecar/metrics.h"
#include "sidecar/rescuer.h"
#include "sidecar/reservation.h"
#include "sidecar/session.h"

namespace kvtide::server {

// Of the names under which the server parks a lost client's sequences.
inline constexpr char kRescuePrefix[] = "rescued-";

struct RegistryOptions {
  int64_t memory_bytes = 0;
  milliseconds lease{};
  PoolOptions pool;
  std::string backing;  // An absolute path, or empty for none.
  int64_t backing_bytes = 0;
};

// The sessions and their leases, and the memory that they share. Thread-safe;
// its lock is never held over a step, a park or a free.
class Registry {
 public:
  // While one of these lives, its session's lease cannot run out.
  using ActiveSession = std::shared_ptr<Session>;

  Registry(RegistryOptions options, SnapshotStore& snapshots, Metrics& metrics);

  const RegistryOptions& options() const { return options_; }
  uint64_t epoch() const { return epoch_; }
  const Quota& memory() const { return quotas_.memory; }
  Quota& retry_room() { return retry_room_; }

  absl::StatusOr<uint64_t> Open(const Tenant& tenant);
  // Renews the lease, if it has not run out.
  absl::StatusOr<ActiveSession> Enter(const Tenant& tenant, uint64_t epoch,
                                      uint64_t id);
  void Close(Session& session);

  std::shared_ptr<Sequence> Admit(Session& session, Reservation reservation,
                                  Cache cache);

  // Those whose lease has not run out.
  std::vector<std::shared_ptr<Session>> LiveSessions();

  // Ends the sessions whose lease has run out, and has their sequences parked.
  void Reap();
  // Ends all, and tells whether nothing was lost that a store could have kept.
  bool Stop();
  // If that is the rescue name of a sequence whose session has ended, parks it
  // before the others.
  absl::Status RescueFirst(const Tenant& tenant, const std::string& name);

  void UpdateGauges();

 private:
  using Clock = std::chrono::steady_clock;

  struct Leased {
    std::shared_ptr<Session> session;
    Clock::time_point deadline;
    int active_calls = 0;
  };

  // It needs the lock.
  void EndOverdue(Clock::time_point now);

  const RegistryOptions options_;
  Metrics& metrics_;
  Quotas quotas_{options_.memory_bytes, options_.backing_bytes};
  Quota retry_room_{kRetryBytes, "bytes", ""};
  std::atomic<uint64_t> last_sequence_ = 0;
  uint64_t epoch_ = 0;

  std::mutex mutex_;
  std::random_device random_;
  std::map<std::string, Quotas> tenant_quotas_;
  std::map<uint64_t, Leased> leased_;
  std::vector<std::shared_ptr<Session>> to_disconnect_;
  // The latest sessions that ran out, with their tenants, so that their clients
  // can be told.
  std::deque<std::pair<uint64_t, std::string>> expired_;

  Rescuer rescuer_;
};

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_REGISTRY_H_
