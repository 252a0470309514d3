// Snapshots: a sequence's whole state as bytes. Cache::Save makes one, and
// Cache::Load reads it. docs/snapshots.md gives the format.

#ifndef KVTIDE_CACHEMGR_SNAPSHOT_H_
#define KVTIDE_CACHEMGR_SNAPSHOT_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "cachemgr/options.h"

namespace kvtide {

// What a snapshot must have been made for.
struct ExpectedModel {
  std::optional<std::string> model_id;  // Unset for any.
  std::vector<LayerOptions> layers;     // Empty for any.
};

struct SnapshotHeader {
  CacheOptions options;
  std::string note;  // The saver's own bytes, such as the token ids.
};

// Checks the whole snapshot's checksum. A corrupt one is kDataLoss, and one of
// a later version is kUnimplemented.
absl::StatusOr<SnapshotHeader> ReadSnapshotHeader(absl::string_view snapshot);

// The file is for its owner alone. Once this succeeds it is on the disk; until
// then, and if it fails, `path` is as it was. A link stays one, and its target
// is written; a pipe or a device is refused. A crash may leave a file beside it
// whose name begins with kPartialPrefix.
absl::Status WriteSnapshotFile(const std::string& path,
                               absl::string_view snapshot);
inline constexpr char kPartialPrefix[] = ".kvtide-partial-";

absl::StatusOr<std::string> ReadSnapshotFile(const std::string& path);

}  // namespace kvtide

#endif  // KVTIDE_CACHEMGR_SNAPSHOT_H_
