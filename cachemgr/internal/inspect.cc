#include "cachemgr/internal/inspect.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "cachemgr/internal/device/state.h"
#include "cachemgr/internal/head_windows.h"
#include "cachemgr/internal/limits.h"
#include "kernels/format.h"

namespace kvtide::internal {
namespace {

using kernels::Role;

// An upper bound on the lists that a step makes for each window: its report,
// the policy's candidate, its moves, and spare room in the table.
constexpr int64_t kListBytesPerWindow = 256;

TierSpan LivingSpan(const Storage& storage, int64_t start, int64_t end,
                    float score) {
  return {start,
          end,
          storage.hot() ? Tier::kHot : Tier::kWarm,
          std::string(kernels::FormatName(storage.formats.keys)),
          std::string(kernels::FormatName(storage.formats.values)),
          score,
          storage.total_bytes()};
}

// The indexed windows that attention can find.
std::span<const WindowIndex::Entry> Sketched(const Sequence& sequence,
                                             int layer, int head) {
  const WindowIndex& index = sequence.exact.index();
  if (!index.searchable()) return {};
  return index.entries(layer, head);
}

// In order of position.
std::vector<TierSpan> LivingSpans(const Sequence& sequence, int layer,
                                  int head) {
  const eviction::Geometry& geometry = sequence.layout->geometry;
  const LayerLayout& formats = sequence.layout->layers[layer];
  const LayerTable& table = sequence.table.layers()[layer];
  std::vector<TierSpan> spans;
  for (const eviction::Window& window : table.heads[head].windows) {
    spans.push_back(LivingSpan(
        formats.rungs[window.rung],
        geometry.Start(window.index) + window.skipped,
        std::min(geometry.Start(window.index + 1), table.tokens), window.mass));
  }
  for (const WindowIndex::Entry& entry : Sketched(sequence, layer, head)) {
    spans.push_back({geometry.Start(entry.index),
                     geometry.Start(entry.index + 1), Tier::kWarm, "tide2",
                     formats.spec.latent ? "tide2" : "mean"});
  }
  std::ranges::sort(spans, {}, &TierSpan::start);
  for (TierSpan& span : spans) {
    const WindowId id = {layer, head, geometry.FullWindows(span.start)};
    if (const auto* exact = sequence.exact.Find(id)) {
      span.backed = true;
      span.recalls = exact->recalls;
    }
  }
  return spans;
}

kernels::Page FloatPage(std::byte* rows, size_t row, int dim) {
  const int64_t row_bytes = dim * int64_t{sizeof(float)};
  return {.codes = rows + row * row_bytes,
          .row_bytes = row_bytes,
          .format = kernels::Format::kF32};
}

}  // namespace

CacheStats CollectStats(const Sequence& sequence) {
  const Layout& layout = *sequence.layout;
  const PageTable& table = sequence.table;
  const ExactPages& exact = sequence.exact;
  CacheStats stats = {
      .tokens_seen = table.MostTokens(),
      .sealed_tokens = table.Sealed(),
      .budget_bytes = sequence.limits.budget_bytes,
      .used_bytes = sequence.used_bytes(),
      .peak_bytes = table.counts().peak_bytes,
      .scratch_bytes = sequence.pool.scratch_bytes() +
                       table.counts().peak_windows * kListBytesPerWindow +
                       exact.scratch_bytes() +
                       (sequence.device == nullptr
                            ? 0
                            : sequence.device->mirror.scratch_bytes()),
      .demotions = table.counts().demotions,
      .promotions = table.counts().promotions,
      .promoted_bytes = table.counts().promoted_bytes,
      .backing_bytes = exact.bytes(),
      .backing_limit_bytes = sequence.limits.backing_bytes,
      .recalls = exact.counts().recalls,
      .backing_read_bytes = exact.counts().read_bytes,
      .backing_faults = exact.counts().faults,
      .whole_tokens = table.FewestTokens(),
      .index_bytes = exact.index().bytes(),
      .index_limit_bytes = exact.index_limit_bytes(),
      .lossless_tokens = LosslessTokens(
          layout, sequence.limits.budget_bytes - PinBytes(table.pins()))};
  for (int l = 0; l < std::ssize(table.layers()); ++l) {
    const LayerLayout& layer = layout.layers[l];
    for (int h = 0; h < layer.kv_heads; ++h) {
      const HeadTable& head = table.head(l, h);
      stats.indexed_windows += std::ssize(Sketched(sequence, l, h));
      stats.hot_bytes += std::ssize(head.sinks) * layer.sinks.total_bytes();
      stats.cold_windows += layout.geometry.Windows(table.layers()[l].tokens) -
                            std::ssize(head.windows);
      for (const eviction::Window& window : head.windows) {
        const Storage& storage = layer.rungs[window.rung];
        ++(storage.hot() ? stats.hot_windows : stats.warm_windows);
        (storage.hot() ? stats.hot_bytes : stats.warm_bytes) +=
            storage.total_bytes();
      }
    }
  }
  for (const auto& [id, codes] : table.kept_codes()) {
    stats.warm_bytes += layout.layers[id.layer].rungs[codes.rung].total_bytes();
  }
  stats.warm_windows += stats.indexed_windows;
  stats.cold_windows -= stats.indexed_windows;
  stats.overhead_bytes = stats.used_bytes - stats.hot_bytes - stats.warm_bytes;
  return stats;
}

std::vector<TierSpan> ListTiers(const Sequence& sequence, int layer, int head) {
  const eviction::Geometry& geometry = sequence.layout->geometry;
  const LayerLayout& formats = sequence.layout->layers[layer];
  const LayerTable& table = sequence.table.layers()[layer];
  std::vector<TierSpan> spans;
  int64_t covered = std::min<int64_t>(geometry.sink_tokens, table.tokens);
  if (covered > 0) {
    spans.push_back(LivingSpan(formats.sinks, 0, covered, 0));
    spans.back().bytes *= sequence.layout->sink_pages();
  }
  for (TierSpan& span : LivingSpans(sequence, layer, head)) {
    if (covered < span.start)
      spans.push_back({covered, span.start, Tier::kCold});
    covered = span.end;
    spans.push_back(std::move(span));
  }
  if (covered < table.tokens)
    spans.push_back({covered, table.tokens, Tier::kCold});
  return spans;
}

absl::StatusOr<KeptRows> ReadRows(Sequence& sequence, int layer, int head) {
  const kernels::AttentionSpec& spec = sequence.layout->layers[layer].spec;
  kernels::Backend& backend = sequence.backend();
  const HeadWindows windows(sequence, head,
                            {layer, sequence.table.layers()[layer].tokens});
  std::vector<kernels::WindowView> views(windows.size());
  windows.View(0, views);
  for (const WindowIndex::Entry& entry : Sketched(sequence, layer, head)) {
    views.push_back(sequence.exact.index().View(layer, entry));
  }
  std::ranges::sort(views, {}, &kernels::WindowView::position);
  KeptRows rows;
  for (const kernels::WindowView& view : views) {
    for (int t = 0; t < view.tokens; ++t) {
      rows.positions.push_back(view.position + t);
    }
  }
  rows.keys.resize(rows.positions.size() * spec.key_dim);
  rows.values.resize(rows.positions.size() * spec.value_dim);
  if (views.empty()) return rows;
  const auto keys = std::as_writable_bytes(std::span(rows.keys));
  const auto values = std::as_writable_bytes(std::span(rows.values));
  const int64_t bytes = std::ssize(keys) + std::ssize(values);
  KVTIDE_ASSIGN_OR_RETURN(std::byte* const key_rows, backend.Allocate(bytes));
  std::byte* const value_rows = key_rows + keys.size();
  std::vector<kernels::Transcoding> reads;
  size_t row = 0;
  for (const kernels::WindowView& view : views) {
    reads.push_back({view.keys, FloatPage(key_rows, row, spec.key_dim),
                     spec.Shape(Role::kKeys, view)});
    reads.push_back({view.values, FloatPage(value_rows, row, spec.value_dim),
                     spec.Shape(Role::kValues, view)});
    row += view.tokens;
  }
  backend.Transcode(reads);
  backend.Download(keys, key_rows);
  backend.Download(values, value_rows);
  backend.Synchronize();
  backend.Free(key_rows, bytes);
  KVTIDE_RETURN_IF_ERROR(backend.status());
  return rows;
}

}  // namespace kvtide::internal
