#include "cachemgr/internal/page_store.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "cachemgr/internal/pins.h"

namespace kvtide::internal {
namespace {

using eviction::kCold;
using eviction::kHot;
using eviction::Move;
using kernels::Role;
using kernels::WindowView;

// Codes the tokens of `from` into `to`, which may begin earlier if it is hot.
void AddTranscodings(const LayerLayout& layer, const WindowView& from,
                     WindowView to,
                     std::vector<kernels::Transcoding>& transcodings) {
  to.keys.codes += (from.position - to.position) * to.keys.row_bytes;
  to.values.codes += (from.position - to.position) * to.values.row_bytes;
  transcodings.push_back(
      {from.keys, to.keys, layer.spec.Shape(Role::kKeys, from)});
  transcodings.push_back(
      {from.values, to.values, layer.spec.Shape(Role::kValues, from)});
}

int64_t KeptCharge(const LayerLayout& layer, eviction::Rung rung) {
  return layer.rung_bytes[rung] - kEntryBytes + kKeptEntryBytes;
}

void EraseCold(HeadTable& head) {
  size_t kept = 0;
  for (size_t slot = 0; slot < head.windows.size(); ++slot) {
    if (head.windows[slot].rung == kCold) continue;
    head.windows[kept] = head.windows[slot];
    head.blocks[kept++] = head.blocks[slot];
  }
  head.windows.resize(kept);
  head.windows.shrink_to_fit();
  head.blocks.resize(kept);
  head.blocks.shrink_to_fit();
}

}  // namespace

PageStore::PageStore(const Layout& layout, PoolState& pool,
                     std::shared_ptr<BackingStore> backing)
    : layout_(layout),
      pool_(pool),
      arena_(layout.slabs, pool),
      exact_(layout, pool.backend(), std::move(backing)) {
  table_.layers.reserve(layout.layers.size());
  for (const LayerLayout& layer : layout.layers) {
    table_.layers.push_back({.heads = std::vector<HeadTable>(layer.kv_heads)});
  }
  Settle();
}

int64_t PageStore::charged_bytes() const {
  return layout_.fixed_bytes + table_.window_bytes + PinBytes(table_.pins);
}

int64_t PageStore::used_bytes() const {
  return layout_.bookkeeping_bytes + arena_.used_bytes() +
         table_.stored_windows * kEntryBytes +
         std::ssize(table_.kept_codes) * kKeptEntryBytes +
         PinBytes(table_.pins);
}

absl::Status PageStore::CopyFrom(const PageStore& other) {
  KVTIDE_RETURN_IF_ERROR(arena_.CopyFrom(other.arena_));
  table_ = other.table_;
  exact_ = other.exact_;
  return absl::OkStatus();
}

void PageStore::Adopt(PageTable table) {
  table_ = std::move(table);
  SetPins(table_.pins);
  for (size_t l = 0; l < table_.layers.size(); ++l) {
    for (const HeadTable& head : table_.layers[l].heads) {
      table_.stored_windows += std::ssize(head.windows);
      for (const eviction::Window& window : head.windows) {
        table_.window_bytes += layout_.layers[l].rung_bytes[window.rung];
      }
    }
  }
  for (const auto& [id, codes] : table_.kept_codes) {
    table_.window_bytes += KeptCharge(layout_.layers[id.layer], codes.rung);
  }
  table_.peak_windows = table_.stored_windows;
}

absl::Status PageStore::AllocateAdopted() {
  KVTIDE_RETURN_IF_ERROR(Reserve(charged_bytes()));
  for (size_t l = 0; l < table_.layers.size(); ++l) {
    const LayerLayout& layer = layout_.layers[l];
    for (HeadTable& head : table_.layers[l].heads) {
      for (WindowBlocks& page : head.sinks) page = Allocate(layer.sinks);
      for (size_t slot = 0; slot < head.windows.size(); ++slot) {
        head.blocks[slot] = Allocate(layer.rungs[head.windows[slot].rung]);
      }
    }
  }
  for (auto& [id, codes] : table_.kept_codes) {
    codes.blocks = Allocate(layout_.layers[id.layer].rungs[codes.rung]);
  }
  Settle();
  return absl::OkStatus();
}

inline WindowView PageStore::View(const LayerLayout& layer,
                                  const Storage& storage,
                                  const WindowBlocks& blocks, int64_t position,
                                  int tokens) const {
  return layer.View(storage,
                    {arena_.Address(blocks[0]), arena_.Address(blocks[1]),
                     arena_.Address(blocks[2]), arena_.Address(blocks[3])},
                    position, tokens);
}

WindowView PageStore::View(int layer, int head, int slot,
                           const Incoming* incoming) const {
  const HeadTable& entries = table_.layers[layer].heads[head];
  const eviction::Window& window = entries.windows[slot];
  const int64_t start = layout_.geometry.Start(window.index);
  const auto tokens = static_cast<int>(std::min<int64_t>(
      layout_.geometry.window_tokens, table_.layers[layer].tokens - start));
  if (incoming != nullptr && entries.blocks[slot] == kNoBlocks) {
    return incoming->View(head, start, tokens);
  }
  return View(layout_.layers[layer], layout_.layers[layer].rungs[window.rung],
              entries.blocks[slot], start, tokens);
}

void PageStore::AppendViews(int layer, int head,
                            std::vector<WindowView>& views) const {
  const HeadTable& entries = table_.layers[layer].heads[head];
  const int64_t page_tokens = layout_.geometry.window_tokens;
  const int64_t sinks = std::min<int64_t>(layout_.geometry.sink_tokens,
                                          table_.layers[layer].tokens);
  for (int64_t start = 0; start < sinks; start += page_tokens) {
    views.push_back(
        View(layout_.layers[layer], layout_.layers[layer].sinks,
             entries.sinks[start / page_tokens], start,
             static_cast<int>(std::min(page_tokens, sinks - start))));
  }
  // This runs for every window at every step, so it is View without the checks.
  const LayerLayout& shape = layout_.layers[layer];
  const int64_t tokens = table_.layers[layer].tokens;
  for (size_t slot = 0; slot < entries.windows.size(); ++slot) {
    const eviction::Window& window = entries.windows[slot];
    const int64_t start = layout_.geometry.Start(window.index);
    views.push_back(
        View(shape, shape.rungs[window.rung], entries.blocks[slot], start,
             static_cast<int>(std::min(page_tokens, tokens - start))));
  }
}

WindowBlocks PageStore::Allocate(const Storage& storage) {
  WindowBlocks blocks;
  for (int part = 0; part < kParts; ++part) {
    blocks[part] = arena_.Allocate(storage.bytes[part]);
  }
  return blocks;
}

void PageStore::Free(const WindowBlocks& blocks, const Storage& storage) {
  for (int part = 0; part < kParts; ++part) {
    arena_.Free(blocks[part], storage.bytes[part]);
  }
}

void PageStore::TopUpHead(const Incoming& incoming, int head,
                          std::vector<kernels::Transcoding>& transcodings) {
  const LayerLayout& layer = layout_.layers[incoming.layer];
  const eviction::Geometry& geometry = layout_.geometry;
  HeadTable& entries = table_.layers[incoming.layer].heads[head];
  const auto fill = [&](const Storage& storage, const WindowBlocks& blocks,
                        int64_t start, int64_t end) {
    const int64_t first = std::max(start, incoming.position);
    const auto tokens = static_cast<int>(std::min(end, incoming.end()) - first);
    if (tokens <= 0) return;
    AddTranscodings(layer, incoming.View(head, first, tokens),
                    View(layer, storage, blocks, start, 0), transcodings);
  };
  if (incoming.position < geometry.sink_tokens) {
    entries.sinks.reserve(layout_.sink_pages());
    for (int page = 0; page < layout_.sink_pages(); ++page) {
      if (page == std::ssize(entries.sinks)) {
        entries.sinks.push_back(Allocate(layer.sinks));
      }
      const int start = page * geometry.window_tokens;
      fill(layer.sinks, entries.sinks[page], start,
           std::min(start + geometry.window_tokens, geometry.sink_tokens));
    }
  }
  const int32_t open = geometry.FullWindows(incoming.position);
  if (open < geometry.Windows(incoming.position)) {
    fill(layer.rungs[kHot], entries.blocks.back(), geometry.Start(open),
         geometry.Start(open + 1));
  }
}

void PageStore::TopUp(const Incoming& incoming,
                      std::vector<kernels::Transcoding>& appends) {
  for (int h = 0; h < layout_.layers[incoming.layer].kv_heads; ++h) {
    TopUpHead(incoming, h, appends);
  }
}

void PageStore::Admit(const Incoming& incoming, int64_t sealed) {
  LayerTable& layer = table_.layers[incoming.layer];
  const int32_t first = layout_.geometry.Windows(incoming.position);
  const int32_t end = layout_.geometry.Windows(incoming.end());
  for (HeadTable& head : layer.heads) {
    head.windows.reserve(head.windows.size() + end - first);
    head.blocks.reserve(head.blocks.size() + end - first);
    for (int32_t index = first; index < end; ++index) {
      head.windows.push_back(
          {.index = index,
           .pinned = CountPinned(table_.pins, {index, index + 1}) > 0});
      head.blocks.push_back(kNoBlocks);
    }
  }
  const int64_t added = std::ssize(layer.heads) * (end - first);
  table_.window_bytes +=
      added * layout_.layers[incoming.layer].rung_bytes[kHot];
  table_.peak_windows =
      std::max(table_.peak_windows, table_.stored_windows + added);
  layer.tokens = incoming.end();
  layer.sealed = sealed;
  Settle();
}

void PageStore::Place(const Incoming& incoming) {
  const LayerLayout& layer = layout_.layers[incoming.layer];
  std::vector<kernels::Transcoding> transcodings;
  for (int h = 0; h < layer.kv_heads; ++h) {
    HeadTable& head = table_.layers[incoming.layer].heads[h];
    for (int slot = head.SlotOf(layout_.geometry.Windows(incoming.position));
         slot < std::ssize(head.windows); ++slot) {
      const WindowView from = View(incoming.layer, h, slot, &incoming);
      head.blocks[slot] = Allocate(layer.rungs[head.windows[slot].rung]);
      ++table_.stored_windows;
      AddTranscodings(layer, from, View(incoming.layer, h, slot), transcodings);
    }
  }
  if (transcodings.empty()) return;
  Settle();
  pool_.backend().Transcode(transcodings);
  KeepIncoming(incoming);
}

// A window that was stored warm at once has had no hot page, so it is given one
// in the staging buffer.
void PageStore::KeepIncoming(const Incoming& incoming) {
  const LayerLayout& layer = layout_.layers[incoming.layer];
  const int64_t size = exact_.PageBytes(incoming.layer);
  std::vector<kernels::Transcoding> transcodings;
  std::vector<std::pair<WindowId, WindowView>> staged;
  const auto flush = [&] {
    pool_.backend().Transcode(std::exchange(transcodings, {}));
    for (const auto& [id, page] : std::exchange(staged, {})) {
      if (exact_.HasRoom(id.layer)) exact_.Keep(id, page);
    }
  };
  for (int h = 0; h < layer.kv_heads && exact_.HasRoom(incoming.layer); ++h) {
    const HeadTable& head = table_.layers[incoming.layer].heads[h];
    for (const eviction::Window& window :
         std::span(head.windows)
             .subspan(
                 head.SlotOf(layout_.geometry.Windows(incoming.position)))) {
      if (layer.rungs[window.rung].hot()) continue;
      if ((std::ssize(staged) + 1) * size > kStagingBytes) flush();
      const WindowId id = {incoming.layer, h, window.index};
      const WindowView to =
          exact_.ViewAt(id, pool_.staging() + std::ssize(staged) * size);
      AddTranscodings(layer, incoming.View(h, to.position, to.tokens), to,
                      transcodings);
      staged.emplace_back(id, to);
    }
  }
  flush();
  exact_.Commit();
}

void PageStore::MarkBacked() {
  if (exact_.store() == nullptr) return;
  for (int l = 0; l < std::ssize(table_.layers); ++l) {
    for (int h = 0; h < std::ssize(table_.layers[l].heads); ++h) {
      for (eviction::Window& window : windows(l, h)) {
        window.backed = (window.rung == kHot && exact_.HasRoom(l)) ||
                        exact_.Has({l, h, window.index});
      }
    }
  }
}

void PageStore::SetRung(const Move& move) {
  const LayerLayout& layer = layout_.layers[move.layer];
  eviction::Rung& rung = HeadOf(move).windows[move.slot].rung;
  table_.window_bytes -= layer.rung_bytes[rung];
  if (move.rung != kCold) {
    table_.window_bytes += layer.rung_bytes[move.rung];
    ++(move.rung < rung ? table_.promotions : table_.demotions);
    if (move.rung < rung) {
      table_.promoted_bytes += layer.rungs[rung].total_bytes();
    }
  }
  rung = move.rung;
}

void PageStore::Delete(const Move& move) {
  RestoreKeptCodes(move);
  exact_.Drop(IdOf(move));
  HeadTable& head = HeadOf(move);
  if (head.blocks[move.slot] != kNoBlocks) {
    Free(std::exchange(head.blocks[move.slot], kNoBlocks),
         layout_.layers[move.layer].rungs[head.windows[move.slot].rung]);
    --table_.stored_windows;
  }
  SetRung(move);
}

// If the window was promoted and kept its codes, takes it back to them.
bool PageStore::RestoreKeptCodes(const Move& move) {
  HeadTable& head = HeadOf(move);
  eviction::Window& window = head.windows[move.slot];
  const auto node =
      table_.kept_codes.extract({move.layer, move.head, window.index});
  if (node.empty()) return false;
  const LayerLayout& layer = layout_.layers[move.layer];
  const auto& [blocks, rung] = node.mapped();
  Free(std::exchange(head.blocks[move.slot], blocks), layer.rungs[kHot]);
  table_.window_bytes +=
      layer.rung_bytes[rung] - layer.rung_bytes[kHot] - KeptCharge(layer, rung);
  window.rung = rung;
  return true;
}

void PageStore::Apply(std::span<const Move> moves) {
  if (moves.empty()) return Settle();
  ++rearrangements_;
  std::vector<Move> recodings;
  std::vector<HeadTable*> shortened;
  for (const Move& move : moves) {
    if (move.rung == kCold) {
      Delete(move);
      shortened.push_back(&HeadOf(move));
    } else if (HeadOf(move).blocks[move.slot] == kNoBlocks) {
      SetRung(move);
    } else if (RestoreKeptCodes(move)) {
      ++table_.demotions;
    } else {
      recodings.push_back(move);
    }
  }
  // Windows that shrink make the room for those that grow.
  std::stable_partition(recodings.begin(), recodings.end(), [&](const Move& m) {
    const std::vector<int64_t>& bytes = layout_.layers[m.layer].rung_bytes;
    return bytes[m.rung] <= bytes[HeadOf(m).windows[m.slot].rung];
  });
  Batch batch;
  for (const Move& move : recodings) Stage(move, batch);
  Flush(batch);
  exact_.Commit();
  std::sort(shortened.begin(), shortened.end());
  shortened.erase(std::unique(shortened.begin(), shortened.end()),
                  shortened.end());
  for (HeadTable* head : shortened) EraseCold(*head);
}

void PageStore::Stage(const Move& move, Batch& batch) {
  const LayerLayout& layer = layout_.layers[move.layer];
  const Storage& before = layer.rungs[HeadOf(move).windows[move.slot].rung];
  const Storage& after = layer.rungs[move.rung];
  const WindowId id = IdOf(move);
  const bool was_hot = HeadOf(move).windows[move.slot].rung == kHot;
  const int fetched =
      !was_hot && exact_.Has(id) ? exact_.PageBytes(id.layer) : 0;
  if (batch.staged_bytes + fetched + after.total_bytes() + kParts * 64 >
      kStagingBytes) {
    Flush(batch);
  }
  WindowView from = View(move.layer, move.head, move.slot);
  if (was_hot && !after.hot() && exact_.Wants(id)) exact_.Keep(id, from);
  if (fetched > 0) {
    const eviction::Window& window = HeadOf(move).windows[move.slot];
    const auto exact = exact_.Fetch(id, pool_.staging() + batch.staged_bytes);
    if (!exact && move.rung < window.rung && !window.pinned) return;
    from = exact.value_or(from);
    batch.staged_bytes += fetched;
  }
  PartAddresses staged{};
  for (const Role role : kRoles) {
    if (before.format(role) == after.format(role)) continue;
    for (const int part : {CodesPart(role), ScalesPart(role)}) {
      if (after.bytes[part] == 0) continue;
      staged[part] = pool_.staging() + batch.staged_bytes;
      batch.staged_bytes += kernels::RoundUp(after.bytes[part], 64);
      batch.copies.push_back(
          {.from = staged[part], .bytes = after.bytes[part]});
    }
  }
  AddTranscodings(layer, from,
                  layer.View(after, staged, from.position, from.tokens),
                  batch.transcodings);
  batch.moves.push_back(move);
}

void PageStore::Flush(Batch& batch) {
  // A side whose format stays was given no place in the staging buffer.
  std::erase_if(batch.transcodings, [](const kernels::Transcoding& t) {
    return t.to.codes == nullptr;
  });
  pool_.backend().Transcode(batch.transcodings);

  std::vector<std::pair<Block*, int>> wanted;  // In the order of the copies.
  for (const Move& move : batch.moves) {
    const LayerLayout& layer = layout_.layers[move.layer];
    const eviction::Window& window = HeadOf(move).windows[move.slot];
    WindowBlocks& blocks = HeadOf(move).blocks[move.slot];
    const Storage& before = layer.rungs[window.rung];
    const Storage& after = layer.rungs[move.rung];
    if (move.rung == kHot && !window.pinned && !layout_.hard_budget()) {
      table_.kept_codes[{move.layer, move.head, window.index}] = {
          std::exchange(blocks, kNoBlocks), window.rung};
      table_.window_bytes += KeptCharge(layer, window.rung);
    }
    for (const Role role : kRoles) {
      if (before.format(role) == after.format(role)) continue;
      for (const int part : {CodesPart(role), ScalesPart(role)}) {
        arena_.Free(std::exchange(blocks[part], kNoBlock), before.bytes[part]);
        if (after.bytes[part] > 0) {
          wanted.emplace_back(&blocks[part], after.bytes[part]);
        }
      }
    }
    SetRung(move);
  }
  Compact();
  for (size_t i = 0; i < wanted.size(); ++i) {
    const auto [block, bytes] = wanted[i];
    *block = arena_.Allocate(bytes);
    batch.copies[i].to = arena_.Address(*block);
  }
  Settle();
  pool_.backend().Copy(batch.copies);
  batch = {};
}

void PageStore::Compact() {
  const absl::flat_hash_map<Block, Block> moved = arena_.Compact();
  if (moved.empty()) return;
  const auto update = [&](WindowBlocks& blocks) {
    for (Block& block : blocks) {
      if (const auto it = moved.find(block); it != moved.end())
        block = it->second;
    }
  };
  for (LayerTable& layer : table_.layers) {
    for (HeadTable& head : layer.heads) {
      std::for_each(head.sinks.begin(), head.sinks.end(), update);
      std::for_each(head.blocks.begin(), head.blocks.end(), update);
    }
  }
  for (auto& [id, codes] : table_.kept_codes) update(codes.blocks);
}

// Notes the peak, and keeps released slabs from lifting the memory that is
// really held above it.
void PageStore::Settle() {
  const int64_t used = used_bytes();
  table_.peak_bytes = std::max(table_.peak_bytes, used);
  arena_.Trim(table_.peak_bytes - (used - arena_.used_bytes()));
}

void PageStore::SetPins(std::vector<WindowRange> pins) {
  table_.pins = std::move(pins);
  for (LayerTable& layer : table_.layers) {
    for (HeadTable& head : layer.heads) {
      for (eviction::Window& window : head.windows) {
        window.pinned =
            CountPinned(table_.pins, {window.index, window.index + 1}) > 0;
      }
    }
  }
}

void PageStore::Truncate(int64_t tokens) {
  std::vector<Move> moves;
  for (int l = 0; l < std::ssize(table_.layers); ++l) {
    LayerTable& layer = table_.layers[l];
    layer.tokens = std::min(layer.tokens, tokens);
    for (int h = 0; h < std::ssize(layer.heads); ++h) {
      const HeadTable& head = layer.heads[h];
      for (int slot = head.SlotOf(layout_.geometry.Windows(tokens));
           slot < std::ssize(head.windows); ++slot) {
        moves.push_back({l, h, slot, kCold});
      }
    }
  }
  Apply(moves);
}

}  // namespace kvtide::internal
