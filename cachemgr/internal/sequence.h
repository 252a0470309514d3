#ifndef KVTIDE_CACHEMGR_INTERNAL_SEQUENCE_H_
#define KVTIDE_CACHEMGR_INTERNAL_SEQUENCE_H_

#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cachemgr/internal/layout.h"
#include "cachemgr/internal/page_store.h"
#include "cachemgr/internal/pool_state.h"
#include "cachemgr/internal/snapshot_format.h"
#include "cachemgr/internal/stretch.h"
#include "cachemgr/pool.h"
#include "eviction/policy.h"
#include "kernels/attention.h"
#include "kernels/backend.h"

namespace kvtide::internal {

// What one layer of a whole batch asks of the back end.
struct StepWork {
  std::vector<kernels::HeadJob> jobs;
  std::vector<kernels::Transcoding> appends;
};

// The state behind a Cache. It joins the kernels to the policy: statistics flow
// from one to the other, and moves flow back. See Cache for the contracts.
class Sequence {
 public:
  Sequence(std::shared_ptr<const Layout> layout, PoolState& pool,
           std::shared_ptr<BackingStore> backing);
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;

  const Layout& layout() const { return *layout_; }
  const PageStore& pages() const { return pages_; }
  // The failure of the device, or of this sequence on it.
  absl::Status status() const;
  // Brings every statistic up to date, waiting for a device if need be.
  absl::Status Settle();

  // A step has two halves, so that a whole batch can attend in between. Begin
  // checks the request, secures its memory and appends its work; if it
  // succeeds, the jobs must be done, Recall called, the appends done and Finish
  // called.
  absl::Status Begin(int layer, const AttendRequest& request, StepWork& work);
  void Recall(int layer, const KeyValues& fresh);
  void Finish(int layer, const KeyValues& fresh);

  absl::Status Truncate(int64_t tokens);
  absl::Status Pin(int64_t start, int64_t end);
  absl::StatusOr<std::unique_ptr<Sequence>> Fork();
  // A blank sequence to take its place, with the extents that it has borrowed.
  std::unique_ptr<Sequence> Successor() const;
  absl::Status Borrow(std::span<std::byte* const> extents) {
    return pages_.arena().Borrow(extents);
  }
  absl::Status Save(SnapshotWriter& writer);
  // Of a blank sequence, which is of no use if this fails.
  absl::Status Restore(SnapshotReader& reader);

 private:
  std::unique_ptr<Sequence> Blank() const;
  void Close(int layer);
  void TakeInArrived();
  void DropUnreachable(int layer);
  void Route(const eviction::Step& step);

  const std::shared_ptr<const Layout> layout_;
  PoolState& pool_;
  PageStore pages_;
  std::unique_ptr<eviction::Policy> policy_;
  // Statistics may arrive late, but are all taken in before the policy routes,
  // so that lateness changes no decision.
  std::vector<std::unique_ptr<Stretch>> open_;  // By layer; null for none.
  std::list<std::unique_ptr<Stretch>> closed_;  // Oldest first.
  absl::Status fault_;
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_SEQUENCE_H_
