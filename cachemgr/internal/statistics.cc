#include "cachemgr/internal/statistics.h"

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "cachemgr/internal/device/state.h"

namespace kvtide::internal {
namespace {

using eviction::Geometry;
using eviction::Window;

void UpdateDemand(const kernels::WindowMass& drawn, int64_t queries,
                  Window& window) {
  const bool most = IsMostOfAHead(drawn, queries);
  window.demand = static_cast<uint8_t>(std::clamp<int64_t>(
      window.demand + (most ? queries : -queries), 0, eviction::kMostDemand));
}

// `masses` are those of `windows`, one for one.
void Credit(const Sequence& sequence, const Incoming& incoming,
            std::span<const kernels::WindowMass> masses,
            std::span<Window> windows) {
  AddMasses(masses, windows);
  if (sequence.exact.store() == nullptr) return;
  const int32_t last_far =
      sequence.layout->geometry.FullWindows(incoming.position) -
      kernels::kFarPages;
  for (size_t i = 0; i < masses.size() && windows[i].index <= last_far; ++i) {
    UpdateDemand(masses[i], incoming.rows.keys.tokens, windows[i]);
  }
}

// Both lists are in order. But the report also has the sinks, and the two parts
// of one that was being filled. So if two runs of one length agree at both
// ends, they agree throughout.
void MatchWindows(Sequence& sequence, const Incoming& incoming, int head,
                  const kernels::HeadReport& report) {
  const Geometry& geometry = sequence.layout->geometry;
  const auto& [masses, positions, totals] = report;
  const HeadTable& table = sequence.table.head(incoming.layer, head);
  const std::span<Window> all = sequence.table.statistics(incoming.layer, head);
  std::span<Window> windows = all;
  const auto lies_in = [&](int32_t position, const Window& window) {
    return position >= geometry.Start(window.index) &&
           position < geometry.Start(window.index + 1);
  };
  for (size_t next = 0; next < masses.size() && !windows.empty();) {
    if (positions[next] >= geometry.Start(windows.front().index + 1)) {
      windows =
          all.subspan(table.SlotOf(geometry.FullWindows(positions[next])));
    } else if (!lies_in(positions[next], windows.front())) {
      ++next;
    } else {
      size_t run = std::min(masses.size() - next, windows.size());
      while (!lies_in(positions[next + run - 1], windows[run - 1])) run /= 2;
      Credit(sequence, incoming, std::span(masses).subspan(next, run), windows);
      next += run;
      windows = windows.subspan(run - 1);
    }
  }
}

}  // namespace

void ObserveReports(Sequence& sequence, const Incoming& incoming,
                    std::span<const kernels::HeadReport> reports) {
  for (int h = 0; h < std::ssize(reports); ++h) {
    MatchWindows(sequence, incoming, h, reports[h]);
    ObserveTotals(sequence, incoming.layer, h, incoming.rows.keys.tokens,
                  reports[h].totals);
  }
}

void ObserveTotals(Sequence& sequence, int layer, int head, int64_t queries,
                   const kernels::HeadTotals& totals) {
  sequence.policy->Observe(layer, head,
                           {.queries = queries,
                            .query_energy = totals.query_energy,
                            .latent_energy = totals.latent_energy,
                            .square_by_age = totals.square_by_age,
                            .pairs_by_age = totals.pairs_by_age,
                            .lookup_fourth = totals.lookup_fourth});
}

void ObserveMoments(Sequence& sequence, const Filled& filled) {
  const Geometry& geometry = sequence.layout->geometry;
  const int32_t first = geometry.FullWindows(filled.start);
  const int32_t end = geometry.FullWindows(filled.end);
  auto moments = filled.moments.begin();
  for (int h = 0; moments != filled.moments.end(); ++h) {
    eviction::HeadEvidence evidence = {.filled_windows = end - first};
    for (int32_t index = first; index < end; ++index, ++moments) {
      evidence.value_energy += moments->value_energy;
      const auto slot = sequence.table.head(filled.layer, h).Find(index);
      if (!slot.has_value()) continue;
      Window& window = sequence.table.statistics(filled.layer, h)[*slot];
      window.key_variance = moments->key_variance;
      window.value_energy = moments->value_energy;
    }
    sequence.policy->Observe(filled.layer, h, evidence);
  }
}

void MeasureFilled(Sequence& sequence, const Incoming& incoming) {
  const Geometry& geometry = sequence.layout->geometry;
  const int32_t first = geometry.FullWindows(incoming.position);
  const int32_t count = geometry.FullWindows(incoming.end()) - first;
  if (count == 0) return;
  const PageTable& table = sequence.table;
  const LayerLayout& layer = sequence.layout->layers[incoming.layer];
  std::vector<kernels::WindowView> views;
  for (int h = 0; h < layer.kv_heads; ++h) {
    eviction::Move at = {incoming.layer, h,
                         table.head(incoming.layer, h).SlotOf(first)};
    for (int i = 0; i < count; ++i, ++at.slot) {
      views.push_back(
          table.blocks(at) == kNoBlocks
              ? incoming.View(h, table.RunOf(at.layer, table.window(at)))
              : sequence.View(at));
    }
  }
  Filled filled = {incoming.layer, incoming.position, incoming.end(),
                   std::vector<kernels::WindowMoments>(views.size())};
  if (sequence.device != nullptr)
    return sequence.device->statistics.Measure(std::move(filled), views);
  sequence.backend().Measure(layer.spec, views, filled.moments);
  ObserveMoments(sequence, filled);
}

void ObserveArrived(Sequence& sequence) {
  if (sequence.device != nullptr) sequence.device->statistics.TakeArrived();
}

absl::Status ObserveAll(Sequence& sequence) {
  if (sequence.device != nullptr) sequence.device->statistics.TakeAll();
  return sequence.status();
}

void ForgetQueries(Sequence& sequence, int64_t tokens) {
  WindowIndex& index = sequence.exact.index();
  if (tokens < sequence.table.Sealed()) {
    sequence.table.NoteAllChanged();
    for (const WindowId& id : index.List({0, INT32_MAX}))
      index.Find(id)->wanted_until = 0;
  }
  const Geometry& geometry = sequence.layout->geometry;
  for (int l = 0; l < std::ssize(sequence.table.layers()); ++l) {
    const LayerTable& layer = sequence.table.layers()[l];
    // A few rejected tokens change no mean by much.
    if (tokens >= layer.sealed) continue;
    for (int h = 0; h < std::ssize(layer.heads); ++h) {
      for (Window& window : sequence.table.statistics(l, h)) {
        const int64_t first_far =
            geometry.Start(window.index + kernels::kFarPages);
        window.demand = 0;
        window.far_square *=
            tokens <= first_far
                ? 0
                : static_cast<float>(tokens - first_far) /
                      static_cast<float>(layer.tokens - first_far);
      }
    }
  }
}

}  // namespace kvtide::internal
