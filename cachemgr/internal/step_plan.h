#ifndef KVTIDE_CACHEMGR_INTERNAL_STEP_PLAN_H_
#define KVTIDE_CACHEMGR_INTERNAL_STEP_PLAN_H_

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "cachemgr/internal/head_windows.h"
#include "cachemgr/internal/sequence.h"
#include "cachemgr/pool.h"
#include "kernels/attention.h"

namespace kvtide::internal {

// One sequence's part in a step.
struct StepPlan {
  Sequence* sequence = nullptr;
  Incoming incoming;
  Tokens queries;
  MutableTokens output;
  std::span<const float> sink_logits;
  // If not, the step only attends and observes: a later layer that shares the
  // pages will store the same rows.
  bool stores = true;
  bool keeps_undo = true;  // See StepBudget.
  // By KV head, once the host has attended.
  std::vector<kernels::HeadReport> reports;
};

// Checks a request for the options' layer `number`, and secures its memory. Its
// shapes must have been checked, and it must have a token. If this fails,
// nothing has changed; if not, the step must be run to its end.
absl::StatusOr<StepPlan> PlanStep(Sequence& sequence, int number,
                                  const AttendRequest& request);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_STEP_PLAN_H_
