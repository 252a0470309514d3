// Where the server may listen.

#ifndef KVTIDE_SIDECAR_ADDRESSES_H_
#define KVTIDE_SIDECAR_ADDRESSES_H_

#include <string>

#include "absl/status/statusor.h"
#include "base/descriptor.h"

namespace kvtide::server {

// A Unix socket in a folder that is this user's alone.
absl::StatusOr<std::string> DefaultAddress();

// Of HOST:PORT. Only "localhost" and literal addresses count as loopback.
absl::StatusOr<bool> IsLoopback(const std::string& address);

// gRPC replaces whatever socket it finds, so a lock keeps a second server from
// taking a living one's. It lasts as long as the descriptor.
absl::StatusOr<Descriptor> ClaimSocket(const std::string& path);

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_ADDRESSES_H_
