// One client's share of the server.

#ifndef KVTIDE_SIDECAR_SESSION_H_
#define KVTIDE_SIDECAR_SESSION_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cachemgr/cache.h"
#include "sidecar/limits.h"
#include "sidecar/metrics.h"
#include "sidecar/reservation.h"
#include "sidecar/shared_memory.h"
#include "sidecar/tenants.h"

namespace kvtide::server {

struct Sequence {
  Sequence(uint64_t id, std::string rescue_name, Reservation reservation,
           Cache cache, Metrics& metrics);
  ~Sequence() { CollectStats(); }

  // The cache's statistics. Its moves since the last call go to the metrics.
  CacheStats CollectStats();
  // The same, unless that was done a moment ago.
  void RefreshStats();
  // It never waits: a busy sequence gives those from before its present work.
  // The caller does not hold the mutex, as it does for the two above.
  CacheStats RecentStats();

  // Refuses a call if the sequence is gone, or if its client has given the call
  // up; see Handle in sidecar.proto. The caller holds the mutex.
  absl::Status BeginCall(uint64_t round);

  const uint64_t id;
  const std::string rescue_name;
  // It changes only under the mutex, and goes back after the pages do.
  Reservation reservation;
  Cache cache;
  std::atomic<uint64_t> last_step = 0;

  // Held by whatever changes the cache or parks it. It guards what follows.
  std::mutex mutex;
  bool released = false;
  // For a retry of the last step; none if there was no room to keep it.
  std::optional<std::string> last_output;
  Quota::Share last_output_room;

 private:
  Metrics& metrics_;
  uint64_t round_ = 0;
  std::chrono::steady_clock::time_point collected_at_;
  std::mutex stats_mutex_;
  CacheStats last_stats_;
};

// Each session has a pool of its own, so no client waits for another's step, or
// for its memory to be freed. Thread-safe.
class Session : public std::enable_shared_from_this<Session> {
 public:
  using Streams = std::list<std::function<void()>>;

  Session(uint64_t id, Tenant tenant, Quotas& quotas, Pool pool,
          Quota::Share slot)
      : id_(id),
        tenant_(std::move(tenant)),
        quotas_(quotas),
        pool_(std::move(pool)),
        slot_(std::move(slot)) {}

  uint64_t id() const { return id_; }
  const Tenant& tenant() const { return tenant_; }
  Quotas& quotas() const { return quotas_; }
  const Pool& pool() const { return pool_; }

  void Add(const std::shared_ptr<Sequence>& sequence);
  absl::StatusOr<std::shared_ptr<Sequence>> Find(uint64_t id) const;
  bool Has(uint64_t id) const;
  // The caller holds the sequence's mutex, and a pointer to it.
  void Remove(Sequence& sequence);
  std::vector<std::shared_ptr<Sequence>> sequences() const;

  Region region() const;
  void set_region(Region region);

  // `cancel` is called if the session ends before RemoveStream.
  absl::StatusOr<Streams::iterator> AddStream(std::function<void()> cancel);
  void RemoveStream(Streams::iterator stream);

  // Cancels its streams, and lets go of its shared memory.
  void Disconnect();

 private:
  const uint64_t id_;
  const Tenant tenant_;
  Quotas& quotas_;
  const Pool pool_;
  const Quota::Share slot_;

  mutable std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Sequence>> sequences_;
  Region region_;
  Streams streams_;
  bool disconnected_ = false;
};

// Evens out the layers of a cache whose client stopped between two of them.
// If it cannot, that is logged, and the cache stays as it is.
void UndoHalfStep(Cache& cache);

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_SESSION_H_
