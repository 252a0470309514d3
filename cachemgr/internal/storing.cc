#include "cachemgr/internal/storing.h"

#include <algorithm>

#include "cachemgr/internal/backing/transfers.h"
#include "cachemgr/internal/mover.h"
#include "cachemgr/internal/room.h"

namespace kvtide::internal {

using eviction::Move;
using kernels::WindowView;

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
  std::vector<Move> coded;  // These have had no hot page for a store to take.
  for (int h = 0; h < layer.kv_heads; ++h) {
    const HeadTable& head = table.head(incoming.layer, h);
    for (Move at = {incoming.layer, h, head.SlotOf(first)};
         at.slot < std::ssize(head.windows); ++at.slot) {
      if (table.blocks(at) != kNoBlocks) continue;
      const eviction::Window& window = table.window(at);
      table.SetBlocks(at, Allocate(sequence, layer.rungs[window.rung]));
      AddTranscodings(layer, incoming.View(h, table.RunOf(at.layer, window)),
                      sequence.View(at), transcodings);
      if (!layer.rungs[window.rung].hot()) coded.push_back(at);
    }
  }
  if (transcodings.empty()) return;
  sequence.backend().Transcode(transcodings);
  KeepIncoming(sequence, incoming, coded, staging);
}

}  // namespace kvtide::internal
