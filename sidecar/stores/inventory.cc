#include "sidecar/stores/inventory.h"

#include <utility>

#include "base/status_macros.h"

namespace kvtide::server {
namespace {

constexpr std::chrono::minutes kCountInterval(10);
constexpr std::chrono::minutes kCountIntervalInDoubt(1);

}  // namespace

absl::Status Inventory::CatchUp() {
  const std::unique_lock turn(catching_up_, WallClock::now() + kStoreTimeout);
  if (!turn.owns_lock())
    return absl::UnavailableError("the store is slow to answer; try again");
  KVTIDE_RETURN_IF_ERROR(TakeInChanges());
  if (lost_track_) {
    KVTIDE_RETURN_IF_ERROR(Recount());
    lost_track_ = false;
  }
  const std::lock_guard lock(mutex_);
  for (std::string& key : ledger_.TakeExpired(WallClock::now()))
    expired_.Add({std::move(key)});
  return absl::OkStatus();
}

absl::Status Inventory::TakeInChanges() {
  KVTIDE_ASSIGN_OR_RETURN(const auto changes, store_.Changes());
  if (!changes.has_value()) {
    lost_track_ = true;
    return absl::OkStatus();
  }
  const std::lock_guard lock(mutex_);
  for (const Store::Entry& entry : *changes) {
    ledger_.Set(entry);
    if (changed_while_counting_) changed_while_counting_->insert(entry.key);
  }
  return absl::OkStatus();
}

// Others go on with the old ledger until the new one is ready.
absl::Status Inventory::Recount() {
  const std::lock_guard turn(counting_);
  With([&](Ledger& /*ledger*/) { changed_while_counting_.emplace(); });
  const absl::StatusOr<Store::Entries> entries = store_.List("");
  Ledger fresh;
  if (entries.ok()) {
    for (const Store::Entry& entry : *entries) fresh.Set(entry);
  }
  With([&](Ledger& ledger) {
    const auto changed = std::exchange(changed_while_counting_, std::nullopt);
    for (const std::string& key : *changed) fresh.Set(ledger.Get(key));
    if (entries.ok()) std::swap(ledger, fresh);
  });
  return entries.status();
}

absl::Status Inventory::Maintain() {
  if (Clock::now() - counted_at_ >
      (doubted_ ? kCountIntervalInDoubt : kCountInterval)) {
    KVTIDE_RETURN_IF_ERROR(Recount());
    counted_at_ = Clock::now();
    doubted_ = false;
  }
  KVTIDE_RETURN_IF_ERROR(CatchUp());
  // What a failure leaves is found again by the next count.
  for (const std::string& key : expired_.Take()) {
    absl::Status status = store_.Delete(key, [](const Store::Entry& entry) {
      return entry.expiry <= WallClock::now() ? absl::OkStatus()
                                              : absl::NotFoundError("");
    });
    if (absl::IsUnavailable(status)) return status;
  }
  return absl::OkStatus();
}

}  // namespace kvtide::server
