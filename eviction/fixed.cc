// Codes each window as kv_types says once it leaves the recent tokens, and
// never deletes one.

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "eviction/policy.h"

namespace kvtide::eviction {
namespace {

constexpr Rung kCoded = 1;

class Fixed final : public Policy {
 public:
  Fixed(const Geometry& geometry, std::vector<Coding> codings)
      : Policy(geometry), codings_(std::move(codings)) {}

  std::unique_ptr<Policy> Clone() const override {
    return std::make_unique<Fixed>(*this);
  }

  // The last entry covers the remaining layers.
  std::vector<Coding> WarmRungs(int layer) const override {
    return {codings_[std::min<size_t>(layer, codings_.size() - 1)]};
  }

  bool Due(const Step& step) override {
    return FirstRecent(step.tokens) > FirstRecent(step.tokens_before);
  }

  std::vector<Move> Route(std::span<const LayerState> layers,
                          const Step& step) override {
    const LayerState& layer = layers[step.layer];
    std::vector<Move> moves;
    for (int head = 0; head < std::ssize(layer.heads); ++head) {
      ForEachMovable(layer, head, [&](int slot, const Window& window) {
        if (window.rung == kHot)
          moves.push_back({step.layer, head, slot, kCoded});
      });
    }
    return moves;
  }

  int64_t state_bytes() const override {
    return static_cast<int64_t>(sizeof(*this) +
                                codings_.size() * sizeof(Coding));
  }

 private:
  std::vector<Coding> codings_;
};

std::string Normalized(absl::string_view name) {
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace(name));
}

}  // namespace

MadePolicy MakeFixed(const PolicyOptions& options) {
  const std::string list =
      options.kv_types.empty() ? "tide4" : options.kv_types;
  std::vector<Coding> codings;
  for (const absl::string_view entry : absl::StrSplit(list, ',')) {
    const std::vector<absl::string_view> sides =
        absl::StrSplit(entry, absl::MaxSplits('/', 1));
    codings.push_back({Normalized(sides.front()), Normalized(sides.back())});
  }
  if (codings.size() > options.layers.size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("kv_types has ", codings.size(), " entries, but only ",
                     options.layers.size(), " layers have a KV cache"));
  }
  return std::make_unique<Fixed>(options.geometry, std::move(codings));
}

}  // namespace kvtide::eviction
