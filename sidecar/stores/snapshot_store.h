#ifndef KVTIDE_SIDECAR_STORES_SNAPSHOT_STORE_H_
#define KVTIDE_SIDECAR_STORES_SNAPSHOT_STORE_H_

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "sidecar/metrics.h"
#include "sidecar/stores/inventory.h"
#include "sidecar/stores/store.h"
#include "sidecar/tenants.h"

namespace kvtide::server {

// Fails once nobody waits for a call any more.
using StillWanted = std::function<absl::Status()>;

// The tenants' snapshots by name, under one cap and each tenant's. Thread-safe.
class SnapshotStore {
 public:
  // `store` may be null, and every call on a snapshot then fails.
  SnapshotStore(std::unique_ptr<Store> store, int64_t cap_bytes,
                Metrics& metrics);

  bool has_store() const { return store_ != nullptr; }
  std::string kind() const { return has_store() ? store_->kind() : "none"; }

  // As Inventory's. Call it once before anything else, too.
  absl::Status Maintain();

  absl::Status CheckName(const std::string& name) const;

  // At a cap, expendable snapshots give way, oldest first, once this one has
  // come whole. If that would not be enough, it is refused and none goes.
  absl::Status Put(const Tenant& tenant, const std::string& name,
                   Keeping keeping, Store::Fill fill,
                   const StillWanted& wanted);
  absl::StatusOr<ByteSource> Open(const Tenant& tenant,
                                  const std::string& name);
  absl::Status Delete(const Tenant& tenant, const std::string& name,
                      const StillWanted& wanted);
  // By name, which stands in place of the key.
  absl::StatusOr<Store::Entries> List(const Tenant& tenant);

 private:
  using Arrival = Store::Entry;
  struct Cap {
    std::string account;
    int64_t bytes;
    const char* holder;
    const char* remedy;
  };

  // What the account holds or is about to, less the arrival's own key.
  Ledger::Bytes Beside(const Ledger& ledger, const Arrival& arrival,
                       const Cap& cap) const;
  absl::Status CheckRoom(const Ledger& ledger, const Arrival& arrival,
                         std::span<const Cap> caps);
  absl::Status MakeRoom(const Arrival& arrival, const Cap& cap);

  const std::unique_ptr<Store> store_;
  const int64_t cap_bytes_;
  Metrics& metrics_;
  std::unique_ptr<Inventory> inventory_;
  // Those that have come whole and have room. Guarded by the inventory's With.
  std::list<Arrival> arrivals_;
};

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_STORES_SNAPSHOT_STORE_H_
