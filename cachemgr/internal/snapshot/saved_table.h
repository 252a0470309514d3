// A page table and a policy's state, as a snapshot of any version gives them.

#ifndef KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_SAVED_TABLE_H_
#define KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_SAVED_TABLE_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cachemgr/internal/layout.h"
#include "cachemgr/internal/page_table.h"
#include "cachemgr/internal/snapshot/stream.h"
#include "eviction/policy.h"

namespace kvtide::internal {

// A checksum is no proof of good faith, so no count may come near overflowing.
inline bool IsCount(int64_t count) {
  return count >= 0 && count <= int64_t{1} << 60;
}

struct SavedTable {
  PageTable::Counts counts;
  std::vector<WindowRange> pins;
  // With no blocks. A rung, here and in the kept codes, is a place in `rungs`.
  std::vector<LayerTable> layers;
  std::map<WindowId, KeptCodes> kept_codes;
  std::vector<std::vector<eviction::Coding>> rungs;  // By layer, hot first.
  // By name. A sum is held as its bits.
  std::map<std::string, std::vector<int64_t>> policy;
};

// The formats of a layer's rungs, by name.
std::vector<eviction::Coding> RungNames(const LayerLayout& layer);

// Gives the table its rungs in `layout`, and checks all that the manager relies
// on.
absl::StatusOr<PageTable> RestoreTable(SavedTable saved, const Layout& layout);
absl::Status RestorePolicy(const SavedTable& saved, eviction::Policy& policy);

// Null unless the window is living and full.
const eviction::Window* FullWindow(const PageTable& table, const WindowId& id);
// Whether a backing store's index may hold the window.
bool CanBeIndexed(const PageTable& table, const WindowId& id);

// These are alike in every version.
void ReadPins(SnapshotReader& reader, SavedTable& saved);
void ReadKeptCodes(SnapshotReader& reader, SavedTable& saved);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_SAVED_TABLE_H_
