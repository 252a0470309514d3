// Read-only accounts of a sequence; see Cache for what each gives.

#ifndef KVTIDE_CACHEMGR_INTERNAL_INSPECT_H_
#define KVTIDE_CACHEMGR_INTERNAL_INSPECT_H_

#include <vector>

#include "absl/status/statusor.h"
#include "cachemgr/internal/page_store.h"
#include "cachemgr/internal/pool_state.h"
#include "cachemgr/stats.h"
#include "kernels/backend.h"

namespace kvtide::internal {

CacheStats CollectStats(const PageStore& pages, const PoolState& pool);

std::vector<TierSpan> ListTiers(const PageStore& pages, int layer, int head);

absl::StatusOr<KeptRows> ReadRows(const PageStore& pages,
                                  kernels::Backend& backend, int layer,
                                  int head);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_INSPECT_H_
