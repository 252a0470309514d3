// The QEvict recipe (Garg et al., arXiv:2608.05326v1), and plain eviction as
// the same recipe with no warm share. Each layer ranks its windows by the
// attention that they have drawn: the best are hot, the next warm, and the rest
// are deleted.

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "eviction/policy.h"

namespace kvtide::eviction {
namespace {

constexpr Rung kWarm = 1;

class QEvict final : public Policy {
 public:
  QEvict(const PolicyOptions& options, int warm_tenths)
      : Policy(options.geometry), warm_tenths_(warm_tenths) {
    for (const LayerShape& shape : options.layers) layers_.push_back({shape});
  }

  std::unique_ptr<Policy> Clone() const override {
    return std::make_unique<QEvict>(*this);
  }

  std::vector<Coding> WarmRungs(int /*layer*/) const override {
    return {{"int2", "int2"}};
  }

  // A partly filled window counts as one of the recent ones.
  int32_t FirstRecent(int64_t tokens) const override {
    return std::clamp(geometry().Windows(tokens) - geometry().RecentWindows(),
                      0, geometry().FullWindows(tokens));
  }

  // After each chunk of a prompt, and then once in a window's worth of tokens.
  bool Due(const Step& step) override {
    int64_t& waited = layers_[step.layer].tokens_since_routing;
    const bool chunk =
        step.tokens_before == 0 || step.tokens - step.tokens_before > 1;
    waited = chunk ? 0 : (waited + 1) % geometry().window_tokens;
    return waited == 0;
  }

  std::vector<Move> Route(std::span<const LayerState> layers,
                          const Step& step) override {
    // All heads of a layer hold the same windows. The mean over query heads
    // ranks as their sum does.
    const LayerState& layer = layers[step.layer];
    std::vector<std::pair<float, int>> ranking;
    ForEachMovable(layer, 0, [&](int slot, const Window& /*window*/) {
      float score = 0;
      for (const auto& head : layer.heads) score += head[slot].mass;
      ranking.emplace_back(-score, slot);
    });
    std::sort(ranking.begin(), ranking.end());

    const Slots slots = SlotsOf(step.layer);
    std::vector<Move> moves;
    for (int64_t rank = 0; rank < std::ssize(ranking); ++rank) {
      Rung rung = kCold;
      if (rank < slots.hot + slots.warm) rung = kWarm;
      if (rank < slots.hot) rung = kHot;
      const int slot = ranking[rank].second;
      if (rung == layer.heads[0][slot].rung) continue;
      for (int head = 0; head < std::ssize(layer.heads); ++head) {
        moves.push_back({step.layer, head, slot, rung});
      }
    }
    return moves;
  }

  void SetBudget(int64_t bytes) override {
    int64_t token_bytes = 0;
    for (const Layer& layer : layers_)
      token_bytes += DenseTokenBytes(layer.shape);
    spare_tokens_ =
        std::max<int64_t>(0, bytes / token_bytes - geometry().sink_tokens -
                                 geometry().recent_tokens);
  }

  Slots SlotsOf(int layer) const override {
    const LayerShape& shape = layers_[layer].shape;
    const int64_t window = geometry().window_tokens;
    const int64_t spare_bytes = spare_tokens_ * DenseTokenBytes(shape);
    const int64_t hot_bytes = window * DenseTokenBytes(shape);
    // Codes, then a scale and a zero for each key channel and value token.
    const int64_t warm_bytes =
        shape.kv_heads * ((shape.key_dim + shape.value_dim) * window / 4 +
                          4 * shape.key_dim + 4 * window);
    return {(10 - warm_tenths_) * spare_bytes / (10 * hot_bytes),
            warm_tenths_ * spare_bytes / (10 * warm_bytes)};
  }

  void VisitState(VisitCount count, VisitSum /*sum*/) override {
    for (Layer& layer : layers_) {
      count("tokens_since_routing", layer.tokens_since_routing);
    }
  }

  int64_t state_bytes() const override {
    return 48 + static_cast<int64_t>(layers_.size() * sizeof(Layer));
  }

 private:
  struct Layer {
    LayerShape shape;
    int64_t tokens_since_routing = 0;
  };

  int warm_tenths_;
  int64_t spare_tokens_ = 0;  // Of the budget, beyond the sinks and recent.
  std::vector<Layer> layers_;
};

MadePolicy Make(const PolicyOptions& options, int warm_tenths) {
  const Geometry& geometry = options.geometry;
  if (geometry.recent_tokens % geometry.window_tokens != 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "recent_tokens is ", geometry.recent_tokens,
        ", but qevict and evict need a multiple of ", geometry.window_tokens));
  }
  return std::make_unique<QEvict>(options, warm_tenths);
}

}  // namespace

MadePolicy MakeQEvict(const PolicyOptions& options) { return Make(options, 7); }
MadePolicy MakeEvict(const PolicyOptions& options) { return Make(options, 0); }

}  // namespace kvtide::eviction
