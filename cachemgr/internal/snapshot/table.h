// A page table and a policy's state in the current version. Rungs, statistics
// and the policy's numbers are named. A reader passes over a statistic or a
// number that it does not know, and one that is missing stays as in a new
// sequence.

#ifndef KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_TABLE_H_
#define KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_TABLE_H_

#include "cachemgr/internal/layout.h"
#include "cachemgr/internal/page_table.h"
#include "cachemgr/internal/snapshot/saved_table.h"
#include "cachemgr/internal/snapshot/stream.h"
#include "eviction/policy.h"

namespace kvtide::internal {

void WriteTable(const PageTable& table, eviction::Policy& policy,
                SnapshotWriter& writer);
SavedTable ReadTable(SnapshotReader& reader, const Layout& layout);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_TABLE_H_
