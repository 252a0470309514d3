#include "cachemgr/internal/page_table.h"

#include <algorithm>
#include <array>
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

std::array<Block*, 4> Parts(WindowBlocks& blocks) {
  return {&blocks.keys.codes, &blocks.keys.scales, &blocks.values.codes,
          &blocks.values.scales};
}

}  // namespace

int HeadTable::SlotOf(int32_t index) const {
  if (windows.empty() || windows.back().index < index)
    return static_cast<int>(windows.size());
  // Young windows are the most often wanted, and have few gaps among them.
  const auto first = windows.end() - std::min<int64_t>(std::ssize(windows),
                                                       windows.back().index -
                                                           int64_t{index} + 1);
  if (first->index == index) return static_cast<int>(first - windows.begin());
  return static_cast<int>(std::ranges::lower_bound(first, windows.end(), index,
                                                   {}, &Window::index) -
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

WindowRange PageTable::Begun(int layer, int head, int64_t tokens) const {
  const int32_t end = layout_->geometry.Windows(tokens);
  if (tokens == layers_[layer].tokens) return {end, end};
  const int32_t open = layout_->geometry.FullWindows(layers_[layer].tokens);
  return {std::min(end, this->head(layer, head).Find(open) ? open + 1 : open),
          end};
}

bool PageTable::Grow(int layer, int64_t tokens) {
  const eviction::Geometry& geometry = layout_->geometry;
  LayerTable& table = layers_[layer];
  int64_t added = 0;
  for (int h = 0; MayBegin(layer, tokens) && h < std::ssize(table.heads); ++h) {
    const auto [first, end] = Begun(layer, h, tokens);
    if (first == end) continue;
    HeadTable& head = table.heads[h];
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
  table.listed_windows = geometry.Windows(tokens);
  return added > 0;
}

void PageTable::Shorten(int64_t tokens) {
  for (LayerTable& layer : layers_) {
    layer.tokens = std::min(layer.tokens, tokens);
    layer.listed_windows = 0;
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
  sinks.emplace_back();
  SetSinks(layer, head, static_cast<int>(sinks.size()) - 1, blocks);
}

void PageTable::SetSinks(int layer, int head, int page,
                         const WindowBlocks& blocks) {
  layers_[layer].heads[head].sinks[page] = blocks;
  if (journals_.empty()) return;
  journals_[layer].Note(
      {head, page * layout_->geometry.window_tokens, kHot, blocks});
}

Journal::Change PageTable::ChangeAt(const Move& at) const {
  const Window& entry = window(at);
  return {at.head,
          static_cast<int32_t>(layout_->geometry.Start(entry.index)) +
              entry.skipped,
          entry.rung, blocks(at)};
}

void PageTable::Note(const Move& at) {
  if (!journals_.empty()) journals_[at.layer].Note(ChangeAt(at));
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
  NoteAllChanged();
  return {id.layer, id.head, slot};
}

void PageTable::SetBlocks(const Move& at, const WindowBlocks& blocks) {
  WindowBlocks& entry = layers_[at.layer].heads[at.head].blocks[at.slot];
  stored_windows_ +=
      (blocks != kNoBlocks ? 1 : 0) - (entry != kNoBlocks ? 1 : 0);
  const WindowBlocks old = std::exchange(entry, blocks);
  NoteOwner(at, old);
  Note(at);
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
  if (!journals_.empty()) {
    auto& kinds = journals_[move.layer].kinds;
    --kinds[layer.rungs[rung].kind()];
    if (move.rung != kCold) ++kinds[layer.rungs[move.rung].kind()];
  }
  rung = move.rung;
  Note(move);
}

void PageTable::Erase(std::span<const Move> deleted) {
  const auto close_gaps = [&](auto& column) {
    auto end = column.begin() + deleted.front().slot;
    for (size_t i = 0; i < deleted.size(); ++i) {
      end = std::copy(column.begin() + deleted[i].slot + 1,
                      i + 1 < deleted.size()
                          ? column.begin() + deleted[i + 1].slot
                          : column.end(),
                      end);
    }
    Resize(column, end - column.begin());
  };
  HeadTable& head = layers_[deleted.front().layer].heads[deleted.front().head];
  close_gaps(head.windows);
  close_gaps(head.blocks);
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

void PageTable::NoteOwner(const Move& at, const WindowBlocks& old) {
  if (!owners_.has_value()) return;
  const Window& entry = window(at);
  if (entry.rung == kHot || entry.rung == kCold) return;
  const BlockOwners::Owner owner = {static_cast<uint16_t>(at.layer),
                                    static_cast<uint16_t>(at.head),
                                    entry.index};
  for (const kernels::Role role : kRoles) {
    const PageBlocks& page = blocks(at)[role];
    const auto [codes, scales] =
        layout_->layers[at.layer].rungs[entry.rung].bytes[role];
    if (page.codes != old[role].codes) owners_->Set(page.codes, codes, owner);
    if (page.scales != old[role].scales)
      owners_->Set(page.scales, scales, owner);
  }
}

void PageTable::ListOwners() {
  owners_.emplace(layout_->slabs);
  for (int l = 0; l < std::ssize(layers_); ++l) {
    for (int h = 0; h < std::ssize(layers_[l].heads); ++h) {
      for (int slot = 0; slot < std::ssize(head(l, h).blocks); ++slot) {
        NoteOwner({l, h, slot}, kNoBlocks);
      }
    }
  }
}

bool PageTable::RelocateByOwner(const BlockMove& move) {
  if (!owners_.has_value()) return false;
  const auto [l, h, index] = owners_->Of(move.from);
  const auto slot = head(l, h).Find(index);
  if (!slot.has_value()) return false;
  WindowBlocks moved = blocks({l, h, *slot});
  for (Block* block : Parts(moved)) {
    if (*block != move.from) continue;
    *block = move.to;
    SetBlocks({l, h, *slot}, moved);
    return true;
  }
  return false;
}

void PageTable::Relocate(const Relocation& relocation) {
  if (!journals_.empty() && !owners_.has_value()) ListOwners();
  Relocation unknown;
  for (const BlockMove& move : relocation) {
    if (!RelocateByOwner(move)) unknown.push_back(move);
  }
  if (!unknown.empty()) RelocateBySearch(RelocationMap(unknown));
}

void PageTable::RelocateBySearch(const RelocationMap& moved) {
  const auto update = [&](WindowBlocks& blocks) {
    bool any = false;
    for (Block* block : Parts(blocks)) any |= moved.Update(*block);
    return any;
  };
  for (int l = 0; l < std::ssize(layers_); ++l) {
    for (int h = 0; h < std::ssize(layers_[l].heads); ++h) {
      auto& [windows, blocks, sinks] = layers_[l].heads[h];
      for (int page = 0; page < std::ssize(sinks); ++page) {
        if (update(sinks[page])) SetSinks(l, h, page, sinks[page]);
      }
      for (int slot = 0; slot < std::ssize(blocks); ++slot) {
        if (update(blocks[slot])) Note({l, h, slot});
      }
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
