#ifndef KVTIDE_CACHEMGR_INTERNAL_MEMORY_BLOCK_OWNERS_H_
#define KVTIDE_CACHEMGR_INTERNAL_MEMORY_BLOCK_OWNERS_H_

#include <cstdint>
#include <vector>

#include "cachemgr/internal/memory/slab_plan.h"

namespace kvtide::internal {

// The window that each block was last given to, so that compaction need not
// search a page table. It is not told of frees, so an answer may be out of
// date.
class BlockOwners {
 public:
  struct Owner {
    uint16_t layer = 0;
    uint16_t head = 0;
    int32_t index = -1;  // -1 for none.
  };

  explicit BlockOwners(const SlabPlan& plan)
      : region_units_(plan.region_bytes() / kBlockUnit) {}

  void Set(Block block, int bytes, const Owner& owner) {
    if (block == kNoBlock) return;
    if (block / region_units_ >= regions_.size())
      regions_.resize(block / region_units_ + 1);
    Region& region = regions_[block / region_units_];
    const Block units = kernels::CeilDiv(bytes, kBlockUnit);
    if (region.units != units) {
      region = {units,
                std::vector<Owner>(kernels::CeilDiv(region_units_, units))};
    }
    region.owners[block % region_units_ / units] = owner;
  }

  Owner Of(Block block) const {
    if (block / region_units_ >= regions_.size()) return {};
    const auto& [units, owners] = regions_[block / region_units_];
    return units == 0 ? Owner() : owners[block % region_units_ / units];
  }

 private:
  struct Region {
    Block units = 0;  // The size of its blocks.
    std::vector<Owner> owners;
  };

  Block region_units_;
  std::vector<Region> regions_;
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_MEMORY_BLOCK_OWNERS_H_
