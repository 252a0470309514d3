#include "cachemgr/internal/host_attention.h"

#include <algorithm>
#include <list>
#include <vector>

#include "base/prefetch.h"
#include "cachemgr/internal/backing/head_recaller.h"
#include "cachemgr/internal/mover.h"

namespace kvtide::internal {
namespace {

// The jobs of a batch, and what they point to.
struct Work {
  std::vector<HeadWindows> windows;
  std::list<HeadRecaller> recallers;
  std::vector<kernels::HeadJob> jobs;
  std::vector<kernels::Transcoding> appends;
};

void AddJobs(StepPlan& step, Work& work) {
  Sequence& sequence = *step.sequence;
  const Incoming& incoming = step.incoming;
  const LayerLayout& layer = sequence.layout->layers[incoming.layer];
  const std::span<const float> sink_logits = step.sink_logits;
  step.reports.resize(layer.kv_heads);
  for (int h = 0; h < layer.kv_heads; ++h) {
    const int first = h * layer.group;
    work.jobs.push_back(
        {.spec = &layer.spec,
         .queries = step.queries.SliceHeads(first, layer.group),
         .output = step.output.SliceHeads(first, layer.group),
         .sink_logits = sink_logits.empty()
                            ? sink_logits
                            : sink_logits.subspan(first, layer.group),
         .position = incoming.position,
         .windows = &work.windows.emplace_back(sequence, h, incoming),
         .report = &step.reports[h]});
    if (sequence.exact.store() != nullptr) {
      work.jobs.back().recaller =
          &work.recallers.emplace_back(sequence, incoming.layer, h);
    }
  }
}

void AddAppends(const StepPlan& step, Work& work) {
  const Sequence& sequence = *step.sequence;
  const Incoming& incoming = step.incoming;
  const LayerLayout& layer = sequence.layout->layers[incoming.layer];
  const eviction::Geometry& geometry = sequence.layout->geometry;
  for (int h = 0; h < layer.kv_heads; ++h) {
    const auto append = [&](const kernels::WindowView& page, int64_t end) {
      const auto tokens =
          static_cast<int>(std::min(end, incoming.end()) - incoming.position);
      AddTranscodings(layer, incoming.View(h, {incoming.position, tokens}),
                      page, work.appends);
    };
    const HeadTable& head = sequence.table.head(incoming.layer, h);
    if (incoming.position >= geometry.sink_tokens) {
      const int32_t open = geometry.FullWindows(incoming.position);
      if (const auto slot = head.Find(open)) {
        append(sequence.View({incoming.layer, h, *slot}),
               geometry.Start(open + 1));
      }
    } else if (incoming.position % geometry.window_tokens != 0) {
      const int page =
          static_cast<int>(incoming.position) / geometry.window_tokens;
      append(
          sequence.View(layer, layer.sinks, head.sinks[page],
                        sequence.table.SinkRun(incoming.layer, page)),
          std::min((page + 1) * geometry.window_tokens, geometry.sink_tokens));
    }
  }
}

}  // namespace

void AttendOnHost(kernels::Backend& backend, std::span<StepPlan> steps) {
  size_t heads = 0;
  for (const StepPlan& step : steps) {
    // All that follows looks at the end of each head's table.
    for (const HeadTable& head :
         step.sequence->table.layers()[step.incoming.layer].heads) {
      const size_t last = std::min<size_t>(1, head.windows.size());
      Prefetch(std::span(head.windows).last(last));
      Prefetch(std::span(head.blocks).last(last));
      ++heads;
    }
  }
  Work work;
  work.windows.reserve(heads);  // The jobs point into it.
  work.jobs.reserve(heads);
  work.appends.reserve(kRoles.size() * heads);
  for (StepPlan& step : steps) {
    AddJobs(step, work);
    if (step.stores) AddAppends(step, work);
  }
  backend.on_host()->Attend(work.jobs);
  for (HeadRecaller& recaller : work.recallers) recaller.Finish();
  for (const StepPlan& step : steps) step.sequence->exact.DropLost();
  backend.Transcode(work.appends);
}

}  // namespace kvtide::internal
