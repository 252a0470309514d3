#include "cachemgr/internal/step_plan.h"

#include <algorithm>
#include <span>

#include "base/prefetch.h"
#include "base/status_macros.h"
#include "cachemgr/internal/budget.h"
#include "cachemgr/internal/checks.h"
#include "cachemgr/internal/room.h"

namespace kvtide::internal {
namespace {

void AddJobs(const AttendRequest& request, StepPlan& plan) {
  const Layout& layout = *plan.sequence->layout;
  const LayerLayout& layer = layout.layers[plan.incoming.layer];
  const std::span<const float> sink_logits =
      layout.options.layers[plan.incoming.layer].sink_logits;
  plan.windows.reserve(layer.kv_heads);  // The jobs point into it.
  plan.jobs.reserve(layer.kv_heads);
  for (int h = 0; h < layer.kv_heads; ++h) {
    const int first = h * layer.group;
    plan.jobs.push_back(
        {.spec = &layer.spec,
         .queries = request.queries.SliceHeads(first, layer.group),
         .output = request.output.SliceHeads(first, layer.group),
         .sink_logits = sink_logits.empty()
                            ? sink_logits
                            : sink_logits.subspan(first, layer.group),
         .position = plan.incoming.position,
         .windows =
             &plan.windows.emplace_back(*plan.sequence, h, plan.incoming),
         .fresh = {request.fresh.keys.SliceHeads(h, 1),
                   request.fresh.values.SliceHeads(h, 1)}});
    if (plan.sequence->exact.store() != nullptr &&
        plan.sequence->backend().recalls()) {
      plan.jobs.back().recaller =
          &plan.recallers.emplace_back(*plan.sequence, plan.incoming.layer, h);
    }
  }
}

}  // namespace

absl::StatusOr<StepPlan> PlanStep(Sequence& sequence, int layer,
                                  const AttendRequest& request) {
  // All of planning looks at the end of each head's table.
  for (const HeadTable& head : sequence.table.layers()[layer].heads) {
    const size_t last = std::min<size_t>(1, head.windows.size());
    Prefetch(std::span(head.windows).last(last));
    Prefetch(std::span(head.blocks).last(last));
  }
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

  StepPlan plan = {&sequence, incoming, budget.keeps_undo};
  AddJobs(request, plan);
  sequence.reports->Expect(layer, sequence.arrangement, plan.jobs);
  return plan;
}

}  // namespace kvtide::internal
