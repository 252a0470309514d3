// The arithmetic of the budget: what a call will need, worked out before
// anything changes.

#ifndef KVTIDE_CACHEMGR_INTERNAL_BUDGET_H_
#define KVTIDE_CACHEMGR_INTERNAL_BUDGET_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cachemgr/internal/page_table.h"
#include "cachemgr/internal/pins.h"

namespace kvtide::internal {

// The memory that a call needs, as two bounds of which either will do. The
// second is the lower when most pages are shared, as freeing those gives none.
struct Room {
  int64_t total_bytes = 0;    // The most that the sequence is charged.
  int64_t written_bytes = 0;  // The cost of all the pages that it writes.
};

struct StepBudget {
  Room room;
  // Whether sliding layers are to keep what undoing the step would need: it has
  // other layers to come, and there is room.
  bool keeps_undo = true;
};

// For growing `layer` to `tokens`; an error if that cannot fit the budget.
absl::StatusOr<StepBudget> BudgetStep(const PageTable& table,
                                      int64_t budget_bytes, int layer,
                                      int64_t tokens);

// What the policy must free now that `layer` has grown. If anything, that
// includes room for the recent windows of the layers still to come, so that
// decoding routes once a window and not once a layer.
int64_t Shortfall(const PageTable& table, int64_t budget_bytes, int layer);

// For a change that leaves the table charged `charge_bytes` until the policy
// makes room, and that itself writes `written_bytes`.
Room RoomToRefit(const PageTable& table, int64_t budget_bytes,
                 int64_t charge_bytes, int64_t written_bytes);

// The least budget that could hold the table with these pins, if no layer had
// more than `most_tokens`.
int64_t LeastBudget(const PageTable& table, Pins pins, int64_t most_tokens);

// No step's total is more on the way to `tokens`, if nothing is pinned.
absl::StatusOr<int64_t> MostRoom(const Layout& layout, int64_t budget_bytes,
                                 int64_t tokens);

// `what` needs `bytes`, which is over the budget.
absl::Status OverBudget(int64_t budget_bytes, absl::string_view what,
                        int64_t bytes, absl::string_view remedy);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_BUDGET_H_
