#include "cachemgr/internal/inspect.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/status_macros.h"
#include "kernels/format.h"

namespace kvtide::internal {
namespace {

using kernels::Role;

// An upper bound on the lists that a step makes for each window: its view and
// report, the policy's candidate, and its moves.
constexpr int64_t kListBytesPerWindow = 256;

TierSpan LivingSpan(const Storage& storage, int64_t start, int64_t end,
                    float score) {
  return {start,
          end,
          storage.hot() ? Tier::kHot : Tier::kWarm,
          std::string(kernels::FormatName(storage.format(Role::kKeys))),
          std::string(kernels::FormatName(storage.format(Role::kValues))),
          score,
          storage.total_bytes()};
}

kernels::Page FloatPage(std::byte* rows, size_t row, int dim) {
  const int64_t row_bytes = dim * int64_t{sizeof(float)};
  return {.codes = rows + row * row_bytes,
          .row_bytes = row_bytes,
          .format = kernels::Format::kF32};
}

}  // namespace

CacheStats CollectStats(const PageStore& pages, const PoolState& pool) {
  const Layout& layout = pages.layout();
  const PageTable& table = pages.table();
  CacheStats stats = {
      .tokens_seen = table.MostTokens(),
      .sealed_tokens = table.Sealed(),
      .budget_bytes = layout.budget_bytes,
      .used_bytes = pages.used_bytes(),
      .peak_bytes = table.peak_bytes,
      .scratch_bytes = pool.backend().scratch_bytes() + kStagingBytes +
                       table.peak_windows * kListBytesPerWindow +
                       pages.exact().scratch_bytes(),
      .demotions = table.demotions,
      .promotions = table.promotions,
      .promoted_bytes = table.promoted_bytes,
      .backing_bytes = pages.exact().bytes(),
      .backing_limit_bytes = layout.backing_limit_bytes,
      .recalls = pages.exact().counts().recalls,
      .backing_read_bytes = pages.exact().counts().read_bytes,
      .backing_faults = pages.exact().counts().faults};
  for (size_t l = 0; l < table.layers.size(); ++l) {
    const LayerLayout& layer = layout.layers[l];
    for (const HeadTable& head : table.layers[l].heads) {
      stats.hot_bytes += std::ssize(head.sinks) * layer.sinks.total_bytes();
      stats.cold_windows += layout.geometry.Windows(table.layers[l].tokens) -
                            std::ssize(head.windows);
      for (const eviction::Window& window : head.windows) {
        const Storage& storage = layer.rungs[window.rung];
        ++(storage.hot() ? stats.hot_windows : stats.warm_windows);
        (storage.hot() ? stats.hot_bytes : stats.warm_bytes) +=
            storage.total_bytes();
      }
    }
  }
  for (const auto& [id, codes] : table.kept_codes) {
    stats.warm_bytes += layout.layers[id.layer].rungs[codes.rung].total_bytes();
  }
  stats.overhead_bytes = stats.used_bytes - stats.hot_bytes - stats.warm_bytes;
  return stats;
}

std::vector<TierSpan> ListTiers(const PageStore& pages, int layer, int head) {
  const eviction::Geometry& geometry = pages.layout().geometry;
  const LayerLayout& formats = pages.layout().layers[layer];
  const LayerTable& table = pages.table().layers[layer];
  std::vector<TierSpan> spans;
  int64_t covered = std::min<int64_t>(geometry.sink_tokens, table.tokens);
  if (covered > 0) {
    spans.push_back(LivingSpan(formats.sinks, 0, covered, 0));
    spans.back().bytes *= pages.layout().sink_pages();
  }
  for (const eviction::Window& window : table.heads[head].windows) {
    const int64_t start = geometry.Start(window.index);
    if (covered < start) spans.push_back({covered, start, Tier::kCold});
    covered = std::min(geometry.Start(window.index + 1), table.tokens);
    spans.push_back(
        LivingSpan(formats.rungs[window.rung], start, covered, window.mass));
    const auto& exact = pages.exact().entries();
    if (const auto it = exact.find({layer, head, window.index});
        it != exact.end()) {
      spans.back().backed = true;
      spans.back().recalls = it->second.recalls;
    }
  }
  if (covered < table.tokens)
    spans.push_back({covered, table.tokens, Tier::kCold});
  return spans;
}

absl::StatusOr<KeptRows> ReadRows(const PageStore& pages,
                                  kernels::Backend& backend, int layer,
                                  int head) {
  const kernels::AttentionSpec& spec = pages.layout().layers[layer].spec;
  std::vector<kernels::WindowView> views;
  pages.AppendViews(layer, head, views);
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
