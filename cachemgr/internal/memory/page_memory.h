#ifndef KVTIDE_CACHEMGR_INTERNAL_MEMORY_PAGE_MEMORY_H_
#define KVTIDE_CACHEMGR_INTERNAL_MEMORY_PAGE_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "cachemgr/internal/memory/relocation.h"
#include "cachemgr/internal/memory/slab_plan.h"
#include "cachemgr/internal/memory/slab_supply.h"
#include "cachemgr/internal/pool_state.h"

namespace kvtide::internal {

// The blocks of one sequence.
//
// A fork holds the same slabs as its parent. Nobody allocates in a slab that
// has several holders, so a full page in it never changes. A holder that has
// freed half of such a slab copies the rest out and lets it go. So a shared
// slab costs less than its holders are charged for it together.
//
// Not thread-safe, but a sequence and its forks may be used at once.
class PageMemory {
 public:
  PageMemory(const SlabPlan& plan, PoolState& pool);
  PageMemory(const PageMemory&) = delete;
  PageMemory& operator=(const PageMemory&) = delete;
  ~PageMemory();

  // Makes this empty memory hold the blocks of `other`, which has borrowed
  // nothing.
  void Share(PageMemory& other);
  bool shared() const { return supply_->members() > 1; }
  bool IsShared(const PageBlocks& page) const;

  // Adds extents that are not the pool's. It must not be shared.
  absl::Status Borrow(std::span<std::byte* const> extents);
  std::span<std::byte* const> borrowed() const { return borrowed_; }
  // Gives up one of them that nothing needs yet; null if there is none.
  std::byte* DetachBorrowed() {
    const auto lock = supply_->Lock();
    return borrowed_.empty() ? nullptr : supply_->DetachBorrowed();
  }
  int64_t ExtentsFor(int64_t bytes) const;

  // Each makes sure of the room for what is allocated until Settle: blocks that
  // cost `bytes`; or any, while all together cost at most `bytes`. That needs
  // Compact to be called first, and after any Free.
  absl::Status ReserveMore(int64_t bytes);
  absl::Status ReserveTotal(int64_t bytes);
  // Gives up the reservation, and keeps at most `spare_bytes` of free slabs in
  // memory.
  void Settle(int64_t spare_bytes);

  PageBlocks Allocate(const kernels::PageBytes& bytes) {
    return {Allocate(bytes.codes), Allocate(bytes.scales)};
  }
  // The page can still be read until the next Compact.
  void Free(const PageBlocks& page, const kernels::PageBytes& bytes) {
    Free(page.codes, bytes.codes);
    Free(page.scales, bytes.scales);
  }

  // These move blocks, and the caller must update what refers to them. Compact
  // makes freed blocks usable, and releases every slab that it can empty.
  Relocation Compact();
  // After Compact: if it is not shared, moves into as few extents as hold
  // `bytes`. Gives the pool back those that are empty.
  Relocation Shrink(int64_t bytes);
  // Whether the last of its forks has gone since the last Shrink.
  bool left_alone() const { return was_shared_ && !shared(); }

  // Null for kNoBlock.
  std::byte* Address(Block block) const {
    if (block == kNoBlock) return nullptr;
    // This divides by extent_units_, exactly and far faster.
    const auto extent = static_cast<uint32_t>(
        static_cast<__uint128_t>(per_extent_units_) * block >> 64);
    return extents_[extent] +
           size_t{block - extent * extent_units_} * kBlockUnit;
  }

  // What its blocks take when they are compact and shared with nobody.
  int64_t used_bytes() const { return compact_slabs_ * plan_.SlabCost(); }

 private:
  struct SizeClass {
    int64_t blocks = 0;
    std::vector<Block> holes;  // Those that it may fill.
    // Freed since Compact, or in a shared slab.
    std::vector<Block> unusable;
  };

  // The moves of one Compact or Shrink.
  struct Moves {
    Relocation relocation;
    std::vector<kernels::BlockCopy> copies;
    std::vector<Slab> emptied;
  };

  Block Allocate(int bytes);
  void Free(Block block, int bytes);
  Block FirstBlock(Slab slab) const;
  Slab SlabOf(Block block) const;

  // These need the supply's lock.
  absl::Status Promise(int64_t slabs);
  int64_t OwnSlabs() const;
  Slab TakeSlab();
  void OpenSlab(int size_class);
  void CompactClass(int size_class, Moves& moves);
  void MoveOut(int size_class, std::span<const Block> holes, Moves& moves);
  void MoveBefore(Slab end, Moves& moves);
  Relocation CarryOut(Moves moves);

  const SlabPlan& plan_;
  PoolState& pool_;
  const uint32_t extent_units_;
  const uint64_t per_extent_units_;  // 2^64 / extent_units_, rounded up.
  const int64_t slabs_per_extent_;
  std::shared_ptr<SlabSupply> supply_;
  std::vector<std::byte*> extents_;  // The supply's, where it holds a slab.
  std::vector<std::byte*> borrowed_;
  std::vector<SizeClass> classes_;
  // By slab: its size class, or kNotHeld.
  std::vector<int16_t> slab_classes_;
  int64_t held_slabs_ = 0;
  int64_t compact_slabs_ = 0;
  int64_t promised_slabs_ = 0;
  bool was_shared_ = false;
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_MEMORY_PAGE_MEMORY_H_
