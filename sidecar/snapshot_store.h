#ifndef KVTIDE_SIDECAR_SNAPSHOT_STORE_H_
#define KVTIDE_SIDECAR_SNAPSHOT_STORE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "sidecar/store.h"

namespace kvtide::server {

// Sixteen hexadecimal digits.
using Tenant = std::string;

// The tenants' snapshots by name, under one cap. Thread-safe.
class SnapshotStore {
 public:
  // `store` may be null, and every call then fails.
  SnapshotStore(std::unique_ptr<Store> store, int64_t cap_bytes)
      : store_(std::move(store)), cap_bytes_(cap_bytes) {}

  bool has_store() const { return store_ != nullptr; }
  std::string kind() const { return has_store() ? store_->kind() : "none"; }

  absl::Status CheckName(const std::string& name) const;

  // At the cap it refuses: nothing that was acknowledged is dropped for room.
  absl::Status Put(const Tenant& tenant, const std::string& name,
                   absl::string_view snapshot);
  absl::StatusOr<std::string> Get(const Tenant& tenant,
                                  const std::string& name);
  absl::Status Delete(const Tenant& tenant, const std::string& name);
  // By name, which stands in place of the key.
  absl::StatusOr<std::vector<Store::Entry>> List(const Tenant& tenant);

 private:
  const std::unique_ptr<Store> store_;
  const int64_t cap_bytes_;
  std::atomic<int64_t> arriving_bytes_ = 0;
};

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_SNAPSHOT_STORE_H_
