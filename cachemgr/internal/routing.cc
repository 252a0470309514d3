#include "cachemgr/internal/routing.h"

#include <vector>

#include "cachemgr/internal/backing/transfers.h"
#include "cachemgr/internal/mover.h"
#include "cachemgr/internal/statistics.h"

namespace kvtide::internal {
namespace {

std::vector<eviction::LayerState> StateOf(const Sequence& sequence) {
  const ExactPages& exact = sequence.exact;
  std::vector<eviction::LayerState> layers(sequence.table.layers().size());
  for (int l = 0; l < std::ssize(layers); ++l) {
    const LayerTable& layer = sequence.table.layers()[l];
    layers[l].tokens = layer.tokens;
    layers[l].rung_bytes = sequence.layout->layers[l].rung_bytes;
    layers[l].readers = sequence.layout->layers[l].readers;
    for (const HeadTable& head : layer.heads) {
      layers[l].heads.emplace_back(head.windows);
    }
    if (exact.store() == nullptr) continue;
    layers[l].backed = [&exact, l](int head, const eviction::Window& window) {
      return (window.rung == eviction::kHot && exact.HasRoom(l)) ||
             exact.Has({l, head, window.index});
    };
    layers[l].indexed = exact.indexes();
  }
  return layers;
}

}  // namespace

void Route(Sequence& sequence, eviction::Step step, const Incoming* incoming,
           std::byte* staging) {
  // The budget holds even if the sequence has failed.
  ObserveAll(sequence).IgnoreError();
  const Layout& layout = *sequence.layout;
  const int64_t most_bytes =
      sequence.table.charged_bytes() - step.shortfall_bytes;
  const std::vector<WindowId> returning =
      InDemand(sequence, incoming == nullptr ? 0 : step.shortfall_bytes);
  step.shortfall_bytes += RestoredBytes(layout, returning);

  const std::vector<eviction::Move> moves =
      sequence.policy->Route(StateOf(sequence), step);
  IndexDeleted(sequence, incoming, moves, staging);
  ApplyMoves(sequence, moves, staging);
  for (const WindowId& id : returning) {
    if (sequence.table.charged_bytes() + RestoredBytes(layout, {&id, 1}) <=
        most_bytes) {
      Restore(sequence, id);
    }
  }
}

}  // namespace kvtide::internal
