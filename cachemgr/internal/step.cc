#include "cachemgr/internal/step.h"

#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "cachemgr/internal/backing/device_recall.h"
#include "cachemgr/internal/budget.h"
#include "cachemgr/internal/checks.h"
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
  PoolState::Scratch recalled;
  std::vector<StepPlan> steps;
  std::vector<kernels::HeadJob> jobs;
  std::vector<kernels::Transcoding> appends;
};

absl::Status AddStep(Sequence& sequence, int layer, AttendRequest request,
                     BatchPlan& plan) {
  if (const int64_t bytes = sequence.limits.staging_bytes;
      plan.staging.get_deleter().bytes < bytes) {
    KVTIDE_ASSIGN_OR_RETURN(plan.staging, sequence.pool.BorrowScratch(bytes));
  }
  if (plan.recalled == nullptr && sequence.exact.store() != nullptr &&
      !sequence.backend().recalls()) {
    KVTIDE_ASSIGN_OR_RETURN(plan.recalled,
                            sequence.pool.BorrowScratch(kRecallBytes));
  }
  KVTIDE_ASSIGN_OR_RETURN(request.output,
                          plan.outputs.Separate(request.output));
  absl::StatusOr<StepPlan> step = PlanStep(sequence, layer, request);
  if (!step.ok()) {
    plan.outputs.Forget(request.output);
    return step.status();
  }
  plan.jobs.insert(plan.jobs.end(), step->jobs.begin(), step->jobs.end());
  AddAppends(sequence, step->incoming, plan.appends);
  plan.steps.push_back(*std::move(step));
  return absl::OkStatus();
}

void Plan(int layer, std::span<StepEntry> batch, BatchPlan& plan) {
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

void FinishRecall(StepPlan& step, std::byte* scratch) {
  if (!step.sequence->backend().recalls()) return RecallOnDevice(step, scratch);
  for (HeadRecaller& recaller : step.recallers) recaller.Finish();
  step.sequence->exact.DropLost();
}

void Observe(const StepPlan& step) {
  Sequence& sequence = *step.sequence;
  sequence.table.Grow(step.incoming.layer, step.incoming.end());
  MeasureFilled(sequence, step.incoming);
  if (step.report.has_value()) Observe(sequence, *step.report);
  ObserveArrived(sequence);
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

  pool.backend().Attend(plan.jobs);
  for (StepPlan& step : plan.steps) FinishRecall(step, plan.recalled.get());
  pool.backend().Transcode(plan.appends);

  for (const StepPlan& step : plan.steps) {
    Observe(step);
    MakeRoom(step, plan.staging.get());
    StoreNewWindows(*step.sequence, step.incoming, plan.staging.get());
    ReleaseRoom(*step.sequence);
  }

  // A device tells of bad numbers, and of its own failure, only afterwards.
  for (StepEntry& entry : batch) {
    if (entry.status.ok()) entry.status = entry.sequence->status();
  }
}

}  // namespace kvtide::internal
