// How snapshots lie in Valkey; docs/stores.md gives the format.

#ifndef KVTIDE_SIDECAR_STORES_VALKEY_LAYOUT_H_
#define KVTIDE_SIDECAR_STORES_VALKEY_LAYOUT_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "sidecar/stores/valkey_client.h"

namespace kvtide::server::valkey {

inline constexpr char kSnapshotPrefix[] = "kvtide:snapshot:";
inline constexpr char kPiecesPrefix[] = "kvtide:pieces:";
inline constexpr char kReadersPrefix[] = "kvtide:readers:";
inline constexpr char kJournal[] = "kvtide:changes";
// With what Valkey adds, a piece fills one of its allocator's sizes.
inline constexpr size_t kPieceBytes = (1 << 20) - 1024;

// What a snapshot's key holds.
struct Manifest {
  Store::Entry entry;
  // Names the list of pieces. Empty if the key holds the snapshot itself.
  std::string id;

  std::string Text() const;
};

// A missing key gives an entry that has gone.
absl::StatusOr<std::vector<Manifest>> ReadManifests(
    Connection& connection, const std::vector<std::string>& keys);
// The same, after a WATCH of the key.
absl::StatusOr<Manifest> WatchManifest(Connection& connection,
                                       const std::string& key);

std::string NewId();
// For PEXPIRE.
std::string Milliseconds(milliseconds time);

}  // namespace kvtide::server::valkey

#endif  // KVTIDE_SIDECAR_STORES_VALKEY_LAYOUT_H_
