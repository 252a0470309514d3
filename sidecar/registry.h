#ifndef KVTIDE_SIDECAR_REGISTRY_H_
#define KVTIDE_SIDECAR_REGISTRY_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sidecar/limits.h"
#include "sidecar/metrics.h"
#include "sidecar/session.h"
#include "sidecar/snapshot_store.h"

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
  Quota& memory() { return memory_; }
  Quota& retry_room() { return retry_room_; }

  absl::StatusOr<uint64_t> Open(const Tenant& tenant);
  // Renews the lease, if it has not run out.
  absl::StatusOr<ActiveSession> Enter(const Tenant& tenant, uint64_t epoch,
                                      uint64_t id);
  void Close(Session& session);

  // Reserves the room for a cache like this one.
  absl::StatusOr<Sequence::Reservation> Reserve(const Cache& cache);
  // Changes a budget and its reservation, or neither. The caller holds the
  // sequence's mutex.
  absl::Status SetBudget(Sequence& sequence, const std::string& budget);
  std::shared_ptr<Sequence> Admit(Session& session,
                                  Sequence::Reservation reservation,
                                  Cache cache);

  // Those whose lease has not run out.
  std::vector<std::shared_ptr<Session>> LiveSessions();

  // Ends the sessions whose lease has run out, and parks their sequences. If
  // the store fails, it tries again for a while. Only one thread may call these
  // two.
  void Reap();
  // Ends all, and tells whether nothing was lost that a store could have kept.
  bool Stop();
  // Returns once no sequence is about to be parked under that name, or soon.
  void AwaitRescue(const Tenant& tenant, const std::string& name);

  void UpdateGauges();

 private:
  using Clock = std::chrono::steady_clock;

  struct Leased {
    std::shared_ptr<Session> session;
    Clock::time_point deadline;
    int active_calls = 0;
  };

  struct Ended {
    std::shared_ptr<Session> session;
    Clock::time_point next_try;
    int tries_left = 0;
  };

  // These two need the lock.
  void EndOverdue(Clock::time_point now);
  bool AwaitsRescue(const Tenant& tenant, const std::string& name) const;

  bool Rescue(Session& session, bool last_try);

  const RegistryOptions options_;
  SnapshotStore& snapshots_;
  Metrics& metrics_;
  Quota memory_;
  Quota disk_{options_.backing_bytes, "bytes of the server's backing directory",
              "lower backing_limit, park a sequence or raise --backing-size"};
  Quota retry_room_{kRetryBytes, "bytes", ""};
  Quota session_slots_{kMaxSessions, "session", "close one"};
  Quota sequence_slots_{kMaxSequences, "sequence", "release one"};
  std::atomic<uint64_t> last_sequence_ = 0;
  uint64_t epoch_ = 0;

  std::mutex mutex_;
  std::condition_variable rescued_;
  std::random_device random_;
  std::map<uint64_t, Leased> leased_;
  std::list<Ended> ended_;
  // The latest sessions that ran out, so that their clients can be told.
  std::deque<std::pair<uint64_t, Tenant>> expired_;
};

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_REGISTRY_H_
