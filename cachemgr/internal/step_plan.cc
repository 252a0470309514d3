#include "cachemgr/internal/step_plan.h"

#include "base/status_macros.h"
#include "cachemgr/internal/budget.h"
#include "cachemgr/internal/checks.h"
#include "cachemgr/internal/device/attention.h"
#include "cachemgr/internal/room.h"

namespace kvtide::internal {

absl::StatusOr<StepPlan> PlanStep(Sequence& sequence, int number,
                                  const AttendRequest& request) {
  const Layout& layout = *sequence.layout;
  const auto [layer, stores] = layout.uses[number];
  const Incoming incoming = {layer, sequence.table.layers()[layer].tokens,
                             request.fresh};
  KVTIDE_RETURN_IF_ERROR(
      CheckRange("the sequence's length", incoming.end(), 0, kMaxTokens));
  KVTIDE_ASSIGN_OR_RETURN(
      const StepBudget budget,
      BudgetStep(sequence.table, sequence.limits.budget_bytes, layer,
                 incoming.end()));
  KVTIDE_RETURN_IF_ERROR(
      CheckValues(layout, layer, request, sequence.backend()));
  KVTIDE_RETURN_IF_ERROR(SecureRoom(sequence, stores ? budget.room : Room()));

  StepPlan plan = {&sequence,
                   incoming,
                   request.queries,
                   request.output,
                   layout.options.layers[number].sink_logits,
                   stores,
                   budget.keeps_undo};
  if (sequence.device == nullptr) return plan;
  if (absl::Status status = ReserveOnDevice(plan); !status.ok()) {
    ReleaseRoom(sequence);
    return status;
  }
  return plan;
}

}  // namespace kvtide::internal
