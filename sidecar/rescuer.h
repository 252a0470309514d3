#ifndef KVTIDE_SIDECAR_RESCUER_H_
#define KVTIDE_SIDECAR_RESCUER_H_

#include <chrono>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "sidecar/metrics.h"
#include "sidecar/session.h"
#include "sidecar/stores/snapshot_store.h"

namespace kvtide::server {

// Parks the sequences of sessions that have ended, on threads of its own. If
// the store fails, it tries again for a while. Thread-safe.
class Rescuer {
 public:
  Rescuer(SnapshotStore& snapshots, Metrics& metrics);
  ~Rescuer() { Finish(); }

  // It does not wait.
  void Add(const std::shared_ptr<Session>& session);
  // If a sequence waits to be parked under that name, parks it now.
  absl::Status Hasten(const Tenant& tenant, const std::string& name);
  // Waits for all, with few tries more, and tells whether nothing was lost in
  // that time that a store could have kept.
  bool Finish();

 private:
  using Clock = std::chrono::steady_clock;

  struct Job {
    std::shared_ptr<Session> session;
    std::shared_ptr<Sequence> sequence;
    int failures = 0;
  };

  void Work();
  // These take a name or a job that may be done already.
  void TakeTurn(const std::string& name);
  absl::Status Try(const Job& job);
  absl::Status Park(const Job& job);
  // The caller holds the sequence's mutex.
  void Release(const Job& job, prometheus::Counter& outcome);

  SnapshotStore& snapshots_;
  Metrics& metrics_;

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable changed_;
  std::map<std::string, Job> jobs_;  // By rescue name.
  std::multimap<Clock::time_point, std::string> due_;
  // A store that is down costs one timeout, and not one for each sequence.
  absl::Status outage_;
  Clock::time_point outage_ends_;
  bool finishing_ = false;
  bool lost_any_ = false;

  std::vector<std::jthread> threads_;
};

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_RESCUER_H_
