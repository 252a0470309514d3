// Versions 1 and 2 give their fields, rungs and policy state by place and not
// by name. This is the record of those places, and never changes.

#ifndef KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_OLD_VERSIONS_H_
#define KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_OLD_VERSIONS_H_

#include "cachemgr/internal/layout.h"
#include "cachemgr/internal/snapshot/saved_table.h"
#include "cachemgr/internal/snapshot/stream.h"
#include "cachemgr/snapshot.h"

namespace kvtide::internal {

SnapshotHeader ReadOldHeader(SnapshotReader& reader);
SavedTable ReadOldTable(SnapshotReader& reader, const Layout& layout);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_OLD_VERSIONS_H_
