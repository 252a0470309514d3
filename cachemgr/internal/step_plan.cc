#include "cachemgr/internal/step_plan.h"

#include "base/status_macros.h"
#include "cachemgr/internal/budget.h"
#include "cachemgr/internal/checks.h"
#include "cachemgr/internal/device/attention.h"
#include "cachemgr/internal/room.h"

namespace kvtide::internal {

absl::StatusOr<StepPlan> PlanStep(Sequence& sequence, int layer,
                                  const AttendRequest& request) {
  const Incoming incoming = {layer, sequence.table.layers()[layer].tokens,
                             request.fresh};
  KVTIDE_RETURN_IF_ERROR(
      CheckRange("the sequence's length", incoming.end(), 0, kMaxTokens));
  KVTIDE_ASSIGN_OR_RETURN(
      const StepBudget budget,
      BudgetStep(sequence.table, sequence.limits.budget_bytes, layer,
                 incoming.end()));
  KVTIDE_RETURN_IF_ERROR(
      CheckValues(*sequence.layout, layer, request, sequence.backend()));
  KVTIDE_RETURN_IF_ERROR(SecureRoom(sequence, budget.room));

  StepPlan plan = {&sequence, incoming, request.queries, request.output,
                   budget.keeps_undo};
  if (sequence.device == nullptr) return plan;
  if (absl::Status status = ReserveOnDevice(plan); !status.ok()) {
    ReleaseRoom(sequence);
    return status;
  }
  return plan;
}

}  // namespace kvtide::internal
