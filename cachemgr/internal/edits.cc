#include "cachemgr/internal/edits.h"

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/status_macros.h"
#include "cachemgr/internal/backing/transfers.h"
#include "cachemgr/internal/budget.h"
#include "cachemgr/internal/checks.h"
#include "cachemgr/internal/fork.h"
#include "cachemgr/internal/mover.h"
#include "cachemgr/internal/pins.h"
#include "cachemgr/internal/room.h"
#include "cachemgr/internal/routing.h"
#include "cachemgr/internal/sliding.h"
#include "cachemgr/internal/statistics.h"

namespace kvtide::internal {
namespace {

using eviction::Accounting;
using eviction::kCold;
using eviction::kHot;
using eviction::Move;
using eviction::Window;

// The moves to `rung` of the windows in `range` that are on another, and that
// `wanted` picks.
std::vector<Move> MovesTo(
    eviction::Rung rung, const PageTable& table, WindowRange range,
    absl::FunctionRef<bool(const WindowId&, const Window&)> wanted) {
  std::vector<Move> moves;
  for (int l = 0; l < std::ssize(table.layers()); ++l) {
    for (int h = 0; h < std::ssize(table.layers()[l].heads); ++h) {
      const HeadTable& head = table.head(l, h);
      const int end = head.SlotOf(range.end);
      for (int slot = head.SlotOf(range.first); slot < end; ++slot) {
        const Window& window = head.windows[slot];
        if (window.rung != rung && wanted({l, h, window.index}, window))
          moves.push_back({l, h, slot, rung});
      }
    }
  }
  return moves;
}

bool Any(const WindowId& /*id*/, const Window& /*window*/) { return true; }

// What an edit does to the charge, and what it writes.
struct Cost {
  void Add(const PageTable& table, std::span<const Move> moves) {
    for (const Move& move : moves) {
      const auto& bytes = table.layout().layers[move.layer].rung_bytes;
      const int64_t after = move.rung == kCold ? 0 : bytes[move.rung];
      growth_bytes += after - bytes[table.window(move).rung];
      written_bytes += after;
    }
  }

  void Add(const Layout& layout, std::span<const WindowId> restored) {
    growth_bytes += RestoredBytes(layout, restored);
    written_bytes += RestoredBytes(layout, restored);
  }

