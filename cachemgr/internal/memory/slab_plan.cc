#include "cachemgr/internal/memory/slab_plan.h"

#include <algorithm>
#include <cstddef>
#include <numeric>

namespace kvtide::internal {

using kernels::CeilDiv;
using kernels::RoundUp;

SlabPlan::SlabPlan(std::span<const int> block_bytes, int64_t extent_bytes) {
  for (const int bytes : block_bytes) {
    if (bytes > 0) sizes_.push_back(RoundUp(bytes, kBlockUnit));
  }
  std::sort(sizes_.begin(), sizes_.end());
  sizes_.erase(std::unique(sizes_.begin(), sizes_.end()), sizes_.end());

  // One largest page is best, unless pages of another head size pack badly.
  const int largest = RoundUp(sizes_.back(), 64);
  double least_waste = 1;
  for (int slab = largest; slab <= std::min<int64_t>(4 * largest, extent_bytes);
       slab += largest) {
    int tail = 0;
    for (const int size : sizes_) {
      if (size >= largest / 4) tail = std::max(tail, slab % size);
    }
    const double waste = static_cast<double>(tail) / slab;
    if (waste < least_waste - 0.05) {
      least_waste = waste;
      slab_bytes_ = slab;
    }
  }
  region_bytes_ = static_cast<int>(std::gcd(slab_bytes_, extent_bytes));
}

int SlabPlan::ClassOf(int block_bytes) const {
  return static_cast<int>(
      std::lower_bound(sizes_.begin(), sizes_.end(), block_bytes) -
      sizes_.begin());
}

int64_t SlabPlan::Cost(int block_bytes) const {
  if (block_bytes == 0) return 0;
  return CeilDiv<int64_t>(SlabCost(), PerSlab(ClassOf(block_bytes)));
}

int64_t SlabPlan::SlackBytes() const {
  int64_t bytes = 0;
  for (int c = 0; c < classes(); ++c) bytes += SlabCost() - Cost(SizeOf(c));
  return bytes;
}

int64_t SlabPlan::BookkeepingBytes() const {
  size_t bytes = 0;
  for (int c = 0; c < classes(); ++c) {
    bytes += sizeof(std::vector<Block>) + PerSlab(c) * sizeof(Block);
  }
  return static_cast<int64_t>(bytes);
}

}  // namespace kvtide::internal
