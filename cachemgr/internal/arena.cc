#include "cachemgr/internal/arena.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "cachemgr/size.h"
#include "kernels/page.h"

namespace kvtide::internal {
namespace {

using kernels::CeilDiv;
using kernels::RoundUp;

constexpr int64_t kMaxArenaBytes = int64_t{kBlockUnit} << 32;

Block Pop(std::vector<Block>& blocks) {
  const Block block = blocks.back();
  blocks.pop_back();
  return block;
}

}  // namespace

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

Arena::Arena(const SlabPlan& plan, PoolState& pool)
    : plan_(plan),
      pool_(pool),
      extent_units_(static_cast<uint32_t>(pool.extent_bytes() / kBlockUnit)),
      slabs_per_extent_(pool.extent_bytes() / plan.slab_bytes()),
      holes_(plan.classes()) {}

absl::Status Arena::CheckSize(int64_t extents) const {
  if (extents * pool_.extent_bytes() < kMaxArenaBytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("one sequence holds less than ", FormatBytes(kMaxArenaBytes),
                   " of pages; lower the budget"));
}

absl::Status Arena::Borrow(std::span<std::byte* const> extents) {
  KVTIDE_RETURN_IF_ERROR(CheckSize(std::ssize(extents_) + std::ssize(extents)));
  extents_.insert(extents_.end(), extents.begin(), extents.end());
  borrowed_.insert(borrowed_.end(), extents.begin(), extents.end());
  return absl::OkStatus();
}

int64_t Arena::ExtentsFor(int64_t bytes) const {
  return CeilDiv(bytes / plan_.SlabCost(), slabs_per_extent_);
}

absl::Status Arena::Reserve(int64_t bytes) {
  const int64_t extents = ExtentsFor(bytes);
  if (extents <= std::ssize(extents_)) return absl::OkStatus();
  KVTIDE_RETURN_IF_ERROR(CheckSize(extents));
  KVTIDE_ASSIGN_OR_RETURN(const std::vector<std::byte*> more,
                          pool_.TakeExtents(extents - std::ssize(extents_)));
  extents_.insert(extents_.end(), more.begin(), more.end());
  taken_.insert(taken_.end(), more.begin(), more.end());
  return absl::OkStatus();
}

absl::Status Arena::CopyFrom(const Arena& other) {
  KVTIDE_RETURN_IF_ERROR(Reserve(other.slabs_cut_ * plan_.SlabCost()));
  slabs_cut_ = other.slabs_cut_;
  slabs_in_use_ = other.slabs_in_use_;
  holes_ = other.holes_;
  discarded_slabs_ = other.discarded_slabs_;
  discarded_slabs_.insert(discarded_slabs_.end(), other.released_slabs_.begin(),
                          other.released_slabs_.end());
  std::sort(discarded_slabs_.begin(), discarded_slabs_.end());
  std::vector<kernels::BlockCopy> copies;
  for (int64_t i = 0; i < slabs_cut_; ++i) {
    const Block slab = SlabAt(i);
    if (!std::binary_search(discarded_slabs_.begin(), discarded_slabs_.end(),
                            slab)) {
      copies.push_back(
          {other.Address(slab), Address(slab), plan_.slab_bytes()});
    }
  }
  pool_.backend().Copy(copies);
  return absl::OkStatus();
}

Block Arena::SlabAt(int64_t index) const {
  return static_cast<Block>(index / slabs_per_extent_ * extent_units_ +
                            index % slabs_per_extent_ * plan_.slab_bytes() /
                                kBlockUnit);
}

Block Arena::SlabOf(Block block) const {
  return block - block % extent_units_ % (plan_.slab_bytes() / kBlockUnit);
}

Block Arena::TakeSlab() {
  ++slabs_in_use_;
  if (!released_slabs_.empty()) return Pop(released_slabs_);
  if (!discarded_slabs_.empty()) return Pop(discarded_slabs_);
  // Running past the reservation would write outside the pool's memory.
  if (slabs_cut_ == std::ssize(extents_) * slabs_per_extent_) std::abort();
  return SlabAt(slabs_cut_++);
}

Block Arena::Allocate(int bytes) {
  if (bytes == 0) return kNoBlock;
  const int size_class = plan_.ClassOf(bytes);
  std::vector<Block>& holes = holes_[size_class];
  if (holes.empty()) {
    const Block slab = TakeSlab();
    for (int i = plan_.PerSlab(size_class) - 1; i >= 0; --i) {
      holes.push_back(slab + i * plan_.SizeOf(size_class) / kBlockUnit);
    }
  }
  return Pop(holes);
}

void Arena::Free(Block block, int bytes) {
  if (block != kNoBlock) holes_[plan_.ClassOf(bytes)].push_back(block);
}

absl::flat_hash_map<Block, Block> Arena::Compact() {
  absl::flat_hash_map<Block, Block> moved;
  std::vector<kernels::BlockCopy> copies;
  for (int c = 0; c < plan_.classes(); ++c) {
    if (std::ssize(holes_[c]) >= plan_.PerSlab(c))
      CompactClass(c, moved, copies);
  }
  if (!copies.empty()) pool_.backend().Copy(copies);
  return moved;
}

void Arena::CompactClass(int size_class,
                         absl::flat_hash_map<Block, Block>& moved,
                         std::vector<kernels::BlockCopy>& copies) {
  const int size = plan_.SizeOf(size_class);
  const int per_slab = plan_.PerSlab(size_class);
  std::vector<Block> holes = std::exchange(holes_[size_class], {});
  std::sort(holes.begin(), holes.end());

  // The holes of each slab, emptiest slab first.
  std::vector<std::span<const Block>> slabs;
  for (size_t first = 0, i = 1; i <= holes.size(); ++i) {
    if (i < holes.size() && SlabOf(holes[i]) == SlabOf(holes[first])) continue;
    slabs.emplace_back(&holes[first], i - first);
    first = i;
  }
  std::stable_sort(slabs.begin(), slabs.end(),
                   [](auto a, auto b) { return a.size() > b.size(); });

  const size_t emptied = holes.size() / per_slab;
  std::vector<Block> targets;
  for (const auto slab_holes : std::span(slabs).subspan(emptied)) {
    targets.insert(targets.end(), slab_holes.begin(), slab_holes.end());
  }
  for (const auto slab_holes : std::span(slabs).first(emptied)) {
    const Block slab = SlabOf(slab_holes.front());
    for (int i = 0; i < per_slab; ++i) {
      const Block block = slab + i * size / kBlockUnit;
      if (std::binary_search(slab_holes.begin(), slab_holes.end(), block))
        continue;
      const Block target = moved[block] = Pop(targets);
      copies.push_back({Address(block), Address(target), size});
    }
    released_slabs_.push_back(slab);
    --slabs_in_use_;
  }
  holes_[size_class].reserve(per_slab);
  holes_[size_class].assign(targets.begin(), targets.end());
}

void Arena::Trim(int64_t bytes) {
  while (!released_slabs_.empty() &&
         (slabs_in_use_ + std::ssize(released_slabs_)) * plan_.SlabCost() >
             bytes) {
    discarded_slabs_.push_back(Pop(released_slabs_));
    pool_.Discard(Address(discarded_slabs_.back()), plan_.slab_bytes());
  }
}

}  // namespace kvtide::internal
