#ifndef KVTIDE_SIDECAR_STORES_INVENTORY_H_
#define KVTIDE_SIDECAR_STORES_INVENTORY_H_

#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "absl/status/status.h"
#include "sidecar/stores/key_set.h"
#include "sidecar/stores/ledger.h"
#include "sidecar/stores/store.h"

namespace kvtide::server {

// Keeps a ledger true to a store that other servers change too, and deletes
// what expires. Thread-safe.
class Inventory {
 public:
  explicit Inventory(Store& store) : store_(store) {}

  // Takes in the store's changes, at a cost that depends only on their number,
  // unless the store has lost track of them.
  absl::Status CatchUp();
  // For one thread to call every second or so. Now and then it lists the store,
  // for the changes that the store does not tell of.
  absl::Status Maintain();
  // Brings the next such listing forward.
  void Doubt() { doubted_ = true; }

  // Gives what `use(ledger)` gives. That must be quick.
  template <typename Use>
  auto With(Use use) {
    const std::lock_guard lock(mutex_);
    return use(ledger_);
  }

 private:
  using Clock = std::chrono::steady_clock;

  absl::Status TakeInChanges();
  absl::Status Recount();

  Store& store_;
  KeySet expired_;
  std::atomic<bool> doubted_ = false;
  Clock::time_point counted_at_ = Clock::now();

  std::timed_mutex catching_up_;
  bool lost_track_ = true;  // Guarded by catching_up_.
  std::mutex counting_;

  std::mutex mutex_;  // Guards what follows.
  Ledger ledger_;
  std::optional<std::set<std::string>> changed_while_counting_;
};

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_STORES_INVENTORY_H_
