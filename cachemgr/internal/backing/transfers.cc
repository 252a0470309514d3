#include "cachemgr/internal/backing/transfers.h"

#include <utility>

#include "cachemgr/internal/mover.h"
#include "cachemgr/internal/room.h"

namespace kvtide::internal {

using eviction::Move;
using kernels::WindowView;

void KeepIncoming(Sequence& sequence, const Incoming& incoming,
                  std::span<const Move> windows, std::byte* staging) {
  ExactPages& exact = sequence.exact;
  const LayerLayout& layer = sequence.layout->layers[incoming.layer];
  const int64_t size = exact.PageBytes(incoming.layer);
  std::vector<kernels::Transcoding> transcodings;
  std::vector<std::pair<WindowId, WindowView>> staged;
  const auto flush = [&] {
    sequence.backend().Transcode(std::exchange(transcodings, {}));
    for (const auto& [id, page] : std::exchange(staged, {})) {
      if (exact.HasRoom(id.layer)) exact.Keep(id, page);
    }
  };
  for (const Move& at : windows) {
    if (!exact.HasRoom(at.layer)) break;
    if ((std::ssize(staged) + 1) * size > sequence.limits.staging_bytes)
      flush();
    const TokenRun run =
        sequence.table.RunOf(at.layer, sequence.table.window(at));
    const WindowView to =
        exact.ViewAt(at.layer, run, staging + std::ssize(staged) * size);
    AddTranscodings(layer, incoming.View(at.head, run), to, transcodings);
    staged.emplace_back(sequence.table.IdOf(at), to);
  }
  flush();
  exact.Commit();
}

void IndexDeleted(Sequence& sequence, const Incoming* incoming,
                  std::span<const Move> moves, std::byte* staging) {
  ExactPages& exact = sequence.exact;
  if (!exact.indexes()) return;
  const PageTable& table = sequence.table;
  std::vector<WindowId> leaving;
  std::vector<Move> unstored;
  for (const Move& move : moves) {
    const eviction::Window& window = table.window(move);
    if (move.rung != eviction::kCold || window.skipped > 0) continue;
    const WindowId& id = leaving.emplace_back(table.IdOf(move));
    if (table.blocks(move) == kNoBlocks) {
      unstored.push_back(move);
    } else if (window.rung == eviction::kHot && exact.Wants(id)) {
      exact.Keep(id, sequence.View(move));
    } else {
      exact.ReadAhead(id);
    }
  }
  exact.Commit();
  if (!unstored.empty()) KeepIncoming(sequence, *incoming, unstored, staging);
  for (const WindowId& id : leaving) exact.Index(id);
}

std::vector<WindowId> InDemand(const Sequence& sequence, int64_t bytes) {
  std::vector<WindowId> ids;
  for (int l = 0; l < std::ssize(sequence.layout->layers); ++l) {
    const LayerLayout& layer = sequence.layout->layers[l];
    const int64_t tokens = sequence.table.layers()[l].tokens;
    for (int h = 0; h < layer.kv_heads; ++h) {
      for (const auto& entry : sequence.exact.index().entries(l, h)) {
        if (bytes <= 0 || entry.Demand(tokens) < eviction::kSteadyDemand)
          continue;
        ids.push_back({l, h, entry.index});
        bytes -= layer.rung_bytes[eviction::kHot];
      }
    }
  }
  return ids;
}

int64_t RestoredBytes(const Layout& layout, std::span<const WindowId> ids) {
  int64_t bytes = 0;
  for (const WindowId& id : ids)
    bytes += layout.layers[id.layer].rung_bytes[eviction::kHot];
  return bytes;
}

void Restore(Sequence& sequence, const WindowId& id) {
  ExactPages& exact = sequence.exact;
  PageTable& table = sequence.table;
  const auto page = exact.Read(id);
  if (!page.has_value()) return;
  exact.counts().read_bytes += std::ssize(*page);
  const int demand =
      exact.index().Find(id)->Demand(table.layers()[id.layer].tokens);
  exact.index().Erase(id);

  const LayerLayout& layer = sequence.layout->layers[id.layer];
  const Move at = table.Insert(id);
  table.SetBlocks(at, Allocate(sequence, layer.hot()));
  const WindowView view = sequence.View(at);
  const int key_bytes = layer.hot().bytes.keys.codes;
  kernels::Backend& backend = sequence.backend();
  backend.Upload(view.keys.codes, page->first(key_bytes));
  backend.Upload(view.values.codes, page->subspan(key_bytes));
  kernels::WindowMoments moments;
  backend.Measure(layer.spec, {&view, 1}, {&moments, 1});
  backend.Synchronize();
  eviction::Window& window = table.statistics(id.layer, id.head)[at.slot];
  window.key_variance = moments.key_variance;
  window.value_energy = moments.value_energy;
  window.demand = static_cast<uint8_t>(demand);
}

}  // namespace kvtide::internal
