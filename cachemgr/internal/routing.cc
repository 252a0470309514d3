#include "cachemgr/internal/routing.h"

#include <vector>

#include "cachemgr/internal/mover.h"
#include "cachemgr/internal/statistics.h"

namespace kvtide::internal {

void Route(Sequence& sequence, const eviction::Step& step, std::byte* staging) {
  // The budget holds even if the sequence has failed.
  ObserveAll(sequence).IgnoreError();
  const ExactPages& exact = sequence.exact;
  std::vector<eviction::LayerState> layers(sequence.table.layers().size());
  for (int l = 0; l < std::ssize(layers); ++l) {
    const LayerTable& layer = sequence.table.layers()[l];
    layers[l].tokens = layer.tokens;
    layers[l].rung_bytes = sequence.layout->layers[l].rung_bytes;
    for (const HeadTable& head : layer.heads) {
      layers[l].heads.emplace_back(head.windows);
    }
    if (exact.store() == nullptr) continue;
    layers[l].backed = [&exact, l](int head, const eviction::Window& window) {
      return (window.rung == eviction::kHot && exact.HasRoom(l)) ||
             exact.Has({l, head, window.index});
    };
  }
  ApplyMoves(sequence, sequence.policy->Route(layers, step), staging);
}

}  // namespace kvtide::internal
