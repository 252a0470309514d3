#include "cachemgr/internal/storing.h"

#include <vector>

#include "cachemgr/internal/backing/transfers.h"
#include "cachemgr/internal/mover.h"
#include "cachemgr/internal/room.h"

namespace kvtide::internal {

using eviction::Move;

void StoreNewSinks(Sequence& sequence, const Incoming& incoming) {
  const Layout& layout = *sequence.layout;
  if (incoming.position >= layout.geometry.sink_tokens) return;
  const LayerLayout& layer = layout.layers[incoming.layer];
  PageTable& table = sequence.table;
  std::vector<kernels::Transcoding> transcodings;
  for (int h = 0; h < layer.kv_heads; ++h) {
    const HeadTable& head = table.head(incoming.layer, h);
    for (int page = 0; page < layout.sink_pages(); ++page) {
      if (page == std::ssize(head.sinks)) {
        table.AddSinks(incoming.layer, h, Allocate(sequence, layer.sinks));
      }
      const TokenRun run = table.SinkRun(incoming.layer, page);
      if (run.position < incoming.position || run.tokens == 0) continue;
      AddTranscodings(layer, incoming.View(h, run),
                      sequence.View(layer, layer.sinks, head.sinks[page], run),
                      transcodings);
    }
  }
  sequence.backend().Transcode(transcodings);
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
