// Keeps the sinks and the newest tokens: deletes the oldest windows first.

#include <algorithm>
#include <cstdint>
#include <memory>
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
                          const Step& step) const override {
    std::vector<std::tuple<int32_t, int, int, int>> oldest_first;
    for (int l = 0; l < std::ssize(layers); ++l) {
      for (int h = 0; h < std::ssize(layers[l].heads); ++h) {
        ForEachMovable(layers[l], h, [&](int slot, const Window& window) {
          oldest_first.emplace_back(window.index, l, h, slot);
        });
      }
    }
    std::sort(oldest_first.begin(), oldest_first.end());
    std::vector<Move> moves;
    int64_t freed = 0;
    for (const auto& [index, layer, head, slot] : oldest_first) {
      if (freed >= step.shortfall_bytes) break;
      moves.push_back({layer, head, slot, kCold});
      freed += layers[layer].rung_bytes[kHot];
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
