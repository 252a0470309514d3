#include "cachemgr/internal/budget.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "cachemgr/internal/sliding.h"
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
// the way to every layer having at least `tokens`, if sliding layers also keep
// what they have of the first `undo_windows`.
int64_t ChargeKeepingAll(const PageTable& table, Pins pins, int64_t tokens,
                         int32_t undo_windows = 0) {
  const Layout& layout = table.layout();
  int64_t charge = layout.fixed_bytes + PinBytes(pins);
  for (int l = 0; l < std::ssize(layout.layers); ++l) {
    const LayerLayout& layer = layout.layers[l];
    const int64_t coded = layer.rung_bytes.back();
    const int64_t hot = std::max(layer.rung_bytes[kHot], coded);
    const auto charge_at = [&](int64_t length) {
      const auto charge_of = [&](int32_t first, int32_t end) {
        end = std::max(first, end);
        const int32_t recent =
            std::clamp(layout.new_policy->FirstRecent(length), first, end);
        const int64_t pinned = CountPinned(pins, {first, recent});
        return (recent - first - pinned) * coded +
               (end - recent + pinned) * hot;
      };
      const int32_t reachable = FirstReachable(table, l, length);
      return charge_of(table.layers()[l].slid_windows,
                       std::min(undo_windows, reachable)) +
             charge_of(reachable, layout.geometry.Windows(length));
    };
    const int64_t now = table.layers()[l].tokens;
    charge += layer.kv_heads *
              std::max(charge_at(now), charge_at(std::max(now, tokens)));
  }
  return charge;
}

// Whether `layer` is the only one that is so short, so that growing it ends a
// step.
bool EndsAStep(const PageTable& table, int layer) {
  const int64_t tokens = table.layers()[layer].tokens;
  return std::ranges::count_if(table.layers(), [&](const LayerTable& other) {
           return other.tokens <= tokens;
         }) == 1;
}

// For a policy that makes room: the charge of all that it may not move. Pinned
// windows count from now on if they are living or still to come.
int64_t ChargeUnmovable(const PageTable& table, Pins pins,
                        int64_t most_tokens) {
  const Layout& layout = table.layout();
  int64_t charge = layout.minimum_bytes + PinBytes(pins);
  for (int l = 0; l < std::ssize(layout.layers) && !pins.empty(); ++l) {
    const LayerTable& layer = table.layers()[l];
    const int32_t full =
        layout.geometry.FullWindows(std::min(layer.tokens, most_tokens));
    for (const HeadTable& head : layer.heads) {
      int64_t pinned = CountPinned(pins, {full, INT32_MAX});
      for (const WindowRange& pin : pins) {
        pinned += head.SlotOf(std::min(pin.end, full)) -
                  head.SlotOf(std::min(pin.first, full));
      }
      charge += pinned * layout.layers[l].rung_bytes[kHot];
    }
  }
  return charge;
}

// The charge of the windows that growing a layer to `tokens` would list.
int64_t ChargeOfNew(const PageTable& table, int layer, int64_t tokens) {
  if (!table.MayBegin(layer, tokens)) return 0;
  const LayerLayout& costs = table.layout().layers[layer];
  int64_t windows = 0;
  for (int h = 0; h < costs.kv_heads; ++h) {
    const auto [first, end] = table.Begun(layer, h, tokens);
    windows += end - first;
  }
  return windows * costs.rung_bytes[kHot];
}

// That of the recent windows that the other layers will add.
int64_t ChargeOfLayersToCome(const PageTable& table, int layer,
                             int64_t tokens) {
  const Layout& layout = table.layout();
  int64_t charge = 0;
  for (int l = 0; l < std::ssize(layout.layers); ++l) {
    const int64_t now = table.layers()[l].tokens;
    if (l == layer || now >= tokens) continue;
    const int64_t growth =
        RecentWindowsAt(layout, tokens) - RecentWindowsAt(layout, now);
    charge += std::max<int64_t>(0, growth) * layout.layers[l].kv_heads *
              layout.layers[l].rung_bytes[kHot];
  }
  return charge;
}

// The most that a policy writes in making room; see Policy::Route.
int64_t WrittenToFree(const Layout& layout, int64_t shortfall_bytes) {
  if (shortfall_bytes <= 0) return 0;
  int64_t window = 0;
  for (const LayerLayout& layer : layout.layers) {
    window = std::max(window, layer.rung_bytes[kHot]);
  }
  const auto freed = static_cast<double>(shortfall_bytes + 2 * window);
  const double ratio = layout.most_written_for_freed;
  // With a store, as much again may be restored from its index, and all of that
  // again promoted.
  return std::llround(freed *
                      (layout.options.backing.empty() ? ratio : 6 * ratio + 3));
}

// With no hard budget: the most that routing can write in a layer, if every
// window were to go hot and keep its codes too.
int64_t WrittenToPromote(const PageTable& table, int layer, int64_t new_bytes) {
  const LayerLayout& costs = table.layout().layers[layer];
  const int64_t windows =
      costs.kv_heads * std::ssize(table.head(layer, 0).windows) +
      new_bytes / costs.rung_bytes[kHot];
  return windows * (costs.rung_bytes[kHot] + costs.rung_bytes.back());
}

