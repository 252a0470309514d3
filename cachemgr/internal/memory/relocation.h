#ifndef KVTIDE_CACHEMGR_INTERNAL_MEMORY_RELOCATION_H_
#define KVTIDE_CACHEMGR_INTERNAL_MEMORY_RELOCATION_H_

#include <bitset>
#include <cstddef>

#include "absl/container/flat_hash_map.h"
#include "cachemgr/internal/memory/slab_plan.h"

namespace kvtide::internal {

// Where some blocks have gone. It is asked about every block of a page table,
// so a filter answers for most of those that have stayed.
class Relocation {
 public:
  bool empty() const { return moves_.empty(); }

  void Add(Block from, Block to) {
    moves_[from] = to;
    filter_[FilterBit(from)] = true;
  }

  void Update(Block& block) const {
    if (!filter_[FilterBit(block)]) return;
    if (const auto it = moves_.find(block); it != moves_.end())
      block = it->second;
  }

 private:
  static constexpr int kFilterLog = 16;

  static size_t FilterBit(Block block) {
    return block * 0x9e3779b9U >> (32 - kFilterLog);
  }

  absl::flat_hash_map<Block, Block> moves_;
  std::bitset<1 << kFilterLog> filter_;
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_MEMORY_RELOCATION_H_
