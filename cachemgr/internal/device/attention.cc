#include "cachemgr/internal/device/attention.h"

#include <list>
#include <utility>
#include <vector>

#include "cachemgr/internal/backing/head_recaller.h"
#include "cachemgr/internal/device/state.h"

namespace kvtide::internal {
namespace {

class StoreReader final : public kernels::PageReader {
 public:
  StoreReader(const Sequence& sequence, int layer)
      : sequence_(sequence),
        layer_(layer),
        room_(sequence.exact.PageBytes(layer)) {}

  std::optional<std::span<const std::byte>> Read(int head,
                                                 int64_t position) override {
    return sequence_.exact.Peek(
        {layer_, head, sequence_.layout->geometry.FullWindows(position)},
        room_);
  }

 private:
  const Sequence& sequence_;
  const int layer_;
  std::vector<std::byte> room_;
};

kernels::RecallOptions RecallOf(const StepPlan& step,
                                std::list<StoreReader>& readers) {
  Sequence& sequence = *step.sequence;
  ExactPages& exact = sequence.exact;
  if (exact.store() == nullptr) return {};
  const int layer = step.incoming.layer;
  kernels::RecallOptions recall = {
      .most_demand = eviction::kMostDemand,
      .format = sequence.layout->layers[layer].hot().formats.keys};
  if (exact.bytes() == 0) return recall;
  recall.most_windows = MostRecalls(step.queries.tokens);
  if (exact.store()->in_memory()) {
    exact.NoteDeviceReads();
  } else {
    recall.reader = &readers.emplace_back(sequence, layer);
  }
  return recall;
}

}  // namespace

absl::Status ReserveOnDevice(const StepPlan& step) {
  Sequence& sequence = *step.sequence;
  DeviceState& device = *sequence.device;
  // The tables must not point to an exact page that has been dropped as lost.
  sequence.exact.DropLost();
  const int64_t faults = sequence.exact.counts().faults;
  if (std::exchange(device.backing_faults, faults) != faults) {
    device.statistics.TakeAll();
    sequence.table.NoteAllChanged();
  }
  return device.mirror.Reserve(step.incoming.layer, step.incoming.end());
}

void AttendOnDevice(kernels::DeviceAttention& device,
                    std::span<StepPlan> steps) {
  std::vector<kernels::TableEdit> edits;
  std::vector<kernels::LayerJob> jobs;
  std::list<StoreReader> readers;
  jobs.reserve(steps.size());
  for (const StepPlan& step : steps) {
    const Layout& layout = *step.sequence->layout;
    DeviceState& state = *step.sequence->device;
    const int layer = step.incoming.layer;
    state.mirror.Update(layer, step.incoming.end(), edits);
    jobs.push_back({.spec = &layout.layers[layer].spec,
                    .queries = step.queries,
                    .fresh = step.incoming.rows,
                    .output = step.output,
                    .sink_logits = step.sink_logits,
                    .position = step.incoming.position,
                    .recall = RecallOf(step, readers)});
    state.mirror.Describe(layer, jobs.back());
    state.statistics.NoteQueries(layer, step.queries.tokens);
  }
  if (!edits.empty()) device.Edit(edits);
  device.Attend(jobs);
  for (const StepPlan& step : steps) {
    if (!step.stores)
      step.sequence->device->mirror.Retract(step.incoming.layer);
  }
}

}  // namespace kvtide::internal