absl::Status CannotKeepAll(const Layout& layout, int64_t budget_bytes,
                           int64_t tokens, int64_t charge) {
  return absl::ResourceExhaustedError(
      absl::StrCat("budget is ", FormatBytes(budget_bytes), ", but ", tokens,
                   " tokens need ", charge, " bytes (", FormatBytes(charge),
                   ") and the ", layout.options.policy,
                   " policy never deletes; raise budget, choose "
                   "narrower kv_types or use the adaptive policy"));
}

absl::StatusOr<StepBudget> BudgetKeepingAll(const PageTable& table,
                                            int64_t budget_bytes, int layer,
                                            int64_t tokens, int64_t new_bytes) {
  const Layout& layout = table.layout();
  // Counting every layer makes the first layer of a token the one that fails.
  const int64_t charge = ChargeKeepingAll(table, table.pins(), tokens);
  if (charge > budget_bytes)
    return CannotKeepAll(layout, budget_bytes, tokens, charge);
  const int64_t with_undo =
      ChargeKeepingAll(table, table.pins(), tokens,
                       layout.geometry.Windows(table.FewestTokens()));
  const int64_t aged =
      layout.new_policy->FirstRecent(tokens) -
      layout.new_policy->FirstRecent(table.layers()[layer].tokens);
  return StepBudget{
      .room = {std::min(with_undo, budget_bytes),
               new_bytes + aged * layout.layers[layer].DearestWindows()},
      .keeps_undo = with_undo <= budget_bytes};
}

}  // namespace

absl::StatusOr<StepBudget> BudgetStep(const PageTable& table,
                                      int64_t budget_bytes, int layer,
                                      int64_t tokens) {
  const Layout& layout = table.layout();
  const int64_t new_bytes = ChargeOfNew(table, layer, tokens);
  const int64_t charge = table.charged_bytes() + new_bytes;
  absl::StatusOr<StepBudget> step = StepBudget();
  switch (layout.accounting) {
    case Accounting::kMakesRoom:
      step->room = {std::min(charge, budget_bytes), new_bytes};
      if (charge <= budget_bytes) break;
      step->room.written_bytes +=
          WrittenToFree(layout, charge - budget_bytes +
                                    ChargeOfLayersToCome(table, layer, tokens));
      break;
    case Accounting::kSlots:
      step->room.written_bytes = WrittenToPromote(table, layer, new_bytes);
      step->room.total_bytes = table.charged_bytes() + step->room.written_bytes;
      break;
    case Accounting::kKeepsAll:
      step = BudgetKeepingAll(table, budget_bytes, layer, tokens, new_bytes);
      if (!step.ok()) return step;
  }
  step->keeps_undo = step->keeps_undo && !EndsAStep(table, layer);
  if (table.layers()[layer].tokens < layout.geometry.sink_tokens) {
    step->room.written_bytes += layout.fixed_bytes;
  }
  return step;
}

int64_t Shortfall(const PageTable& table, int64_t budget_bytes, int layer) {
  const int64_t excess = table.charged_bytes() - budget_bytes;
  if (table.layout().accounting != Accounting::kMakesRoom || excess <= 0)
    return 0;
  return excess +
         ChargeOfLayersToCome(table, layer, table.layers()[layer].tokens);
}

Room RoomToRefit(const PageTable& table, int64_t budget_bytes,
                 int64_t charge_bytes, int64_t written_bytes) {
  const Layout& layout = table.layout();
  const int64_t total = layout.hard_budget()
                            ? std::min(charge_bytes, budget_bytes)
                            : charge_bytes;
  if (layout.accounting == Accounting::kMakesRoom) {
    written_bytes += WrittenToFree(layout, charge_bytes - budget_bytes);
  }
  return {std::max(total, table.charged_bytes()), written_bytes};
}

int64_t LeastBudget(const PageTable& table, Pins pins, int64_t most_tokens) {
  return table.layout().accounting == Accounting::kKeepsAll
             ? ChargeKeepingAll(table, pins, 0)
             : ChargeUnmovable(table, pins, most_tokens);
}

absl::StatusOr<int64_t> MostRoom(const Layout& layout, int64_t budget_bytes,
                                 int64_t tokens) {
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
    charge += hot * layer.DearestWindows() +
              (windows - hot) * layer.kv_heads * layer.rung_bytes.back();
  }
  if (keeps_all && charge > budget_bytes)
    return CannotKeepAll(layout, budget_bytes, tokens, charge);
  return std::min(charge, budget_bytes);
}

absl::Status OverBudget(int64_t budget_bytes, absl::string_view what,
                        int64_t bytes, absl::string_view remedy) {
  return absl::ResourceExhaustedError(
      absl::StrCat("budget is ", FormatBytes(budget_bytes), ", but ", what,
                   " the cache needs ", bytes, " bytes (", FormatBytes(bytes),
                   "); ", remedy));
}

}  // namespace kvtide::internal
