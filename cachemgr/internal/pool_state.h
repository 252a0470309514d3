#ifndef KVTIDE_CACHEMGR_INTERNAL_POOL_STATE_H_
#define KVTIDE_CACHEMGR_INTERNAL_POOL_STATE_H_

#include <atomic>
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
#include "base/after_fork.h"
#include "cachemgr/internal/backing/store.h"
#include "cachemgr/options.h"
#include "kernels/backend.h"

namespace kvtide::internal {

// What a Pool refers to. Thread-safe; its lock is held only over its own lists.
class PoolState : public std::enable_shared_from_this<PoolState> {
 public:
  // Counts a call of the public API for as long as it lives.
  using Call = std::unique_ptr<PoolState, void (*)(PoolState*)>;

  // Working memory of the back end's, which goes back to the pool with this.
  struct GiveBack {
    void operator()(std::byte* memory) const;

    PoolState* pool;
    int64_t bytes;
  };
  using Scratch = std::unique_ptr<std::byte, GiveBack>;

  PoolState(const PoolOptions& options,
            std::unique_ptr<kernels::Backend> backend);
  PoolState(const PoolState&) = delete;
  PoolState& operator=(const PoolState&) = delete;
  ~PoolState();

  // Every other use needs one. In a child of fork(2) this fails if the pool
  // cannot work there; its caches must then not even be destroyed.
  absl::StatusOr<Call> BeginCall();

  kernels::Backend& backend() const { return *backend_; }
  int64_t extent_bytes() const { return extent_bytes_; }
  bool borrows() const { return memory_ == PoolOptions::Memory::kCaller; }
  int64_t held_bytes() const { return held_extents_ * extent_bytes_; }

  absl::Status CheckExtents(std::span<std::byte* const> extents) const;
  absl::Status AddExtents(std::span<std::byte* const> extents);

  // All `count` extents, or none.
  absl::StatusOr<std::vector<std::byte*>> TakeExtents(int64_t count);
  void ReturnExtent(std::byte* extent);

  // Lets the system have back an unused part of an extent, if it is ours.
  void Discard(std::byte* memory, int64_t bytes);

  // The pool keeps as many of each size as calls have needed at once.
  absl::StatusOr<Scratch> BorrowScratch(int64_t bytes);
  int64_t scratch_bytes() const {
    return scratch_bytes_ + backend_->scratch_bytes();
  }

  // The store for CacheOptions::backing; null if that is empty. Caches that
  // name the same directory share one, and so one file and one thread.
  absl::StatusOr<std::shared_ptr<BackingStore>> OpenBacking(
      const std::string& where);
  BackingQuota& backing_quota() const { return *backing_quota_; }
  // Makes `store` that of the absolute path `directory`, while it lives.
  void Mount(const std::string& directory,
             const std::shared_ptr<BackingStore>& store);

 private:
  void InChild();

  const std::unique_ptr<kernels::Backend> backend_;
  const int64_t extent_bytes_;
  const int64_t max_bytes_;
  const PoolOptions::Memory memory_;
  const std::shared_ptr<BackingQuota> backing_quota_ =
      std::make_shared<BackingQuota>();
  std::atomic<int64_t> held_extents_ = 0;
  std::atomic<int64_t> scratch_bytes_ = 0;
  std::atomic<int> calls_ = 0;
  // Set in a child that cannot use the pool, so that it is never destroyed.
  std::shared_ptr<PoolState> abandoned_;

  std::mutex mutex_;                       // Guards what follows.
  std::vector<std::byte*> spare_extents_;  // The caller's.
  std::map<int64_t, std::vector<std::byte*>> spare_scratch_;  // By size.
  std::map<std::string, std::weak_ptr<BackingStore>> mounts_;

  AfterFork after_fork_{[this] { InChild(); }};
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_POOL_STATE_H_
