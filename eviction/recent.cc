// Keeps the sinks and the newest tokens: deletes the oldest windows first.

#include <cstdint>
#include <functional>
#include <memory>
#include <queue>
#include <span>
#include <tuple>
#include <vector>

#include "eviction/policy.h"

namespace kvtide::eviction {
namespace {

class Recent final : public Policy {
 public:
  using Policy::Policy;

  std::unique_ptr<Policy> Clone() const override {
    return std::make_unique<Recent>(*this);
  }

  std::vector<Move> Route(std::span<const LayerState> layers,
                          const Step& step) override {
    // Each head's oldest window: its index, and the move that deletes it.
    using Oldest = std::tuple<int32_t, int, int, int>;
    std::priority_queue<Oldest, std::vector<Oldest>, std::greater<>> oldest;
    const auto offer = [&](int layer, int head, int slot) {
      const std::span<const Window> windows = Older(layers[layer], head);
      while (slot < std::ssize(windows) && windows[slot].pinned) ++slot;
      if (slot < std::ssize(windows))
        oldest.emplace(windows[slot].index, layer, head, slot);
    };
    for (int l = 0; l < std::ssize(layers); ++l) {
      for (int h = 0; h < std::ssize(layers[l].heads); ++h) offer(l, h, 0);
    }
    std::vector<Move> moves;
    for (int64_t freed = 0; freed < step.shortfall_bytes && !oldest.empty();) {
      const auto [index, layer, head, slot] = oldest.top();
      oldest.pop();
      moves.push_back({layer, head, slot, kCold});
      freed += layers[layer].rung_bytes[kHot];
      offer(layer, head, slot + 1);
    }
    return moves;
  }

  int64_t state_bytes() const override { return sizeof(*this); }
};

}  // namespace

MadePolicy MakeRecent(const PolicyOptions& options) {
  return std::make_unique<Recent>(options.geometry);
}

}  // namespace kvtide::eviction
