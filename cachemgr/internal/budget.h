// The arithmetic of the budget: what a step or a pin will need, worked out
// before anything changes.

#ifndef KVTIDE_CACHEMGR_INTERNAL_BUDGET_H_
#define KVTIDE_CACHEMGR_INTERNAL_BUDGET_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "cachemgr/internal/page_store.h"
#include "cachemgr/internal/pins.h"

namespace kvtide::internal {

// The least length that truncation can reach once `layer` has `tokens`.
int64_t SealedAt(const PageStore& pages, int layer, int64_t tokens);

// The windows before this one have slid out of the reach of every query that
// `layer` can still see, once it has `tokens`.
int32_t FirstReachable(const PageStore& pages, int layer, int64_t tokens);

// The charge to reserve for growing `layer` to `tokens`, or for setting `pins`;
// or an error if that cannot fit the budget.
absl::StatusOr<int64_t> RoomForStep(const PageStore& pages, int layer,
                                    int64_t tokens);
absl::StatusOr<int64_t> RoomForPins(const PageStore& pages, Pins pins);

// What a policy must free now that a layer has grown to `tokens`. If anything,
// that includes room for the recent windows of the layers still to come, so
// that decoding routes once a window and not once a layer.
int64_t Shortfall(const PageStore& pages, int64_t tokens);

// No RoomForStep gives more on the way to `tokens`, if nothing is pinned.
absl::StatusOr<int64_t> MostRoom(const Layout& layout, int64_t tokens);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_BUDGET_H_
