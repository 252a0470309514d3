#ifndef KVTIDE_SIDECAR_STORES_KEY_SET_H_
#define KVTIDE_SIDECAR_STORES_KEY_SET_H_

#include <mutex>
#include <set>
#include <string>
#include <utility>

namespace kvtide::server {

// Keys that wait to be looked at. Thread-safe.
class KeySet {
 public:
  void Add(std::set<std::string> keys) {
    const std::lock_guard lock(mutex_);
    keys_.merge(keys);
  }

  std::set<std::string> Take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(keys_, {});
  }

 private:
  std::mutex mutex_;
  std::set<std::string> keys_;
};

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_STORES_KEY_SET_H_
