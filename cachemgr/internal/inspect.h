// Read-only accounts of a sequence; see Cache for what each gives.

#ifndef KVTIDE_CACHEMGR_INTERNAL_INSPECT_H_
#define KVTIDE_CACHEMGR_INTERNAL_INSPECT_H_

#include <vector>

#include "absl/status/statusor.h"
#include "cachemgr/internal/sequence.h"
#include "cachemgr/stats.h"

namespace kvtide::internal {

CacheStats CollectStats(const Sequence& sequence);

// For these two, the statistics must be up to date.
std::vector<TierSpan> ListTiers(const Sequence& sequence, int layer, int head);
absl::StatusOr<KeptRows> ReadRows(Sequence& sequence, int layer, int head);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_INSPECT_H_
