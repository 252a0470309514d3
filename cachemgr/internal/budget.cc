#include "cachemgr/internal/budget.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "cachemgr/size.h"

namespace kvtide::internal {
namespace {

using eviction::Accounting;
using eviction::kHot;

int64_t RecentWindowsAt(const Layout& layout, int64_t tokens) {
  return layout.geometry.Windows(tokens) -
         layout.new_policy->FirstRecent(tokens);
}

// For a policy that keeps every window: the most that the cache is charged on
// the way to every layer having at least `tokens`.
int64_t ChargeKeepingAll(const PageStore& pages, Pins pins, int64_t tokens) {
  const Layout& layout = pages.layout();
  int64_t charge = layout.fixed_bytes + PinBytes(pins);
  for (int l = 0; l < std::ssize(layout.layers); ++l) {
    const LayerLayout& layer = layout.layers[l];
    const int64_t coded = layer.rung_bytes.back();
    const int64_t hot = std::max(layer.rung_bytes[kHot], coded);
    const auto charge_at = [&](int64_t length) {
      const int32_t first = FirstReachable(pages, l, length);
      const int32_t end = layout.geometry.Windows(length);
      const int32_t recent = std::clamp(layout.new_policy->FirstRecent(length),
                                        first, std::max(first, end));
      const int64_t pinned = CountPinned(pins, {first, recent});
      return (recent - first - pinned) * coded + (end - recent + pinned) * hot;
    };
    const int64_t now = pages.table().layers[l].tokens;
    charge += layer.kv_heads *
              std::max(charge_at(now), charge_at(std::max(now, tokens)));
  }
  return charge;
}

// For a policy that makes room: the charge of all that it may not move. Pinned
// windows count from now on if they are living or still to come.
int64_t ChargeUnmovable(const PageStore& pages, Pins pins) {
  const Layout& layout = pages.layout();
  int64_t charge = layout.minimum_bytes + PinBytes(pins);
  for (int l = 0; l < std::ssize(layout.layers); ++l) {
    const LayerTable& layer = pages.table().layers[l];
    const int32_t seen = layout.geometry.Windows(layer.tokens);
    for (const HeadTable& head : layer.heads) {
      int64_t pinned = CountPinned(pins, {seen, INT32_MAX});
      for (const WindowRange& pin : pins) {
        pinned += head.SlotOf(pin.end) - head.SlotOf(pin.first);
      }
      charge += pinned * layout.layers[l].rung_bytes[kHot];
    }
  }
  return charge;
}

// With no hard budget: the most that routing can add to a layer's charge, if
// every window were hot and kept its codes too.
int64_t PromotionRoom(const PageStore& pages, int layer,
                      int64_t added_windows) {
  const LayerLayout& layout = pages.layout().layers[layer];
  const int64_t windows =
      std::ssize(pages.table().layers[layer].heads.front().windows);
  return layout.kv_heads * (windows + added_windows) *
         (layout.rung_bytes[kHot] + layout.rung_bytes.back());
}

absl::Status CannotKeepAll(const Layout& layout, int64_t tokens,
                           int64_t charge) {
  return absl::ResourceExhaustedError(
      absl::StrCat("budget is ", FormatBytes(layout.budget_bytes), ", but ",
                   tokens, " tokens need ", charge, " bytes (",
                   FormatBytes(charge), ") and the ", layout.options.policy,
                   " policy never deletes; raise budget, choose "
                   "narrower kv_types or use the adaptive policy"));
}

}  // namespace

int64_t SealedAt(const PageStore& pages, int layer, int64_t tokens) {
  const Layout& layout = pages.layout();
  const int32_t recent = layout.new_policy->FirstRecent(tokens);
  return std::max({pages.table().layers[layer].sealed,
                   tokens - layout.geometry.recent_tokens,
                   recent > 0 ? layout.geometry.Start(recent) : 0});
}

int32_t FirstReachable(const PageStore& pages, int layer, int64_t tokens) {
  const Layout& layout = pages.layout();
  return layout.geometry.FullWindows(
      layout.layers[layer].spec.FirstVisible(SealedAt(pages, layer, tokens)));
}

absl::StatusOr<int64_t> RoomForStep(const PageStore& pages, int layer,
                                    int64_t tokens) {
  const Layout& layout = pages.layout();
  const LayerLayout& costs = layout.layers[layer];
  const int64_t before = pages.table().layers[layer].tokens;
  const int64_t added =
      layout.geometry.Windows(tokens) - layout.geometry.Windows(before);
  switch (layout.accounting) {
    case Accounting::kMakesRoom:
      return std::min(layout.budget_bytes,
                      pages.charged_bytes() +
                          added * costs.kv_heads * costs.rung_bytes[kHot]);
    case Accounting::kSlots:
      return pages.charged_bytes() + PromotionRoom(pages, layer, added);
    case Accounting::kKeepsAll:
      break;
  }
  // Counting every layer makes the first layer of a token the one that fails.
  const int64_t charge = ChargeKeepingAll(pages, pages.table().pins, tokens);
  if (charge <= layout.budget_bytes) return charge;
  return CannotKeepAll(layout, tokens, charge);
}

absl::StatusOr<int64_t> MostRoom(const Layout& layout, int64_t tokens) {
  if (!layout.hard_budget()) {
    return absl::FailedPreconditionError(
        absl::StrCat("the ", layout.options.policy,
                     " policy can pass its budget; use another"));
  }
  const bool keeps_all = layout.accounting == Accounting::kKeepsAll;
  const int64_t windows = layout.geometry.Windows(tokens);
  const int64_t hot =
      keeps_all
          ? std::min<int64_t>(windows, layout.geometry.RecentWindows() + 1)
          : windows;
  int64_t charge = layout.fixed_bytes;
  for (const LayerLayout& layer : layout.layers) {
    const int64_t coded = layer.rung_bytes.back();
    charge += layer.kv_heads * (hot * std::max(layer.rung_bytes[kHot], coded) +
                                (windows - hot) * coded);
  }
  if (keeps_all && charge > layout.budget_bytes)
    return CannotKeepAll(layout, tokens, charge);
  return std::min(charge, layout.budget_bytes);
}

absl::StatusOr<int64_t> RoomForPins(const PageStore& pages, Pins pins) {
  const Layout& layout = pages.layout();
  int64_t room = pages.charged_bytes() + PinBytes(pins);
  for (int l = 0; l < std::ssize(layout.layers); ++l) {
    const int32_t seen =
        layout.geometry.Windows(pages.table().layers[l].tokens);
    room += CountPinned(pins, {0, seen}) * layout.layers[l].kv_heads *
            layout.layers[l].rung_bytes[kHot];
  }
  const int64_t needed = layout.accounting == Accounting::kKeepsAll
                             ? ChargeKeepingAll(pages, pins, 0)
                             : ChargeUnmovable(pages, pins);
  if (needed > layout.budget_bytes) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "budget is ", FormatBytes(layout.budget_bytes),
        ", but with this pin the cache needs ", needed, " bytes (",
        FormatBytes(needed), "); raise budget or pin fewer tokens"));
  }
  return layout.hard_budget() ? std::min(room, layout.budget_bytes) : room;
}

int64_t Shortfall(const PageStore& pages, int64_t tokens) {
  const Layout& layout = pages.layout();
  int64_t shortfall = pages.charged_bytes() - layout.budget_bytes;
  if (layout.accounting != Accounting::kMakesRoom || shortfall <= 0) return 0;
  for (int l = 0; l < std::ssize(layout.layers); ++l) {
    const int64_t now = pages.table().layers[l].tokens;
    if (now >= tokens) continue;
    const int64_t growth =
        RecentWindowsAt(layout, tokens) - RecentWindowsAt(layout, now);
    shortfall += std::max<int64_t>(0, growth) * layout.layers[l].kv_heads *
                 layout.layers[l].rung_bytes[kHot];
  }
  return shortfall;
}

}  // namespace kvtide::internal
