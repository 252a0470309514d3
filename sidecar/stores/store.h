#ifndef KVTIDE_SIDECAR_STORES_STORE_H_
#define KVTIDE_SIDECAR_STORES_STORE_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cachemgr/streams.h"

namespace kvtide::server {

using std::chrono::milliseconds;
using WallClock = std::chrono::system_clock;

// The longest that a store may be silent, or another server may hold it.
inline constexpr std::chrono::seconds kStoreTimeout(5);
// What a write or a read that nobody finished has left goes after this long.
inline constexpr std::chrono::minutes kLitterLife(10);

enum class Keeping : uint8_t { kUntilExpiry, kExpendable };

// Bytes by key, each for a time to live. Keys are hexadecimal digits and "-".
// Thread-safe, and several servers may share one. A missing key is kNotFound.
class Store {
 public:
  struct Entry {
    std::string key;
    int64_t bytes = 0;
    WallClock::time_point expiry;  // Long past, for one that has gone.
    Keeping keeping = Keeping::kUntilExpiry;
  };
  using Entries = std::vector<Entry>;
  using Fill = absl::FunctionRef<absl::Status(ByteSink)>;
  // Is shown what a key holds, and may forbid its change. Nobody else changes
  // the key between that and the change.
  using Consent = absl::FunctionRef<absl::Status(const Entry&)>;

  virtual ~Store() = default;

  virtual std::string kind() const = 0;
  // All or nothing.
  virtual absl::Status Put(const std::string& key, Keeping keeping, Fill fill,
                           Consent consent) = 0;
  // It reads what the key holds now, and must not outlive the store.
  virtual absl::StatusOr<ByteSource> Open(const std::string& key) = 0;
  virtual absl::Status Delete(const std::string& key, Consent consent) = 0;
  // It may look at every key, and gives some that have expired.
  virtual absl::StatusOr<Entries> List(const std::string& prefix) = 0;
  // The keys that have changed since the last call that succeeded; or nothing,
  // if it has lost track. It has all changes made through this object, and most
  // of other servers'. Calls must take turns.
  virtual absl::StatusOr<std::optional<Entries>> Changes() = 0;
};

struct StoreOptions {
  std::string where;  // A folder, or the URL of Valkey or Redis.
  milliseconds time_to_live{};
  // Valkey's alone. The files are PEM.
  bool may_evict = false;
  std::string ca_file;
  std::string certificate_file;
  std::string key_file;
};

// Each makes sure that the store works now.
absl::StatusOr<std::unique_ptr<Store>> OpenDirectoryStore(
    const StoreOptions& options);
absl::StatusOr<std::unique_ptr<Store>> OpenValkeyStore(
    const StoreOptions& options);

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_STORES_STORE_H_
