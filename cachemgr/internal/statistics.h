// What attention finds goes to the windows' entries, and to the policy. It may
// arrive late, but is all taken in before the policy routes, so lateness
// changes no decision.

#ifndef KVTIDE_CACHEMGR_INTERNAL_STATISTICS_H_
#define KVTIDE_CACHEMGR_INTERNAL_STATISTICS_H_

#include <algorithm>
#include <cstdint>

#include "absl/status/status.h"
#include "cachemgr/internal/head_windows.h"
#include "cachemgr/internal/sequence.h"
#include "kernels/reports.h"

namespace kvtide::internal {

// Whether each of so many queries gave a window most of a head's attention.
inline bool IsMostOfAHead(const kernels::WindowMass& drawn, int64_t queries) {
  return std::min(drawn.peak, drawn.mass / static_cast<float>(queries)) > 0.5F;
}

// Has the back end measure the windows that a step fills, once they are listed.
void MeasureFilled(Sequence& sequence, const Incoming& incoming);

// If a report shows numbers that the cache refuses, the sequence fails.
void Observe(Sequence& sequence, const kernels::LayerReport& report);
// It never waits.
void ObserveArrived(Sequence& sequence);
// It waits for a device if need be, and gives the sequence's status.
absl::Status ObserveAll(Sequence& sequence);

// Before truncating to `tokens`: scales each window's record to the queries
// that will remain, since policies take its mean over those.
void ForgetQueries(Sequence& sequence, int64_t tokens);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_STATISTICS_H_
