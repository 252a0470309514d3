#ifndef KVTIDE_CACHEMGR_INTERNAL_POOL_STATE_H_
#define KVTIDE_CACHEMGR_INTERNAL_POOL_STATE_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cachemgr/internal/backing/store.h"
#include "cachemgr/options.h"
#include "kernels/backend.h"

namespace kvtide::internal {

// Recoded pages wait here until the pages that they replace have made room.
inline constexpr int64_t kStagingBytes = 512 << 10;

// The exact pages of recalled windows are attended from here.
inline constexpr int64_t kRecallBytes = 2 << 20;

// What a Pool refers to. Every use of it, or of a sequence in it, holds Lock().
class PoolState {
 public:
  PoolState(const PoolOptions& options,
            std::unique_ptr<kernels::Backend> backend);
  PoolState(const PoolState&) = delete;
  PoolState& operator=(const PoolState&) = delete;
  ~PoolState();

  [[nodiscard]] std::unique_lock<std::mutex> Lock() {
    return std::unique_lock(mutex_);
  }

  kernels::Backend& backend() const { return *backend_; }
  int64_t extent_bytes() const { return extent_bytes_; }
  int64_t held_bytes() const { return held_extents_ * extent_bytes_; }

  absl::Status CheckExtents(std::span<std::byte* const> extents) const;
  absl::Status AddExtents(std::span<std::byte* const> extents);

  // All `count` extents, or none.
  absl::StatusOr<std::vector<std::byte*>> TakeExtents(int64_t count);
  void ReturnExtents(std::span<std::byte* const> extents);

  // Lets the system have back an unused part of an extent, if it is ours.
  void Discard(std::byte* memory, int64_t bytes);

  // kStagingBytes of scratch. TakeExtents makes it too.
  absl::Status MakeStaging();
  std::byte* staging() const { return staging_; }

  // The store for CacheOptions::backing; null if that is empty. Caches that
  // name the same directory share one, and so one file and one thread.
  absl::StatusOr<std::shared_ptr<BackingStore>> OpenBacking(
      const std::string& where);
  // Makes `store` that of the absolute path `directory`, while it lives.
  void Mount(const std::string& directory,
             const std::shared_ptr<BackingStore>& store) {
    mounts_[directory] = store;
  }
  // kRecallBytes of scratch. It exists once any store has been opened.
  std::byte* recalled() const { return recalled_; }

 private:
  std::mutex mutex_;
  const std::unique_ptr<kernels::Backend> backend_;
  const int64_t extent_bytes_;
  const PoolOptions::Memory memory_;
  std::vector<std::byte*> spare_extents_;  // The caller's.
  int64_t held_extents_ = 0;
  std::byte* staging_ = nullptr;
  std::byte* recalled_ = nullptr;
  std::map<std::string, std::weak_ptr<BackingStore>> mounts_;
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_POOL_STATE_H_
