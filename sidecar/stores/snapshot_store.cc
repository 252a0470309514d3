#include "sidecar/stores/snapshot_store.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "sidecar/limits.h"

namespace kvtide::server {
namespace {

std::string KeyOf(const Tenant& tenant, const std::string& name) {
  return absl::StrCat(tenant.id, "-", absl::BytesToHexString(name));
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

SnapshotStore::SnapshotStore(std::unique_ptr<Store> store, int64_t cap_bytes,
                             Metrics& metrics)
    : store_(std::move(store)),
      cap_bytes_(cap_bytes),
      metrics_(metrics),
      inventory_(has_store() ? std::make_unique<Inventory>(*store_) : nullptr) {
}

absl::Status SnapshotStore::Maintain() {
  if (!has_store()) return absl::OkStatus();
  absl::Status status = inventory_->Maintain();
  metrics_.store_up.Set(status.ok() ? 1 : 0);
  inventory_->With([&](const Ledger& ledger) {
    metrics_.snapshots.Set(ledger.size());
    metrics_.store_bytes.Set(ledger.OfAccount(kEverybody).all);
  });
  return status;
}

absl::Status SnapshotStore::CheckName(const std::string& name) const {
  if (!has_store()) return NoStore();
  if (!name.empty() && name.size() <= kMaxNameBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("name has ", name.size(), " bytes, but must have from 1 to ",
                   kMaxNameBytes));
}

Ledger::Bytes SnapshotStore::Beside(const Ledger& ledger,
                                    const Arrival& arrival,
                                    const Cap& cap) const {
  Ledger::Bytes held = ledger.OfAccount(cap.account);
  held.kept -= ledger.OfKey(arrival.key).kept;
  held.all -= ledger.OfKey(arrival.key).all;
  for (const auto& [key, bytes, expiry, keeping] : arrivals_) {
    if (key == arrival.key || !Ledger::Covers(cap.account, key)) continue;
    held.all += std::max<int64_t>(0, bytes - ledger.OfKey(key).all);
    if (keeping == Keeping::kExpendable) continue;
    held.kept += std::max<int64_t>(0, bytes - ledger.OfKey(key).kept);
  }
  return held;
}

absl::Status SnapshotStore::CheckRoom(const Ledger& ledger,
                                      const Arrival& arrival,
                                      std::span<const Cap> caps) {
  for (const Cap& cap : caps) {
    const int64_t kept = Beside(ledger, arrival, cap).kept;
    if (arrival.bytes <= cap.bytes - kept) continue;
    inventory_->Doubt();
    return absl::ResourceExhaustedError(absl::StrCat(
        "the snapshot has at least ", arrival.bytes, " bytes, but ", cap.holder,
        " holds ", kept, " of at most ", cap.bytes,
        "; delete snapshots or raise ", cap.remedy));
  }
  return absl::OkStatus();
}

absl::Status SnapshotStore::MakeRoom(const Arrival& arrival, const Cap& cap) {
  const auto choose = [&](const Ledger& ledger) {
    return arrival.bytes <= cap.bytes - Beside(ledger, arrival, cap).all
               ? std::nullopt
               : ledger.OldestExpendable(cap.account, arrival.key);
  };
  while (const std::optional<Store::Entry> oldest = inventory_->With(choose)) {
    Store::Entry left = {oldest->key};
    absl::Status status =
        store_->Delete(oldest->key, [&](const Store::Entry& entry) {
          if (entry.keeping == Keeping::kExpendable) return absl::OkStatus();
          left = entry;
          return absl::NotFoundError("");
        });
    if (!status.ok() && !absl::IsNotFound(status)) return status;
    if (status.ok()) metrics_.evictions.Increment();
    inventory_->With([&](Ledger& ledger) {
      // Otherwise it has heard of a later change already.
      if (ledger.Get(left.key).expiry == oldest->expiry) ledger.Set(left);
    });
  }
  return absl::OkStatus();
}

absl::Status SnapshotStore::Put(const Tenant& tenant, const std::string& name,
                                Keeping keeping, Store::Fill fill,
                                const StillWanted& wanted) {
  KVTIDE_RETURN_IF_ERROR(CheckName(name));
  KVTIDE_RETURN_IF_ERROR(inventory_->CatchUp());
  const Cap caps[] = {{tenant.id, tenant.allowance.store_bytes, "the tenant",
                       "its store quota"},
                      {kEverybody, cap_bytes_, "the store", "--store-size"}};
  Arrival arrival = {.key = KeyOf(tenant, name), .keeping = keeping};
  std::optional<std::list<Arrival>::iterator> place;
  const absl::Cleanup leave = [&] {
    if (place)
      inventory_->With([&](Ledger& /*ledger*/) { arrivals_.erase(*place); });
  };
  const auto check = [&](const Ledger& ledger) {
    return CheckRoom(ledger, arrival, caps);
  };
  const auto make_room = [&]() -> absl::Status {
    for (const Cap& cap : caps) KVTIDE_RETURN_IF_ERROR(MakeRoom(arrival, cap));
    return absl::OkStatus();
  };
  const auto fill_within_caps = [&](ByteSink sink) -> absl::Status {
    KVTIDE_RETURN_IF_ERROR(fill([&](absl::string_view bytes) -> absl::Status {
      KVTIDE_RETURN_IF_ERROR(wanted());
      arrival.bytes += std::ssize(bytes);
      KVTIDE_RETURN_IF_ERROR(inventory_->With(check));
      return sink(bytes);
    }));
    KVTIDE_RETURN_IF_ERROR(inventory_->With([&](const Ledger& ledger) {
      absl::Status room = check(ledger);
      if (room.ok()) place = arrivals_.insert(arrivals_.end(), arrival);
      return room;
    }));
    return make_room();
  };
  // A park that its client has given up must not replace a later one.
  KVTIDE_RETURN_IF_ERROR(
      store_->Put(arrival.key, keeping, fill_within_caps,
                  [&](const Store::Entry& /*old*/) { return wanted(); }));
  // An expendable one that came at the same time can give way only now.
  if (inventory_->CatchUp().ok()) make_room().IgnoreError();
  return absl::OkStatus();
}

absl::StatusOr<ByteSource> SnapshotStore::Open(const Tenant& tenant,
                                               const std::string& name) {
  KVTIDE_RETURN_IF_ERROR(CheckName(name));
  absl::StatusOr<ByteSource> source = store_->Open(KeyOf(tenant, name));
  KVTIDE_RETURN_IF_ERROR(Named(name, source.status()));
  return source;
}

absl::Status SnapshotStore::Delete(const Tenant& tenant,
                                   const std::string& name,
                                   const StillWanted& wanted) {
  KVTIDE_RETURN_IF_ERROR(CheckName(name));
  return Named(
      name, store_->Delete(KeyOf(tenant, name), [&](const Store::Entry& entry) {
        return entry.expiry > WallClock::now() ? wanted()
                                               : absl::NotFoundError("");
      }));
}

absl::StatusOr<Store::Entries> SnapshotStore::List(const Tenant& tenant) {
  if (!has_store()) return NoStore();
  const std::string prefix = KeyOf(tenant, "");
  KVTIDE_ASSIGN_OR_RETURN(Store::Entries entries, store_->List(prefix));
  std::erase_if(entries, [now = WallClock::now()](const Store::Entry& entry) {
    return entry.expiry <= now;
  });
  for (Store::Entry& entry : entries) {
    entry.key = absl::HexStringToBytes(entry.key.substr(prefix.size()));
  }
  std::ranges::sort(entries, {}, &Store::Entry::key);
  return entries;
}

}  // namespace kvtide::server
