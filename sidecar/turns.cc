#include "sidecar/turns.h"

#include <iterator>

#include "base/status_macros.h"

namespace kvtide::server {
namespace {

constexpr milliseconds kLookInterval(100);

}  // namespace

absl::StatusOr<Turns::Turn> Turns::Take(const Call& call) {
  Turn turn;  // It must be destroyed after the lock.
  std::unique_lock lock(mutex_);
  const auto place = line_.insert(line_.end(), {call});
  turn = Turn(&*place, [this, place](Place* /*unused*/) {
    const std::lock_guard lock(mutex_);
    line_.erase(place);
    moved_.notify_all();
  });
  while (std::distance(line_.begin(), place) >= at_once_) {
    KVTIDE_RETURN_IF_ERROR(call.wanted());
    moved_.wait_until(lock, WallClock::now() + kLookInterval);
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
  for (const auto& [call, waits_since] : line_) {
    if (waits_since && Clock::now() - *waits_since > patience) call.cancel();
  }
}

}  // namespace kvtide::server
