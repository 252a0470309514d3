// How pages lie in memory.
//
// Extents are cut into equal *slabs*, each about one hot page, and a slab holds
// blocks of one size. A page is one block of codes, and perhaps one of scales.
// Compaction leaves each size less than one slab of holes. So the memory that a
// set of blocks takes is known from their sizes alone, whatever the order in
// which they came and went, and the budget can be kept with plain sums.

#ifndef KVTIDE_CACHEMGR_INTERNAL_MEMORY_SLAB_PLAN_H_
#define KVTIDE_CACHEMGR_INTERNAL_MEMORY_SLAB_PLAN_H_

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/format.h"

namespace kvtide::internal {

// An offset into a sequence's extents, laid end to end, in units of kBlockUnit.
using Block = uint32_t;
inline constexpr Block kNoBlock = UINT32_MAX;
inline constexpr int kBlockUnit = 16;

struct PageBlocks {
  bool operator==(const PageBlocks&) const = default;

  Block codes = kNoBlock;
  Block scales = kNoBlock;
};

// The block sizes of a cache, and what they cost.
class SlabPlan {
 public:
  SlabPlan() = default;
  // `extent_bytes` must hold the largest size. Sizes of 0 are ignored.
  SlabPlan(std::span<const int> block_bytes, int64_t extent_bytes);

  int slab_bytes() const { return slab_bytes_; }
  // Each aligned run of so many bytes lies in one slab.
  int region_bytes() const { return region_bytes_; }
  int classes() const { return static_cast<int>(sizes_.size()); }
  int ClassOf(int block_bytes) const;
  int SizeOf(int size_class) const { return sizes_[size_class]; }
  int PerSlab(int size_class) const { return slab_bytes_ / sizes_[size_class]; }

  // A slab with its bookkeeping, and a page's share of slabs.
  int64_t SlabCost() const { return slab_bytes_ + 8; }
  int64_t Cost(const kernels::PageBytes& page) const {
    return Cost(page.codes) + Cost(page.scales);
  }
  // What blocks can take beyond their costs: a partly filled slab of each size.
  int64_t SlackBytes() const;
  // The lists of holes.
  int64_t BookkeepingBytes() const;

 private:
  int64_t Cost(int block_bytes) const;

  int slab_bytes_ = 0;
  int region_bytes_ = 0;
  std::vector<int> sizes_;  // Ascending.
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_MEMORY_SLAB_PLAN_H_
