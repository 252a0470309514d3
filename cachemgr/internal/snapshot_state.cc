#include "cachemgr/internal/snapshot_state.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "cachemgr/internal/budget.h"
#include "cachemgr/internal/checks.h"
#include "cachemgr/internal/pins.h"

namespace kvtide::internal {
namespace {

using eviction::kHot;
using eviction::Window;

constexpr int64_t kMaxCount = int64_t{1} << 60;

// All of the table but its blocks, and what follows from the rest.
template <typename Archive>
void Describe(Archive& archive, const Layout& layout, PageTable& table) {
  archive(table.peak_bytes, table.demotions, table.promotions,
          table.promoted_bytes);
  archive.Items(table.pins,
                [&](WindowRange& pin) { archive(pin.first, pin.end); });
  for (LayerTable& layer : table.layers) {
    archive(layer.tokens, layer.sealed);
    for (HeadTable& head : layer.heads) {
      archive.Items(head.windows, [&](Window& w) {
        archive(w.index, w.rung, w.mass, w.far_square, w.key_variance,
                w.value_energy);
        if (!layout.options.backing.empty()) archive(w.demand);
      });
    }
  }
  std::vector<std::pair<WindowId, KeptCodes>> kept(table.kept_codes.begin(),
                                                   table.kept_codes.end());
  archive.Items(kept, [&](auto& entry) {
    auto& [id, codes] = entry;
    archive(id.layer, id.head, id.index, codes.rung);
  });
  table.kept_codes = {kept.begin(), kept.end()};
}

// Calls `visit(block, bytes)` for the bytes in use of every block, in the
// snapshot's order. The rest of a hot page is never written out: it may hold
// what another sequence left there.
template <typename Visit>
void ForEachPart(const Layout& layout, const PageTable& table, Visit visit) {
  const eviction::Geometry& geometry = layout.geometry;
  const auto parts = [&](const Storage& storage, const WindowBlocks& blocks,
                         int64_t tokens, int room) {
    for (int part = 0; part < kParts; ++part) {
      const int64_t bytes =
          storage.bytes[part] * std::clamp<int64_t>(tokens, 0, room) / room;
      if (bytes > 0) visit(blocks[part], bytes);
    }
  };
  for (size_t l = 0; l < table.layers.size(); ++l) {
    const int64_t tokens = table.layers[l].tokens;
    for (const HeadTable& head : table.layers[l].heads) {
      for (int page = 0; page < std::ssize(head.sinks); ++page) {
        parts(layout.layers[l].sinks, head.sinks[page],
              std::min<int64_t>(tokens, geometry.sink_tokens) -
                  int64_t{page} * geometry.window_tokens,
              std::min(geometry.sink_tokens, geometry.window_tokens));
      }
      for (size_t slot = 0; slot < head.windows.size(); ++slot) {
        const Window& window = head.windows[slot];
        parts(layout.layers[l].rungs[window.rung], head.blocks[slot],
              tokens - geometry.Start(window.index), geometry.window_tokens);
      }
    }
  }
  for (const auto& [id, codes] : table.kept_codes) {
    parts(layout.layers[id.layer].rungs[codes.rung], codes.blocks, 1, 1);
  }
}

bool IsCount(int64_t count) { return count >= 0 && count <= kMaxCount; }
bool IsSum(double sum) { return std::isfinite(sum) && sum >= 0; }

bool PinsAreSound(const Layout& layout, Pins pins) {
  int32_t end = -1;
  return std::ranges::all_of(pins, [&](const WindowRange& pin) {
    return pin.first > std::exchange(end, pin.end) && pin.first < pin.end &&
           pin.end <= layout.geometry.Windows(kMaxTokens);
  });
}

bool HeadIsSound(const Layout& layout, const PageTable& table, int l,
                 const HeadTable& head) {
  const LayerTable& layer = table.layers[l];
  const int32_t end = layout.geometry.Windows(layer.tokens);
  // Truncation and appending write into the windows from this one on.
  const int32_t open = layout.geometry.FullWindows(layer.sealed);
  const int32_t recent = layout.new_policy->FirstRecent(layer.tokens);
  int32_t previous = -1;
  for (const Window& w : head.windows) {
    if (w.index <= std::exchange(previous, w.index) || w.index >= end ||
        w.rung >= layout.layers[l].rungs.size() || !IsSum(w.mass) ||
        (w.index >= open && w.rung != kHot)) {
      return false;
    }
    const bool pinned = CountPinned(table.pins, {w.index, w.index + 1}) > 0;
    const bool must_be_coded =
        layout.accounting == eviction::Accounting::kKeepsAll &&
        w.index < recent;
    if (pinned ? w.rung != kHot : must_be_coded && w.rung == kHot) return false;
  }
  const auto alike = [](const Window& a, const Window& b) {
    return a.index == b.index && a.rung == b.rung;
  };
  return std::ssize(head.windows) - head.SlotOf(open) == end - open &&
         (layout.hard_budget() ||
          std::ranges::equal(head.windows, layer.heads[0].windows, alike));
}

// Null unless it is living, and beyond the reach of truncation.
const Window* SealedWindow(const Layout& layout, const PageTable& table,
                           const WindowId& id) {
  if (!CheckHead(layout, id.layer, id.head).ok()) return nullptr;
  const LayerTable& layer = table.layers[id.layer];
  const HeadTable& head = layer.heads[id.head];
  const int slot = head.SlotOf(id.index);
  return slot < std::ssize(head.windows) &&
                 head.windows[slot].index == id.index &&
                 id.index < layout.geometry.FullWindows(layer.sealed)
             ? &head.windows[slot]
             : nullptr;
}

bool KeptCodesAreSound(const Layout& layout, const PageTable& table) {
  return std::ranges::all_of(table.kept_codes, [&](const auto& entry) {
    const auto& [id, codes] = entry;
    const Window* window = SealedWindow(layout, table, id);
    return !layout.hard_budget() && window != nullptr && window->rung == kHot &&
           codes.rung != kHot &&
           codes.rung < layout.layers[id.layer].rungs.size();
  });
}

// `blank` has no tokens.
bool TableIsSound(const PageStore& blank, const PageTable& table) {
  const Layout& layout = blank.layout();
  if (!IsCount(table.peak_bytes) || !IsCount(table.demotions) ||
      !IsCount(table.promotions) || !IsCount(table.promoted_bytes) ||
      !PinsAreSound(layout, table.pins)) {
    return false;
  }
  for (int l = 0; l < std::ssize(table.layers); ++l) {
    const LayerTable& layer = table.layers[l];
    if (layer.tokens < 0 || layer.tokens > kMaxTokens ||
        layer.sealed > layer.tokens ||
        layer.sealed < SealedAt(blank, l, layer.tokens) ||
        !std::ranges::all_of(layer.heads, [&](const HeadTable& head) {
          return HeadIsSound(layout, table, l, head);
        })) {
      return false;
    }
  }
  return KeptCodesAreSound(layout, table);
}

// Each page follows a 1, and a 0 ends them: a page may turn out to be lost.
void WriteExactPages(ExactPages& exact, SnapshotWriter& writer) {
  for (auto next = exact.entries().begin(); next != exact.entries().end();) {
    const auto [id, entry] = *next++;
    const auto page = exact.Read(id);
    if (!page.has_value()) continue;
    writer(uint8_t{1}, id.layer, id.head, id.index, entry.recalls);
    std::memcpy(writer.Extend(page->size()), page->data(), page->size());
  }
  const auto [recalls, read_bytes, faults] = exact.counts();
  writer(uint8_t{0}, recalls, read_bytes, faults);
}

bool ReadExactPages(SnapshotReader& reader, const Layout& layout,
                    const PageTable& table, ExactPages& exact) {
  for (uint8_t more = 0; reader(more), more != 0;) {
    WindowId id;
    int64_t recalls = 0;
    reader(id.layer, id.head, id.index, recalls);
    if (SealedWindow(layout, table, id) == nullptr || !exact.Wants(id) ||
        !IsCount(recalls))
      return false;
    const absl::string_view page = reader.Bytes(exact.PageBytes(id.layer));
    if (!reader.ok()) return false;
    exact.Adopt(id, std::as_bytes(std::span(page)), recalls);
  }
  auto& [recalls, read_bytes, faults] = exact.counts();
  reader(recalls, read_bytes, faults);
  return reader.ok() && IsCount(recalls) && IsCount(read_bytes) &&
         IsCount(faults);
}

}  // namespace

void WriteState(PageStore& pages, eviction::Policy& policy,
                kernels::Backend& backend, SnapshotWriter& writer) {
  PageTable table = pages.table();
  Describe(writer, pages.layout(), table);
  policy.VisitState([&](int64_t& count) { writer(count); },
                    [&](double& sum) { writer(sum); });
  if (pages.exact().store() != nullptr) WriteExactPages(pages.exact(), writer);
  int64_t size = 0;
  ForEachPart(pages.layout(), table,
              [&](Block, int64_t bytes) { size += bytes; });
  auto* next = reinterpret_cast<std::byte*>(writer.Extend(size));
  ForEachPart(pages.layout(), table, [&](Block block, int64_t bytes) {
    backend.Download({next, next + bytes}, pages.Address(block));
    next += bytes;
  });
  backend.Synchronize();
}

absl::Status ReadState(SnapshotReader& reader, kernels::Backend& backend,
                       PageStore& pages, eviction::Policy& policy) {
  const Layout& layout = pages.layout();
  PageTable table = pages.table();
  Describe(reader, layout, table);
  bool sound = true;
  policy.VisitState(
      [&](int64_t& count) {
        reader(count);
        sound = sound && IsCount(count);
      },
      [&](double& sum) { reader(sum); });
  if (!reader.ok() || !sound || !TableIsSound(pages, table)) {
    return CorruptSnapshot("its table of windows is impossible");
  }
  if (pages.exact().store() != nullptr &&
      !ReadExactPages(reader, layout, table, pages.exact())) {
    return CorruptSnapshot("its exact pages do not match its table");
  }
  for (LayerTable& layer : table.layers) {
    for (HeadTable& head : layer.heads) {
      head.blocks.assign(head.windows.size(), kNoBlocks);
      head.sinks.assign(layer.tokens > 0 ? layout.sink_pages() : 0, kNoBlocks);
    }
  }
  int64_t size = 0;
  ForEachPart(layout, table, [&](Block, int64_t bytes) { size += bytes; });
  if (size != std::ssize(reader.rest())) {
    return CorruptSnapshot("its pages do not match its table");
  }
  pages.Adopt(std::move(table));
  if ((layout.hard_budget() && pages.charged_bytes() > layout.budget_bytes) ||
      !RoomForPins(pages, pages.table().pins).ok()) {
    return CorruptSnapshot("it holds more than its budget");
  }
  KVTIDE_RETURN_IF_ERROR(pages.AllocateAdopted());
  const auto* next = reinterpret_cast<const std::byte*>(reader.rest().data());
  ForEachPart(layout, pages.table(), [&](Block block, int64_t bytes) {
    backend.Upload(pages.Address(block), {next, next + bytes});
    next += bytes;
  });
  return backend.status();
}

}  // namespace kvtide::internal
