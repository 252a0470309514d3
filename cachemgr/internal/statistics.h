// What attention finds goes to the windows' entries, and to the policy. From a
// device it arrives late, but is all taken in before the policy routes, so
// lateness changes no decision.

#ifndef KVTIDE_CACHEMGR_INTERNAL_STATISTICS_H_
#define KVTIDE_CACHEMGR_INTERNAL_STATISTICS_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "cachemgr/internal/head_windows.h"
#include "cachemgr/internal/sequence.h"
#include "kernels/attention.h"

namespace kvtide::internal {

// The windows that became full while a layer grew from `start` tokens to `end`.
struct Filled {
  int layer = 0;
  int64_t start = 0;
  int64_t end = 0;
  std::vector<kernels::WindowMoments> moments;  // [heads, windows]
};

// Has the back end measure the windows that a step fills, once they are listed.
void MeasureFilled(Sequence& sequence, const Incoming& incoming);

// What the host's kernels have reported of a step, by KV head.
void ObserveReports(Sequence& sequence, const Incoming& incoming,
                    std::span<const kernels::HeadReport> reports);
void ObserveTotals(Sequence& sequence, int layer, int head, int64_t queries,
                   const kernels::HeadTotals& totals);
void ObserveMoments(Sequence& sequence, const Filled& filled);

// It never waits.
void ObserveArrived(Sequence& sequence);
// It waits for a device if need be, and gives the sequence's status.
absl::Status ObserveAll(Sequence& sequence);

// Before truncating to `tokens`: scales each window's record to the queries
// that will remain, since policies take its mean over those.
void ForgetQueries(Sequence& sequence, int64_t tokens);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_STATISTICS_H_
