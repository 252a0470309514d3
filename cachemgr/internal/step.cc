#include "cachemgr/internal/step.h"

#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "cachemgr/internal/budget.h"
#include "cachemgr/internal/checks.h"
#include "cachemgr/internal/device/attention.h"
#include "cachemgr/internal/host_attention.h"
#include "cachemgr/internal/mover.h"
#include "cachemgr/internal/room.h"
#include "cachemgr/internal/routing.h"
#include "cachemgr/internal/separate_outputs.h"
#include "cachemgr/internal/sliding.h"
#include "cachemgr/internal/statistics.h"
#include "cachemgr/internal/step_plan.h"
#include "cachemgr/internal/storing.h"

namespace kvtide::internal {
namespace {

// What a batch is to do, and the memory that its sequences use in turn.
struct BatchPlan {
  SeparateOutputs outputs;
  PoolState::Scratch staging;
  std::vector<StepPlan> steps;
};

absl::Status AddStep(Sequence& sequence, int layer, AttendRequest request,
                     BatchPlan& plan) {
  if (const int64_t bytes = sequence.limits.staging_bytes;
      plan.staging.get_deleter().bytes < bytes) {
    KVTIDE_ASSIGN_OR_RETURN(plan.staging, sequence.pool.BorrowScratch(bytes));
  }
  KVTIDE_ASSIGN_OR_RETURN(request.output,
                          plan.outputs.Separate(request.output));
  absl::StatusOr<StepPlan> step = PlanStep(sequence, layer, request);
  if (!step.ok()) {
    plan.outputs.Forget(request.output);
    return step.status();
  }
  plan.steps.push_back(*std::move(step));
  return absl::OkStatus();
}

void Plan(int layer, std::span<StepEntry> batch, BatchPlan& plan) {
  plan.steps.reserve(batch.size());
  for (auto& [sequence, request, status] : batch) {
    if (status.ok()) status = sequence->status();
    if (status.ok()) status = CheckShapes(*sequence->layout, layer, request);
    if (status.ok() && request.queries.tokens > 0)
      plan.outputs.AddInputs(request);
  }
  for (auto& [sequence, request, status] : batch) {
    if (status.ok() && request.queries.tokens > 0)
      status = AddStep(*sequence, layer, request, plan);
  }
}

void Observe(const StepPlan& step) {
  if (step.stores) MeasureFilled(*step.sequence, step.incoming);
  ObserveReports(*step.sequence, step.incoming, step.reports);
  ObserveArrived(*step.sequence);
}

void MakeRoom(const StepPlan& step, std::byte* staging) {
  Sequence& sequence = *step.sequence;
  const int layer = step.incoming.layer;
  ApplyMoves(sequence, Slide(sequence, layer, step.keeps_undo), staging);
  const eviction::Step grown = {
      layer, step.incoming.position, step.incoming.end(),
      Shortfall(sequence.table, sequence.limits.budget_bytes, layer)};
  if (sequence.policy->Due(grown))
    Route(sequence, grown, &step.incoming, staging);
}

}  // namespace

void RunStep(PoolState& pool, int layer, std::span<StepEntry> batch) {
  // Only planning can fail, and each entry that fails is left as it was.
  BatchPlan plan = {SeparateOutputs(pool.backend())};
  Plan(layer, batch, plan);

  if (kernels::DeviceAttention* device = pool.backend().on_device()) {
    AttendOnDevice(*device, plan.steps);
  } else {
    AttendOnHost(pool.backend(), plan.steps);
  }

  for (const StepPlan& step : plan.steps) {
    const Incoming& incoming = step.incoming;
    const bool begins = step.stores && step.sequence->table.Grow(
                                           incoming.layer, incoming.end());
    Observe(step);
    if (step.stores) {
      MakeRoom(step, plan.staging.get());
      StoreNewSinks(*step.sequence, incoming);
    }
    if (begins) StoreNewWindows(*step.sequence, incoming, plan.staging.get());
    ReleaseRoom(*step.sequence);
  }

  // A device tells of bad numbers, and of its own failure, only afterwards.
  for (StepEntry& entry : batch) {
    if (entry.status.ok()) entry.status = entry.sequence->status();
  }
}

}  // namespace kvtide::internal
