// The allocator of one sequence.
//
// Extents are cut into equal *slabs*, each about one hot page, and a slab holds
// blocks of one size. After Compact, each size has less than one slab of holes.
// So the memory that a set of blocks takes is known from their sizes alone,
// whatever the order in which they came and went, and the budget can be kept
// with plain sums.

#ifndef KVTIDE_CACHEMGR_INTERNAL_ARENA_H_
#define KVTIDE_CACHEMGR_INTERNAL_ARENA_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "cachemgr/internal/pool_state.h"

namespace kvtide::internal {

// An offset into a sequence's extents, laid end to end, in units of kBlockUnit.
using Block = uint32_t;
inline constexpr Block kNoBlock = UINT32_MAX;
inline constexpr int kBlockUnit = 16;

// The block sizes of a cache, and what they cost.
class SlabPlan {
 public:
  SlabPlan() = default;
  // `extent_bytes` must hold the largest size. Sizes of 0 are ignored.
  SlabPlan(std::span<const int> block_bytes, int64_t extent_bytes);

  int slab_bytes() const { return slab_bytes_; }
  int classes() const { return static_cast<int>(sizes_.size()); }
  int ClassOf(int block_bytes) const;
  int SizeOf(int size_class) const { return sizes_[size_class]; }
  int PerSlab(int size_class) const { return slab_bytes_ / sizes_[size_class]; }

  // A slab with its bookkeeping, and a block's share of one.
  int64_t SlabCost() const { return slab_bytes_ + 8; }
  int64_t Cost(int block_bytes) const;
  // What blocks can take beyond their costs: a partly filled slab of each size.
  int64_t SlackBytes() const;
  // The lists of holes.
  int64_t BookkeepingBytes() const;

 private:
  int slab_bytes_ = 0;
  std::vector<int> sizes_;  // Ascending.
};

// Hands out blocks, and never reads or writes one.
class Arena {
 public:
  Arena(const SlabPlan& plan, PoolState& pool);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() { pool_.ReturnExtents(taken_); }

  // Adds extents that are not the pool's.
  absl::Status Borrow(std::span<std::byte* const> extents);
  std::span<std::byte* const> borrowed() const { return borrowed_; }

  int64_t ExtentsFor(int64_t bytes) const;
  // Takes extents until slabs that cost `bytes` in all can be allocated.
  absl::Status Reserve(int64_t bytes);

  // Makes this empty arena a copy of `other`, with the same Block values.
  absl::Status CopyFrom(const Arena& other);

  // Needs reserved room. A size of 0 gives kNoBlock, which Free ignores.
  Block Allocate(int bytes);
  void Free(Block block, int bytes);

  // Releases every slab that can be emptied by moving its blocks into holes.
  // Returns where blocks went; the caller must update what refers to them.
  absl::flat_hash_map<Block, Block> Compact();

  // Discards released slabs until those still in memory cost at most `bytes`.
  void Trim(int64_t bytes);

  std::byte* Address(Block block) const {
    if (block == kNoBlock) return nullptr;
    return extents_[block / extent_units_] +
           size_t{block % extent_units_} * kBlockUnit;
  }

  int64_t used_bytes() const { return slabs_in_use_ * plan_.SlabCost(); }

 private:
  absl::Status CheckSize(int64_t extents) const;
  Block SlabAt(int64_t index) const;
  Block SlabOf(Block block) const;
  Block TakeSlab();
  void CompactClass(int size_class, absl::flat_hash_map<Block, Block>& moved,
                    std::vector<kernels::BlockCopy>& copies);

  const SlabPlan& plan_;
  PoolState& pool_;
  const uint32_t extent_units_;
  const int64_t slabs_per_extent_;
  std::vector<std::byte*> extents_;  // All that follow, in the order they came.
  std::vector<std::byte*> taken_;
  std::vector<std::byte*> borrowed_;
  int64_t slabs_cut_ = 0;  // Later ones have never been touched.
  int64_t slabs_in_use_ = 0;
  std::vector<Block> released_slabs_;      // Still in memory.
  std::vector<Block> discarded_slabs_;     // No longer in memory.
  std::vector<std::vector<Block>> holes_;  // By size class.
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_ARENA_H_
