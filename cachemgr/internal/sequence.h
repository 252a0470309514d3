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
#include "cachemgr/pool.h"
#include "eviction/policy.h"
#include "kernels/attention.h"
#include "kernels/backend.h"

namespace kvtide::internal {

// The state behind a Cache. It joins the kernels to the policy: statistics flow
// from one to the other, and moves flow back. See Cache for the contracts.
class Sequence {
 public:
  Sequence(std::shared_ptr<const Layout> layout, PoolState& pool);
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;
  ~Sequence();

  const Layout& layout() const { return *layout_; }
  const PageStore& pages() const { return pages_; }
  // The same, with every statistic up to date.
  const PageStore& Settled();

  // A step has two halves, so that a whole batch can attend in between. Begin
  // checks the request, secures its memory and appends its jobs; if it
  // succeeds, the jobs must be run and Finish called, which cannot fail.
  absl::Status Begin(int layer, const AttendRequest& request,
                     std::vector<kernels::HeadJob>& jobs);
  void Finish(int layer, const KeyValues& fresh);

  absl::Status Truncate(int64_t tokens);
  absl::Status Pin(int64_t start, int64_t end);
  absl::StatusOr<std::unique_ptr<Sequence>> Fork();
  std::unique_ptr<Sequence> Blank() const;

 private:
  // What the back end was shown of one head in one step, and its answer.
  struct HeadStep {
    std::vector<kernels::WindowView> views;
    kernels::HeadReport report;
    int32_t first_filled = 0;
    std::vector<kernels::WindowMoments> moments;  // From that window on.
  };

  // A step whose statistics have not been taken in. They may arrive late, as
  // they do from a device, but are always taken in before the policy routes, so
  // that lateness changes no decision.
  struct OpenStep {
    int layer = 0;
    int64_t queries = 0;
    std::vector<HeadStep> heads;
  };

  void MeasureFilled(const Incoming& incoming, OpenStep& step);
  void TakeIn(const OpenStep& step);
  void TakeInArrived();
  void DropUnreachable(int layer);
  void Route(const eviction::Step& step);

  const std::shared_ptr<const Layout> layout_;
  PoolState& pool_;
  PageStore pages_;
  std::unique_ptr<eviction::Policy> policy_;
  std::list<OpenStep> open_steps_;  // Oldest first.
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_SEQUENCE_H_
