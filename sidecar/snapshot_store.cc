#include "sidecar/snapshot_store.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "sidecar/limits.h"

namespace kvtide::server {
namespace {

std::string KeyOf(const Tenant& tenant, const std::string& name) {
  return absl::StrCat(tenant, "-", absl::BytesToHexString(name));
}

absl::Status Named(const std::string& name, const absl::Status& status) {
  if (!absl::IsNotFound(status)) return status;
  return absl::NotFoundError(absl::StrCat("there is no snapshot named \"",
                                          absl::Utf8SafeCEscape(name), "\""));
}

absl::Status NoStore() {
  return absl::FailedPreconditionError(
      "this server has no store; start it with --store");
}

}  // namespace

absl::Status SnapshotStore::CheckName(const std::string& name) const {
  if (!has_store()) return NoStore();
  if (!name.empty() && name.size() <= kMaxNameBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("name has ", name.size(), " bytes, but must have from 1 to ",
                   kMaxNameBytes));
}

absl::Status SnapshotStore::Put(const Tenant& tenant, const std::string& name,
                                absl::string_view snapshot) {
  KVTIDE_RETURN_IF_ERROR(CheckName(name));
  const std::string key = KeyOf(tenant, name);
  const int64_t bytes = std::ssize(snapshot);
  int64_t others = arriving_bytes_.fetch_add(bytes);
  const absl::Cleanup arrived = [&] { arriving_bytes_ -= bytes; };
  KVTIDE_ASSIGN_OR_RETURN(const auto entries, store_->List());
  for (const Store::Entry& entry : entries) {
    if (entry.key != key) others += entry.bytes;
  }
  if (others + bytes > cap_bytes_) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the snapshot has ", bytes, " bytes, but the store holds ",
                     others, " of at most ", cap_bytes_,
                     "; delete snapshots or raise --store-size"));
  }
  return store_->Put(key, snapshot);
}

absl::StatusOr<std::string> SnapshotStore::Get(const Tenant& tenant,
                                               const std::string& name) {
  KVTIDE_RETURN_IF_ERROR(CheckName(name));
  absl::StatusOr<std::string> snapshot = store_->Get(KeyOf(tenant, name));
  KVTIDE_RETURN_IF_ERROR(Named(name, snapshot.status()));
  return snapshot;
}

absl::Status SnapshotStore::Delete(const Tenant& tenant,
                                   const std::string& name) {
  KVTIDE_RETURN_IF_ERROR(CheckName(name));
  return Named(name, store_->Delete(KeyOf(tenant, name)));
}

absl::StatusOr<std::vector<Store::Entry>> SnapshotStore::List(
    const Tenant& tenant) {
  if (!has_store()) return NoStore();
  KVTIDE_ASSIGN_OR_RETURN(auto entries, store_->List());
  const std::string prefix = KeyOf(tenant, "");
  std::erase_if(entries, [&](const Store::Entry& entry) {
    return !entry.key.starts_with(prefix);
  });
  for (Store::Entry& entry : entries) {
    entry.key = absl::HexStringToBytes(entry.key.substr(prefix.size()));
  }
  std::ranges::sort(entries, {}, &Store::Entry::key);
  return entries;
}

}  // namespace kvtide::server
