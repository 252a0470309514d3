#include "cachemgr/internal/page_table.h"

#include <algorithm>
#include <utility>

namespace kvtide::internal {
namespace {

using eviction::kCold;
using eviction::kHot;
using eviction::Move;
using eviction::Window;

// A column is not copied for every window that comes or goes, and yet has
// little spare room.
template <typename T>
void Resize(std::vector<T>& column, size_t size) {
  column.resize(std::min(size, column.size()));
  if (size > column.capacity() || column.capacity() > size + size / 8 + 1) {
    std::vector<T> fitted;
    fitted.reserve(size + size / 16);
    fitted.assign(column.begin(), column.end());
    column = std::move(fitted);
  }
  column.resize(size);
}

}  // namespace

int HeadTable::SlotOf(int32_t index) const {
  if (windows.empty() || windows.back().index < index)
    return static_cast<int>(windows.size());
  // The window being filled is the one that is most often wanted.
  if (windows.back().index == index)
    return static_cast<int>(windows.size()) - 1;
  return static_cast<int>(
      std::ranges::lower_bound(windows, index, {}, &Window::index) -
      windows.begin());
}

std::optional<int> HeadTable::Find(int32_t index) const {
  const int slot = SlotOf(index);
  if (slot < std::ssize(windows) && windows[slot].index == index) return slot;
  return std::nullopt;
}

PageTable::PageTable(const Layout& layout) : layout_(&layout) {
  layers_.reserve(layout.layers.size());
  for (const LayerLayout& layer : layout.layers) {
    layers_.push_back({.heads = std::vector<HeadTable>(layer.kv_heads)});
  }
  NotePeak(own_bytes());
}

PageTable::PageTable(const Layout& layout, std::vector<LayerTable> layers,
                     std::vector<WindowRange> pins,
                     std::map<WindowId, KeptCodes> kept_codes,
                     const Counts& counts)
    : layout_(&layout),
      layers_(std::move(layers)),
      kept_(std::move(kept_codes)),
      counts_(counts) {
  SetPins(std::move(pins));
  for (size_t l = 0; l < layers_.size(); ++l) {
    for (HeadTable& head : layers_[l].heads) {
      head.blocks.resize(head.windows.size());
      head.sinks.resize(layers_[l].tokens > 0 ? layout.sink_pages() : 0);
      stored_windows_ += std::ssize(head.windows);
      for (const Window& window : head.windows) {
        window_bytes_ += layout.layers[l].rung_bytes[window.rung];
      }
    }
  }
  for (const auto& [id, codes] : kept_) {
    window_bytes_ += KeptCharge(id.layer, codes.rung);
  }
  counts_.peak_windows = stored_windows_;
}

int64_t PageTable::MostTokens() const {
  return std::ranges::max_element(layers_, {}, &LayerTable::tokens)->tokens;
}

int64_t PageTable::FewestTokens() const {
  return std::ranges::min_element(layers_, {}, &LayerTable::tokens)->tokens;
}

int64_t PageTable::Sealed() const {
  return std::ranges::max_element(layers_, {}, &LayerTable::sealed)->sealed;
}

TokenRun PageTable::SinkRun(int layer, int page) const {
  const auto [window_tokens, sink_tokens, recent_tokens] = layout_->geometry;
  const int64_t start = int64_t{page} * window_tokens;
  const int64_t end = std::min<int64_t>(sink_tokens, layers_[layer].tokens);
  return {start,
          static_cast<int>(std::clamp<int64_t>(end - start, 0, window_tokens))};
}

int64_t PageTable::own_bytes() const {
  return layout_->bookkeeping_bytes + stored_windows_ * kEntryBytes +
         std::ssize(kept_) * kKeptEntryBytes + PinBytes(pins_);
}

int64_t PageTable::SealedAt(int layer, int64_t tokens) const {
  const int32_t recent = layout_->new_policy->FirstRecent(tokens);
  return std::max({layers_[layer].sealed,
                   tokens - layout_->geometry.recent_tokens,
                   recent > 0 ? layout_->geometry.Start(recent) : 0});
}

void PageTable::Grow(int layer, int64_t tokens) {
  const eviction::Geometry& geometry = layout_->geometry;
  LayerTable& table = layers_[layer];
  const int32_t open = geometry.FullWindows(table.tokens);
  const int32_t end = geometry.Windows(tokens);
  int64_t added = 0;
  for (HeadTable& head : table.heads) {
    const int32_t first = head.Find(open) ? open + 1 : open;
    if (first >= end) continue;
    const size_t size = head.windows.size() + end - first;
    Resize(head.windows, size);
    Resize(head.blocks, size);
    for (int32_t index = first; index < end; ++index) {
      head.windows[size - (end - index)] = {
          .index = index,
          .pinned = CountPinned(pins_, {index, index + 1}) > 0,
          .skipped = static_cast<uint8_t>(
              std::max<int64_t>(0, table.tokens - geometry.Start(index)))};
    }
    added += end - first;
  }
  window_bytes_ += added * layout_->layers[layer].rung_bytes[kHot];
  counts_.peak_windows =
      std::max(counts_.peak_windows, stored_windows_ + added);
  table.sealed = SealedAt(layer, tokens);
  table.tokens = tokens;
}

void PageTable::Shorten(int64_t tokens) {
  for (LayerTable& layer : layers_) {
    layer.tokens = std::min(layer.tokens, tokens);
    layer.sealed = std::min(layer.sealed, tokens);
    layer.slid_windows =
        std::min(layer.slid_windows, layout_->geometry.FullWindows(tokens));
  }
}

void PageTable::NoteSlid(int layer, int32_t windows) {
  layers_[layer].slid_windows = std::max(layers_[layer].slid_windows, windows);
}

void PageTable::AddSinks(int layer, int head, const WindowBlocks& blocks) {
  std::vector<WindowBlocks>& sinks = layers_[layer].heads[head].sinks;
  sinks.reserve(layout_->sink_pages());
  sinks.push_back(blocks);
}

Move PageTable::Insert(const WindowId& id) {
  HeadTable& head = layers_[id.layer].heads[id.head];
  const int slot = head.SlotOf(id.index);
  const auto insert = [slot](auto& column, const auto& entry) {
    Resize(column, column.size() + 1);
    std::shift_right(column.begin() + slot, column.end(), 1);
    column[slot] = entry;
  };
  insert(head.windows,
         Window{.index = id.index,
                .pinned = CountPinned(pins_, {id.index, id.index + 1}) > 0});
  insert(head.blocks, kNoBlocks);
  window_bytes_ += layout_->layers[id.layer].rung_bytes[kHot];
  counts_.peak_windows = std::max(counts_.peak_windows, stored_windows_ + 1);
  ++counts_.promotions;
  return {id.layer, id.head, slot};
}

void PageTable::SetBlocks(const Move& at, const WindowBlocks& blocks) {
  WindowBlocks& entry = layers_[at.layer].heads[at.head].blocks[at.slot];
  stored_windows_ +=
      (blocks != kNoBlocks ? 1 : 0) - (entry != kNoBlocks ? 1 : 0);
  entry = blocks;
}

void PageTable::SetRung(const Move& move) {
  const LayerLayout& layer = layout_->layers[move.layer];
  eviction::Rung& rung = statistics(move.layer, move.head)[move.slot].rung;
  window_bytes_ -= layer.rung_bytes[rung];
  if (move.rung != kCold) {
    window_bytes_ += layer.rung_bytes[move.rung];
    ++(move.rung < rung ? counts_.promotions : counts_.demotions);
    if (move.rung < rung) {
      counts_.promoted_bytes += layer.rungs[rung].total_bytes();
    }
  }
  rung = move.rung;
}

void PageTable::EraseDeleted(int layer, int head) {
  auto& [windows, blocks, sinks] = layers_[layer].heads[head];
  size_t kept =
      std::ranges::find(windows, kCold, &Window::rung) - windows.begin();
  for (size_t slot = kept; slot < windows.size(); ++slot) {
    if (windows[slot].rung == kCold) continue;
    windows[kept] = windows[slot];
    blocks[kept++] = blocks[slot];
  }
  Resize(windows, kept);
  Resize(blocks, kept);
}

int64_t PageTable::KeptCharge(int layer, eviction::Rung rung) const {
  return layout_->layers[layer].rung_bytes[rung] - kEntryBytes +
         kKeptEntryBytes;
}

void PageTable::KeepCodes(const WindowId& id, const KeptCodes& codes) {
  kept_[id] = codes;
  window_bytes_ += KeptCharge(id.layer, codes.rung);
}

std::optional<KeptCodes> PageTable::TakeKeptCodes(const WindowId& id) {
  const auto node = kept_.extract(id);
  if (node.empty()) return std::nullopt;
  window_bytes_ -= KeptCharge(id.layer, node.mapped().rung);
  return node.mapped();
}

void PageTable::SetPins(std::vector<WindowRange> pins) {
  pins_ = std::move(pins);
  for (LayerTable& layer : layers_) {
    for (HeadTable& head : layer.heads) {
      for (Window& window : head.windows) {
        window.pinned =
            CountPinned(pins_, {window.index, window.index + 1}) > 0;
      }
    }
  }
}

void PageTable::Relocate(const Relocation& relocation) {
  const auto update = [&](WindowBlocks& blocks) {
    for (const kernels::Role role : kRoles) {
      relocation.Update(blocks[role].codes);
      relocation.Update(blocks[role].scales);
    }
  };
  for (LayerTable& layer : layers_) {
    for (HeadTable& head : layer.heads) {
      std::ranges::for_each(head.sinks, update);
      std::ranges::for_each(head.blocks, update);
    }
  }
  for (auto& [id, codes] : kept_) update(codes.blocks);
}

void PageTable::ForEachWindow(
    absl::FunctionRef<void(const LayerLayout&, const Storage&, WindowBlocks&,
                           TokenRun)>
        visit) {
  for (int l = 0; l < std::ssize(layers_); ++l) {
    const LayerLayout& layer = layout_->layers[l];
    for (HeadTable& head : layers_[l].heads) {
      for (int page = 0; page < std::ssize(head.sinks); ++page) {
        visit(layer, layer.sinks, head.sinks[page], SinkRun(l, page));
      }
      for (size_t slot = 0; slot < head.windows.size(); ++slot) {
        const Window& window = head.windows[slot];
        visit(layer, layer.rungs[window.rung], head.blocks[slot],
              RunOf(l, window));
      }
    }
  }
  for (auto& [id, codes] : kept_) {
    const LayerLayout& layer = layout_->layers[id.layer];
    const HeadTable& entries = head(id.layer, id.head);
    visit(layer, layer.rungs[codes.rung], codes.blocks,
          RunOf(id.layer, entries.windows[entries.SlotOf(id.index)]));
  }
}

}  // namespace kvtide::internal
