#include "sidecar/turns.h"

#include <map>
#include <string>

#include "base/status_macros.h"

namespace kvtide::server {
namespace {

constexpr milliseconds kLookInterval(100);

}  // namespace

void Turns::Deal() {
  int taken = 0;
  std::map<std::string, int> taken_by;
  for (const Place& place : line_) {
    taken += place.has_turn ? 1 : 0;
    taken_by[place.tenant.id] += place.has_turn ? 1 : 0;
  }
  for (Place& place : line_) {
    int& own = taken_by[place.tenant.id];
    if (place.has_turn || taken == at_once_ || own == at_once_ - 1) continue;
    place.has_turn = true;
    ++taken;
    ++own;
    dealt_.notify_all();
  }
}

absl::StatusOr<Turns::Turn> Turns::Take(const Tenant& tenant,
                                        const Call& call) {
  Turn turn;  // It must be destroyed after the lock.
  std::unique_lock lock(mutex_);
  const auto place = line_.insert(line_.end(), {tenant, call});
  turn = Turn(&*place, [this, place](Place* /*unused*/) {
    const std::lock_guard lock(mutex_);
    line_.erase(place);
    Deal();
  });
  Deal();
  while (!place->has_turn) {
    KVTIDE_RETURN_IF_ERROR(call.wanted());
    dealt_.wait_until(lock, WallClock::now() + kLookInterval);
  }
  return turn;
}

bool Turns::AwaitClient(const Turn& turn, absl::FunctionRef<bool()> exchange) {
  std::unique_lock lock(mutex_);
  turn->waits_since = Clock::now();
  lock.unlock();
  const bool done = exchange();
  lock.lock();
  turn->waits_since.reset();
  return done;
}

void Turns::CancelStalled(milliseconds patience) {
  const std::lock_guard lock(mutex_);
  for (const auto& [tenant, call, has_turn, waits_since] : line_) {
    if (waits_since && Clock::now() - *waits_since > patience) call.cancel();
  }
}

}  // namespace kvtide::server
