#include "cachemgr/internal/device/late_statistics.h"

#include <cmath>
#include <cstddef>
#include <utility>

#include "absl/strings/str_cat.h"

namespace kvtide::internal {
namespace {

// A layer that takes no step is brought up to date once it has so many.
constexpr int64_t kMostIdleChanges = 1 << 16;

}  // namespace

LateStatistics::LateStatistics(Sequence& sequence, Mirror& mirror)
    : sequence_(sequence),
      mirror_(mirror),
      queries_(sequence.layout->layers.size()) {}

LateStatistics::~LateStatistics() {
  // The back end is still due to write into them.
  if (!awaited_.empty()) sequence_.backend().Synchronize();
}

void LateStatistics::Measure(Filled filled,
                             std::span<const kernels::WindowView> windows) {
  kernels::Backend& backend = sequence_.backend();
  const int layer = filled.layer;
  Awaited& awaited = awaited_.emplace_back(Awaited{std::move(filled)});
  backend.Measure(sequence_.layout->layers[layer].spec, windows,
                  awaited.filled.moments);
  backend.Download(
      std::as_writable_bytes(std::span(awaited.magnitudes)),
      reinterpret_cast<const std::byte*>(mirror_.tables(layer).front().root) +
          offsetof(kernels::TableRoot, magnitudes));
  awaited.mark = backend.Mark();
}

bool LateStatistics::Check(int layer, const Magnitudes& magnitudes) {
  // Statistics that may hold NaN must not reach the policy.
  if (!sequence_.status().ok()) return false;
  const absl::Status status =
      CheckMagnitudes(*sequence_.layout, layer, magnitudes);
  if (status.ok()) return true;
  sequence_.fault = absl::InvalidArgumentError(absl::StrCat(
      status.message(),
      " (a device finds this after it has stored them, so reset the cache)"));
  return false;
}

void LateStatistics::TakeArrived() {
  for (; !awaited_.empty() && sequence_.backend().Reached(awaited_[0].mark);
       awaited_.pop_front()) {
    const auto& [filled, magnitudes, mark] = awaited_[0];
    if (Check(filled.layer, magnitudes)) ObserveMoments(sequence_, filled);
  }
}

void LateStatistics::Credit(int layer, int head,
                            std::span<const kernels::Drawn> drawn) {
  const kernels::Drawn* own = drawn.data() + sequence_.layout->sink_pages();
  for (eviction::Window& window : sequence_.table.statistics(layer, head)) {
    const auto [mass, far_square, demand, recalls] = *own++;
    // See AddMasses.
    if (!std::isfinite(mass)) continue;
    window.mass = mass;
    window.far_square = far_square;
    window.demand = static_cast<uint8_t>(demand);
    if (recalls > 0)
      sequence_.exact.CountRecalls({layer, head, window.index}, recalls);
  }
}

void LateStatistics::TakeAll() {
  kernels::DeviceAttention& device = *sequence_.backend().on_device();
  std::vector<kernels::TableEdit> edits;
  std::vector<kernels::TableRef> tables;
  std::vector<std::pair<int, int>> heads;
  for (int l = 0; l < std::ssize(queries_); ++l) {
    const int64_t changes = std::ssize(sequence_.table.journal(l).changes);
    if (queries_[l] == 0 &&
        (changes < kMostIdleChanges || mirror_.tables(l).empty()))
      continue;
    if (changes > 0) {
      edits.clear();
      mirror_.Update(l, sequence_.table.layers()[l].tokens, edits);
      device.Edit(edits);
    }
    for (int h = 0; queries_[l] > 0 && h < std::ssize(mirror_.tables(l)); ++h) {
      tables.push_back(mirror_.tables(l)[h]);
      heads.emplace_back(l, h);
    }
  }
  device.Collect(tables, [&](int table, const kernels::HeadTotals& totals,
                             const Magnitudes& magnitudes,
                             std::span<const kernels::Drawn> drawn) {
    const auto [layer, head] = heads[table];
    if (head == 0 ? !Check(layer, magnitudes) : !sequence_.fault.ok()) return;
    Credit(layer, head, drawn);
    ObserveTotals(sequence_, layer, head, queries_[layer], totals);
  });
  std::ranges::fill(queries_, 0);
  TakeArrived();
}

}  // namespace kvtide::internal
