#ifndef KVTIDE_SIDECAR_STORE_H_
#define KVTIDE_SIDECAR_STORE_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvtide::server {

using std::chrono::milliseconds;

// Bytes by key, each for a time to live. Keys are hexadecimal digits and "-".
// Thread-safe, and several servers may share one. A missing key is kNotFound.
class Store {
 public:
  struct Entry {
    std::string key;
    int64_t bytes = 0;
    milliseconds time_left{};
  };

  virtual ~Store() = default;

  virtual std::string kind() const = 0;
  // All or nothing.
  virtual absl::Status Put(const std::string& key, absl::string_view bytes) = 0;
  virtual absl::StatusOr<std::string> Get(const std::string& key) = 0;
  virtual absl::Status Delete(const std::string& key) = 0;
  // Also clears away what has expired.
  virtual absl::StatusOr<std::vector<Entry>> List() = 0;
};

// Each makes sure that the store works now.
absl::StatusOr<std::unique_ptr<Store>> OpenDirectoryStore(
    const std::string& path, milliseconds time_to_live);
// valkey://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE], or the same with redis://.
absl::StatusOr<std::unique_ptr<Store>> OpenValkeyStore(
    const std::string& url, milliseconds time_to_live);

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_STORE_H_
