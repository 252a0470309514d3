// A snapshot's options and note. Each option follows its name, so one that a
// snapshot lacks takes its default.

#ifndef KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_HEADER_H_
#define KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_HEADER_H_

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "cachemgr/internal/snapshot/stream.h"
#include "cachemgr/options.h"
#include "cachemgr/snapshot.h"

namespace kvtide::internal {

// It tells only whether there is a backing store: the place of that is the
// reader's to choose.
void WriteHeader(CacheOptions options, absl::string_view note,
                 SnapshotWriter& writer);

// Of any version.
absl::StatusOr<SnapshotHeader> ReadHeader(SnapshotReader& reader);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_HEADER_H_