  int64_t growth_bytes = 0;
  int64_t written_bytes = 0;
};

// The last part of an edit that can fail. `least_bytes` is what LeastBudget
// gives for it; the texts are for OverBudget. Gives the staging buffer.
absl::StatusOr<PoolState::Scratch> Prepare(
    Sequence& sequence, const Limits& limits, const Cost& cost,
    int64_t least_bytes, absl::string_view what, absl::string_view remedy) {
  const int64_t budget_bytes = limits.budget_bytes;
  const int64_t charge = sequence.table.charged_bytes() + cost.growth_bytes;
  if (sequence.layout->accounting == Accounting::kKeepsAll) {
    least_bytes = std::max(least_bytes, charge);
  }
  if (least_bytes > budget_bytes)
    return OverBudget(budget_bytes, what, least_bytes, remedy);
  KVTIDE_RETURN_IF_ERROR(ObserveAll(sequence));
  KVTIDE_ASSIGN_OR_RETURN(
      auto staging, sequence.pool.BorrowScratch(sequence.limits.staging_bytes));
  KVTIDE_RETURN_IF_ERROR(SecureRoom(
      sequence,
      RoomToRefit(sequence.table, budget_bytes, charge, cost.written_bytes)));
  return staging;
}

// Has the policy make room, if it is one that does, for the charge to grow by
// `bytes` within the budget.
void MakeRoom(Sequence& sequence, int64_t bytes, std::byte* staging) {
  const int64_t shortfall =
      sequence.table.charged_bytes() + bytes - sequence.limits.budget_bytes;
  if (shortfall > 0 && sequence.layout->accounting == Accounting::kMakesRoom) {
    Route(sequence, {.shortfall_bytes = shortfall}, nullptr, staging);
  }
}

// The table's windows are listed twice, because routing changes slots.
void Promote(Sequence& sequence, absl::FunctionRef<std::vector<Move>()> list,
             std::span<const WindowId> indexed, std::byte* staging) {
  Cost cost;
  cost.Add(sequence.table, list());
  cost.Add(*sequence.layout, indexed);
  MakeRoom(sequence, cost.growth_bytes, staging);
  ApplyMoves(sequence, list(), staging);
  for (const WindowId& id : indexed) Restore(sequence, id);
}

// For a policy that moves windows by a rule for each layer, and not for room.
void RouteEachLayer(Sequence& sequence, std::byte* staging) {
  for (int l = 0; l < std::ssize(sequence.table.layers()); ++l) {
    Route(sequence, {.layer = l}, nullptr, staging);
  }
}

// A window that will take other tokens has no use for its kept codes or its
// exact page.
void DropOtherForms(Sequence& sequence, int32_t index) {
  for (int l = 0; l < std::ssize(sequence.layout->layers); ++l) {
    for (int h = 0; h < sequence.layout->layers[l].kv_heads; ++h) {
      DropKeptCodes(sequence, {l, h, index});
      sequence.exact.Drop({l, h, index});
    }
  }
  Compact(sequence);
}

absl::StatusOr<WindowRange> WindowsOf(const Sequence& sequence, int64_t start,
                                      int64_t end) {
  KVTIDE_RETURN_IF_ERROR(sequence.status());
  KVTIDE_RETURN_IF_ERROR(CheckRange("the pin's start", start, 0, kMaxTokens));
  KVTIDE_RETURN_IF_ERROR(CheckRange("the pin's end", end, start, kMaxTokens));
  if (start == end) return WindowRange();
  const eviction::Geometry& geometry = sequence.layout->geometry;
  return WindowRange{geometry.FullWindows(start), geometry.Windows(end)};
}

}  // namespace

absl::Status Truncate(Sequence& sequence, int64_t tokens) {
  PageTable& table = sequence.table;
  const Layout& layout = *sequence.layout;
  KVTIDE_RETURN_IF_ERROR(
      CheckRange("the new length", tokens, 0, table.MostTokens()));
  KVTIDE_RETURN_IF_ERROR(CheckReach(table, tokens));

  const int32_t open = layout.geometry.FullWindows(tokens);
  const auto is_gone = [&](const WindowId& /*id*/, const Window& window) {
    return layout.geometry.Start(window.index) + window.skipped >= tokens;
  };
  const std::vector<Move> deletions =
      MovesTo(kCold, table, {open, INT32_MAX}, is_gone);
  // The window that is cut takes tokens again, so it must be hot. The other
  // recent ones become so if their bits can be had back.
  const auto reheated = [&] {
    return MovesTo(kHot, table,
                   {layout.new_policy->FirstRecent(tokens), open + 1},
                   [&](const WindowId& id, const Window& window) {
                     return !is_gone(id, window) &&
                            table.layers()[id.layer].tokens >= tokens &&
                            (id.index == open || sequence.exact.Has(id));
                   });
  };
  const WindowIndex& index = sequence.exact.index();
  const int32_t end = layout.geometry.Windows(tokens);
  const std::vector<WindowId> indexed =
      index.List({layout.new_policy->FirstRecent(tokens), end});
  Cost cost;
  cost.Add(layout, indexed);
  cost.Add(table, deletions);
  cost.Add(table, reheated());
  if (sequence.memory->shared()) {
    cost.written_bytes +=
        OpenPageBytes(layout, std::min(tokens, table.FewestTokens()));
  }
  // A pinned window that was cold is to come again.
  const bool keeps_all = layout.accounting == Accounting::kKeepsAll;
  KVTIDE_ASSIGN_OR_RETURN(
      const auto staging,
      Prepare(sequence, sequence.limits, cost,
              keeps_all ? 0 : LeastBudget(table, table.pins(), tokens),
              "at that length", "raise budget or unpin some tokens"));

  const bool deep = tokens < table.Sealed();
  ForgetQueries(sequence, tokens);
  ApplyMoves(sequence, deletions, staging.get());
  for (const WindowId& id : index.List({end, INT32_MAX}))
    sequence.exact.Drop(id);
  table.Shorten(tokens);
  Promote(sequence, reheated, indexed, staging.get());
  DropOtherForms(sequence, open);
  UnshareOpenPages(sequence);
  if (deep) Shrink(sequence);
  ReleaseRoom(sequence);
  return sequence.status();
}

absl::Status Pin(Sequence& sequence, int64_t start, int64_t end) {
  KVTIDE_ASSIGN_OR_RETURN(const WindowRange range,
                          WindowsOf(sequence, start, end));
  if (range.first == range.end) return absl::OkStatus();
  PageTable& table = sequence.table;
  std::vector<WindowRange> pins = WithPin(table.pins(), range);
  const auto promotions = [&] { return MovesTo(kHot, table, range, Any); };
  Cost cost = {PinBytes(pins) - PinBytes(table.pins())};
  cost.Add(table, promotions());
  const std::vector<WindowId> indexed = sequence.exact.index().List(range);
  cost.Add(*sequence.layout, indexed);
  KVTIDE_ASSIGN_OR_RETURN(
      const auto staging,
      Prepare(sequence, sequence.limits, cost,
              LeastBudget(table, pins, kMaxTokens) +
                  RestoredBytes(*sequence.layout, indexed),
              "with this pin", "raise budget or pin fewer tokens"));

  table.SetPins(std::move(pins));
  Promote(sequence, promotions, indexed, staging.get());
  ReleaseRoom(sequence);
  return sequence.status();
}

absl::Status Unpin(Sequence& sequence, int64_t start, int64_t end) {
  KVTIDE_ASSIGN_OR_RETURN(const WindowRange range,
                          WindowsOf(sequence, start, end));
  PageTable& table = sequence.table;
  if (CountPinned(table.pins(), range) == 0) return absl::OkStatus();
  std::vector<WindowRange> pins = WithoutPin(table.pins(), range);
  // A policy that never makes room codes the older ones at once.
  const bool keeps_all = sequence.layout->accounting == Accounting::kKeepsAll;
  Cost cost = {PinBytes(pins) - PinBytes(table.pins())};
  cost.Add(table, MovesTo(kHot + 1, table, range,
                          [&](const WindowId& id, const Window& /*window*/) {
                            return keeps_all &&
                                   id.index <
                                       sequence.policy->FirstRecent(
                                           table.layers()[id.layer].tokens);
                          }));
  KVTIDE_ASSIGN_OR_RETURN(
      const auto staging,
      Prepare(sequence, sequence.limits, cost,
              keeps_all ? 0 : LeastBudget(table, pins, kMaxTokens),
              "with this pin split", "raise budget or unpin more tokens"));

  table.SetPins(std::move(pins));
  MakeRoom(sequence, 0, staging.get());
  if (keeps_all) RouteEachLayer(sequence, staging.get());
  ReleaseRoom(sequence);
  return sequence.status();
}

absl::Status SetLimits(Sequence& sequence, const Limits& limits) {
  PageTable& table = sequence.table;
  const bool lowers = limits.budget_bytes < sequence.limits.budget_bytes;
  const bool has_slots = !sequence.layout->hard_budget();
  Cost cost;
  // With fewer slots, any window may be coded, and any other promoted.
  if (has_slots && lowers) {
    cost.Add(table, MovesTo(kHot, table, {0, INT32_MAX}, Any));
    cost.Add(table, MovesTo(kHot + 1, table, {0, INT32_MAX}, Any));
    cost.growth_bytes = 2 * cost.written_bytes;
  }
  KVTIDE_ASSIGN_OR_RETURN(
      const auto staging,
      Prepare(sequence, limits, cost,
              lowers ? LeastBudget(table, table.pins(), kMaxTokens) : 0,
              "for the tokens that it must keep",
              "give a larger budget, or unpin or truncate first"));

  sequence.limits = limits;
  sequence.policy->SetBudget(limits.budget_bytes);
  MakeRoom(sequence, 0, staging.get());
  if (has_slots && lowers) RouteEachLayer(sequence, staging.get());
  sequence.exact.RaiseLimits(limits);
  if (lowers) {
    Shrink(sequence);
    table.ForgetPeak();
  }
  ReleaseRoom(sequence);
  return sequence.status();
}

}  // namespace kvtide::internal
