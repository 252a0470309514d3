#include "cachemgr/internal/storing.h"

#include <algorithm>
#include <span>
#include <utility>

#include "cachemgr/internal/mover.h"
#include "cachemgr/internal/room.h"

namespace kvtide::internal {
namespace {

using eviction::Move;
using kernels::WindowView;

// A window that was stored warm at once has had no hot page for the backing
// store to take, so it is given one in the staging buffer.
void KeepExactPages(Sequence& sequence, const Incoming& incoming,
                    std::span<const Move> stored, std::byte* staging) {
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
  for (const Move& at : stored) {
    const eviction::Window& window = sequence.table.window(at);
    if (layer.rungs[window.rung].hot() || !exact.HasRoom(at.layer)) continue;
    if ((std::ssize(staged) + 1) * size > sequence.limits.staging_bytes)
      flush();
    const TokenRun run = sequence.table.RunOf(at.layer, window);
    const WindowView to =
        exact.ViewAt(at.layer, run, staging + std::ssize(staged) * size);
    AddTranscodings(layer, incoming.View(at.head, run), to, transcodings);
    staged.emplace_back(sequence.table.IdOf(at), to);
  }
  flush();
  exact.Commit();
}

}  // namespace

void AddAppends(Sequence& sequence, const Incoming& incoming,
                std::vector<kernels::Transcoding>& appends) {
  const LayerLayout& layer = sequence.layout->layers[incoming.layer];
  const eviction::Geometry& geometry = sequence.layout->geometry;
  PageTable& table = sequence.table;
  const int sink_pages = incoming.position < geometry.sink_tokens
                             ? sequence.layout->sink_pages()
                             : 0;
  const int32_t open = geometry.FullWindows(incoming.position);
  if (appends.empty()) appends.reserve(kRoles.size() * layer.kv_heads);
  for (int h = 0; h < layer.kv_heads; ++h) {
    const auto append = [&](const WindowView& page, int64_t end) {
      const int64_t first = std::max(page.position, incoming.position);
      const auto tokens =
          static_cast<int>(std::min(end, incoming.end()) - first);
      if (tokens <= 0) return;
      AddTranscodings(layer, incoming.View(h, {first, tokens}), page, appends);
    };
    const HeadTable& head = table.head(incoming.layer, h);
    for (int page = 0; page < sink_pages; ++page) {
      if (page == std::ssize(head.sinks)) {
        table.AddSinks(incoming.layer, h, Allocate(sequence, layer.sinks));
      }
      append(
          sequence.View(layer, layer.sinks, head.sinks[page],
                        table.SinkRun(incoming.layer, page)),
          std::min((page + 1) * geometry.window_tokens, geometry.sink_tokens));
    }
    if (const auto slot = head.Find(open)) {
      append(sequence.View({incoming.layer, h, *slot}),
             geometry.Start(open + 1));
    }
  }
}

void StoreNewWindows(Sequence& sequence, const Incoming& incoming,
                     std::byte* staging) {
  const LayerLayout& layer = sequence.layout->layers[incoming.layer];
  PageTable& table = sequence.table;
  const int32_t first =
      sequence.layout->geometry.FullWindows(incoming.position);
  std::vector<kernels::Transcoding> transcodings;
  std::vector<Move> stored;
  for (int h = 0; h < layer.kv_heads; ++h) {
    const HeadTable& head = table.head(incoming.layer, h);
    for (Move at = {incoming.layer, h, head.SlotOf(first)};
         at.slot < std::ssize(head.windows); ++at.slot) {
      if (table.blocks(at) != kNoBlocks) continue;
      const eviction::Window& window = table.window(at);
      table.SetBlocks(at, Allocate(sequence, layer.rungs[window.rung]));
      AddTranscodings(layer, incoming.View(h, table.RunOf(at.layer, window)),
                      sequence.View(at), transcodings);
      stored.push_back(at);
    }
  }
  if (stored.empty()) return;
  sequence.backend().Transcode(transcodings);
  KeepExactPages(sequence, incoming, stored, staging);
}

}  // namespace kvtide::internal
