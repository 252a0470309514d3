#ifndef KVTIDE_SIDECAR_TURNS_H_
#define KVTIDE_SIDECAR_TURNS_H_

#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "sidecar/stores/snapshot_store.h"

namespace kvtide::server {

// A call in progress, as its transport knows it.
struct Call {
  StillWanted wanted;
  std::function<void()> cancel;
};

// Lets only so many calls move a snapshot at once, in the order of their
// coming, which bounds their buffers. The last turn is kept from a tenant that
// has all the others. Thread-safe.
class Turns {
 public:
  using Clock = std::chrono::steady_clock;

  struct Place {
    const Tenant& tenant;
    const Call& call;
    bool has_turn = false;
    std::optional<Clock::time_point> waits_since;  // For its client.
  };
  // It ends when this is destroyed.
  using Turn = std::shared_ptr<Place>;

  explicit Turns(int at_once) : at_once_(at_once) {}

  // Waits for as long as the call is wanted.
  absl::StatusOr<Turn> Take(const Tenant& tenant, const Call& call);
  // Gives what `exchange` gives, which waits for the call's client.
  bool AwaitClient(const Turn& turn, absl::FunctionRef<bool()> exchange);
  // Cancels the calls whose clients have kept them waiting for that long.
  void CancelStalled(milliseconds patience);

 private:
  // It needs the lock.
  void Deal();

  const int at_once_;
  std::mutex mutex_;
  std::condition_variable dealt_;
  std::list<Place> line_;
};

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_TURNS_H_
