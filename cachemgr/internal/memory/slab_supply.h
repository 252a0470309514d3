#ifndef KVTIDE_CACHEMGR_INTERNAL_MEMORY_SLAB_SUPPLY_H_
#define KVTIDE_CACHEMGR_INTERNAL_MEMORY_SLAB_SUPPLY_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "cachemgr/internal/pool_state.h"

namespace kvtide::internal {

// Counts the slabs of a supply's extents, in order.
using Slab = int32_t;

// The extents of a sequence and its forks, which are its *members*, and how
// many of them hold each slab. It never reads or writes a slab.
//
// All but Lock and members need the lock.
class SlabSupply {
 public:
  SlabSupply(int slab_bytes, PoolState& pool);
  SlabSupply(const SlabSupply&) = delete;
  SlabSupply& operator=(const SlabSupply&) = delete;
  ~SlabSupply();

  [[nodiscard]] std::unique_lock<std::mutex> Lock() {
    return std::unique_lock(mutex_);
  }

  std::atomic<int>& members() { return members_; }

  // Adds extents that are not the pool's.
  absl::Status Borrow(std::span<std::byte* const> extents);
  // Gives up one of them that no slab and no promise needs; or null.
  std::byte* DetachBorrowed();
  std::byte* extent(int64_t index) const { return extents_[index].memory; }

  // Sets free slabs aside for one member, taking extents from the pool if need
  // be. A negative count gives them up.
  absl::Status Promise(int64_t slabs);
  // Turns a promise into a slab, which has one holder.
  Slab Take();
  void Hold(Slab slab) { ++holders_[slab]; }
  // Tells whether that was its last holder, which leaves it free.
  bool Release(Slab slab);
  bool IsShared(Slab slab) const { return holders_[slab] > 1; }

  // Lets the system have back free slabs, until `slabs` are still in memory.
  void Discard(int64_t slabs);
  // Gives the pool back the extents that no slab and no promise needs.
  void ReturnEmptyExtents();
  // Where the first extents end that have `slabs` in all. Until the next
  // Release, Take gives slabs from before there, while there are any.
  Slab EndOfFirst(int64_t slabs);

 private:
  struct Extent {
    std::byte* memory = nullptr;  // Null once it is returned.
    bool borrowed = false;
    int64_t held_slabs = 0;
  };

  absl::Status CheckSize(int64_t more_extents) const;
  void Add(std::byte* memory, bool borrowed);
  void ForgetSlabsOfVacancies();
  int64_t free_slabs() const {
    return std::ssize(resident_) + std::ssize(untouched_);
  }

  const int slab_bytes_;
  PoolState& pool_;
  const int64_t slabs_per_extent_;
  std::atomic<int> members_ = 0;

  std::mutex mutex_;
  std::vector<Extent> extents_;
  std::vector<int64_t> vacancies_;  // The places of returned extents.
  std::vector<uint32_t> holders_;   // By slab.
  std::vector<Slab> resident_;      // Free, and still in memory.
  std::vector<Slab> untouched_;  // The other free ones: a heap, lowest first.
  int64_t promised_ = 0;
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_MEMORY_SLAB_SUPPLY_H_
