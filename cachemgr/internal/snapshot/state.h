// All of a snapshot that follows its header: a sequence's table, policy and
// pages.

#ifndef KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_STATE_H_
#define KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_STATE_H_

#include "absl/status/status.h"
#include "cachemgr/internal/sequence.h"
#include "cachemgr/internal/snapshot/stream.h"

namespace kvtide::internal {

// The statistics must be up to date.
void WriteState(Sequence& sequence, SnapshotWriter& writer);

// Fills a new sequence, which is of no use if this fails.
absl::Status ReadState(SnapshotReader& reader, Sequence& sequence);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_STATE_H_
