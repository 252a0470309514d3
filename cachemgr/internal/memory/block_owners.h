#ifndef KVTIDE_CACHEMGR_INTERNAL_MEMORY_BLOCK_OWNERS_H_
#define KVTIDE_CACHEMGR_INTERNAL_MEMORY_BLOCK_OWNERS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "cachemgr/internal/memory/slab_plan.h"

namespace kvtide::internal {

// The window that each block was last given to, so that compaction need not
// search a page table. Blocks that lie together are listed together, since they
// come and go together.
class BlockOwners {
 public:
  struct Owner {
    uint16_t layer;
    uint16_t head;
    int32_t index;
  };

  void Add(Block block, const Owner& owner) {
    if (block == kNoBlock) return;
    if (block / kRegionUnits >= regions_.size())
      regions_.resize(block / kRegionUnits + 1);
    std::vector<Entry>& region = regions_[block / kRegionUnits];
    region.reserve(kFewBlocks);
    region.push_back({block, owner});
  }

  std::optional<Owner> Take(Block block) {
    if (block / kRegionUnits >= regions_.size()) return std::nullopt;
    std::vector<Entry>& region = regions_[block / kRegionUnits];
    const auto entry = std::ranges::find(region, block, &Entry::block);
    if (entry == region.end()) return std::nullopt;
    const Owner owner = entry->owner;
    *entry = region.back();
    region.pop_back();
    if (region.empty() && region.capacity() > kFewBlocks)
      region.shrink_to_fit();
    return owner;
  }

 private:
  static constexpr Block kRegionUnits = (8 << 10) / kBlockUnit;
  static constexpr size_t kFewBlocks = 8;

  struct Entry {
    Block block;
    Owner owner;
  };

  std::vector<std::vector<Entry>> regions_;
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_MEMORY_BLOCK_OWNERS_H_
