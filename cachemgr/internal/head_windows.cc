#include "cachemgr/internal/head_windows.h"

#include <algorithm>
#include <cmath>

#include "base/prefetch.h"

namespace kvtide::internal {

void AddMasses(std::span<const kernels::WindowMass> masses,
               std::span<eviction::Window> windows) {
  for (size_t i = 0; i < masses.size(); ++i) {
    // NaN can come only from a forged snapshot, or from a caller that changes
    // its arrays during a call; but policies sort by mass.
    if (!std::isfinite(masses[i].mass)) continue;
    windows[i].mass += masses[i].mass;
    windows[i].far_square += masses[i].far_square;
  }
}

HeadWindows::HeadWindows(Sequence& sequence, int head, const Incoming& incoming)
    : sequence_(sequence),
      layer_(incoming.layer),
      head_number_(head),
      head_(sequence.table.head(layer_, head)),
      stored_(static_cast<int>(head_.windows.size())) {
  const eviction::Geometry& geometry = sequence.layout->geometry;
  sinks_ = kernels::CeilDiv(static_cast<int>(std::min<int64_t>(
                                geometry.sink_tokens, incoming.position)),
                            geometry.window_tokens);
  for (int64_t start = incoming.position; start < incoming.end();) {
    const int64_t window_end = geometry.Start(
        start < geometry.sink_tokens ? 0 : geometry.FullWindows(start) + 1);
    const int64_t end =
        std::min({window_end, start + geometry.window_tokens, incoming.end()});
    incoming_.push_back(
        incoming.View(head, {start, static_cast<int>(end - start)}));
    start = end;
  }
}

void HeadWindows::View(int first, std::span<kernels::WindowView> views) const {
  const LayerLayout& layer = sequence_.layout->layers[layer_];
  const PageTable& table = sequence_.table;
  // Kernels go through the list in order, and will want as many again.
  const size_t next = std::min<size_t>(first + views.size(), stored_);
  const size_t ahead = std::min(views.size(), stored_ - next);
  Prefetch(std::span(head_.windows).subspan(next, ahead));
  Prefetch(std::span(head_.blocks).subspan(next, ahead));
  int index = first;
  for (kernels::WindowView& view : views) {
    if (const int slot = index - sinks_; slot < 0) {
      view = sequence_.View(layer, layer.sinks, head_.sinks[index],
                            table.SinkRun(layer_, index));
    } else if (slot < stored_) {
      const eviction::Window& window = head_.windows[slot];
      view = sequence_.View(layer, layer.rungs[window.rung], head_.blocks[slot],
                            table.RunOf(layer_, window));
    } else {
      view = incoming_[slot - stored_];
    }
    ++index;
  }
}

void HeadWindows::Tally(int first,
                        std::span<const kernels::WindowMass> masses) const {
  const int sinks = std::max(0, sinks_ - first);
  if (std::ssize(masses) <= sinks) return;
  AddMasses(masses.subspan(sinks),
            sequence_.table.statistics(layer_, head_number_)
                .subspan(first + sinks - sinks_));
}

}  // namespace kvtide::internal
