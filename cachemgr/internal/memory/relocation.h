#ifndef KVTIDE_CACHEMGR_INTERNAL_MEMORY_RELOCATION_H_
#define KVTIDE_CACHEMGR_INTERNAL_MEMORY_RELOCATION_H_

#include <bitset>
#include <cstddef>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "cachemgr/internal/memory/slab_plan.h"

namespace kvtide::internal {

struct BlockMove {
  Block from;
  Block to;
};

// Where some blocks have gone. None has gone where another came from.
using Relocation = std::vector<BlockMove>;

// Answers for every block of a page table, so a filter answers for most of
// those that have stayed.
class RelocationMap {
 public:
  explicit RelocationMap(std::span<const BlockMove> moves)
      : moves_(moves.size()) {
    for (const auto [from, to] : moves) {
      moves_[from] = to;
      filter_[FilterBit(from)] = true;
    }
  }

  // Tells whether it has moved.
  bool Update(Block& block) const {
    if (!filter_[FilterBit(block)]) return false;
    const auto it = moves_.find(block);
    if (it != moves_.end()) block = it->second;
    return it != moves_.end();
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
