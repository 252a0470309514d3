// A sequence's table, policy and pages, in and out of a snapshot.

#ifndef KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_STATE_H_
#define KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_STATE_H_

#include "absl/status/status.h"
#include "cachemgr/internal/page_store.h"
#include "cachemgr/internal/snapshot_format.h"
#include "eviction/policy.h"
#include "kernels/backend.h"

namespace kvtide::internal {

// The statistics must be up to date.
void WriteState(PageStore& pages, eviction::Policy& policy,
                kernels::Backend& backend, SnapshotWriter& writer);

// Fills a new store and policy. A checksum is no proof of good faith, so this
// checks all that the manager relies on.
absl::Status ReadState(SnapshotReader& reader, kernels::Backend& backend,
                       PageStore& pages, eviction::Policy& policy);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_STATE_H_
