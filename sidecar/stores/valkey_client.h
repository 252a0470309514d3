// Connections to Valkey or Redis. hiredis speaks the protocol, and OpenSSL
// carries it, since the distributions' hiredis is built without TLS.

#ifndef KVTIDE_SIDECAR_STORES_VALKEY_CLIENT_H_
#define KVTIDE_SIDECAR_STORES_VALKEY_CLIENT_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "sidecar/stores/store.h"

namespace kvtide::server::valkey {

using Command = std::vector<std::string>;

struct Reply {
  bool nil = false;
  int64_t integer = 0;
  std::string text;
  std::vector<Reply> items;
};

// A full Valkey is kResourceExhausted, and any other failure kUnavailable. No
// wait lasts longer than kStoreTimeout. Not thread-safe.
class Connection {
 public:
  virtual ~Connection() = default;

  // Sends them together, and gives a reply for each, or else the first error.
  virtual absl::StatusOr<std::vector<Reply>> Call(
      const std::vector<Command>& commands) = 0;
  virtual absl::Status Failure(absl::string_view why) const = 0;

  absl::StatusOr<Reply> CallOne(const Command& command);
  // All or none. The reply is theirs as a list, or nil if a key has changed
  // since its WATCH.
  absl::StatusOr<Reply> Transact(std::vector<Command> commands);
};

// Keeps connections between calls. Thread-safe.
class Client {
 public:
  static absl::StatusOr<std::unique_ptr<Client>> Create(
      const StoreOptions& options);

  virtual ~Client() = default;

  // The connection is the caller's alone. It must not outlive the client.
  virtual absl::StatusOr<std::shared_ptr<Connection>> Connect() = 0;
};

}  // namespace kvtide::server::valkey

#endif  // KVTIDE_SIDECAR_STORES_VALKEY_CLIENT_H_
