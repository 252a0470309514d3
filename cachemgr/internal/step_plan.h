#ifndef KVTIDE_CACHEMGR_INTERNAL_STEP_PLAN_H_
#define KVTIDE_CACHEMGR_INTERNAL_STEP_PLAN_H_

#include <list>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "cachemgr/internal/backing/head_recaller.h"
#include "cachemgr/internal/head_windows.h"
#include "cachemgr/internal/sequence.h"
#include "cachemgr/pool.h"
#include "kernels/attention.h"
#include "kernels/reports.h"

namespace kvtide::internal {

// One sequence's part in a step.
struct StepPlan {
  Sequence* sequence = nullptr;
  Incoming incoming;
  bool keeps_undo = true;              // See StepBudget.
  std::vector<HeadWindows> windows;    // By KV head.
  std::vector<kernels::HeadJob> jobs;  // The same.
  // The same, if there is a backing store and the back end recalls.
  std::list<HeadRecaller> recallers;
  // What the jobs found, if a recall has had to wait for that.
  std::optional<kernels::LayerReport> report;
};

// Checks a request's numbers and its budget, and secures its memory. Its shapes
// must have been checked, and it must have a token. If this fails, nothing has
// changed; if not, the step must be run to its end.
absl::StatusOr<StepPlan> PlanStep(Sequence& sequence, int layer,
                                  const AttendRequest& request);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_STEP_PLAN_H_
