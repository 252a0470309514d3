#include "cachemgr/internal/memory/page_memory.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/status_macros.h"

namespace kvtide::internal {
namespace {

using kernels::CeilDiv;

constexpr int16_t kNotHeld = -1;

Block Pop(std::vector<Block>& blocks) {
  const Block block = blocks.back();
  blocks.pop_back();
  return block;
}

}  // namespace

PageMemory::PageMemory(const SlabPlan& plan, PoolState& pool)
    : plan_(plan),
      pool_(pool),
      extent_units_(static_cast<uint32_t>(pool.extent_bytes() / kBlockUnit)),
      per_extent_units_(UINT64_MAX / extent_units_ + 1),
      slabs_per_extent_(pool.extent_bytes() / plan.slab_bytes()),
      supply_(std::make_shared<SlabSupply>(plan.slab_bytes(), pool)),
      classes_(plan.classes()) {
  ++supply_->members();
}

PageMemory::~PageMemory() {
  const auto lock = supply_->Lock();
  if (shared()) {
    Promise(-promised_slabs_).IgnoreError();
    for (Slab slab = 0; slab < std::ssize(slab_classes_); ++slab) {
      if (slab_classes_[slab] != kNotHeld) supply_->Release(slab);
    }
    supply_->ReturnEmptyExtents();
    supply_->Discard(0);
  }
  --supply_->members();
}

void PageMemory::Share(PageMemory& other) {
  for (SizeClass& size : other.classes_) {
    size.unusable.insert(size.unusable.end(), size.holes.begin(),
                         size.holes.end());
    size.holes.clear();
  }
  supply_ = other.supply_;
  extents_ = other.extents_;
  classes_ = other.classes_;
  slab_classes_ = other.slab_classes_;
  held_slabs_ = other.held_slabs_;
  compact_slabs_ = other.compact_slabs_;
  was_shared_ = other.was_shared_ = true;
  const auto lock = supply_->Lock();
  ++supply_->members();
  for (Slab slab = 0; slab < std::ssize(slab_classes_); ++slab) {
    if (slab_classes_[slab] != kNotHeld) supply_->Hold(slab);
  }
}

bool PageMemory::IsShared(const PageBlocks& page) const {
  const auto lock = supply_->Lock();
  return supply_->IsShared(SlabOf(page.codes));
}

absl::Status PageMemory::Borrow(std::span<std::byte* const> extents) {
  const auto lock = supply_->Lock();
  KVTIDE_RETURN_IF_ERROR(supply_->Borrow(extents));
  borrowed_.insert(borrowed_.end(), extents.begin(), extents.end());
  return absl::OkStatus();
}

int64_t PageMemory::ExtentsFor(int64_t bytes) const {
  return CeilDiv(bytes / plan_.SlabCost(), slabs_per_extent_);
}

absl::Status PageMemory::Promise(int64_t slabs) {
  KVTIDE_RETURN_IF_ERROR(supply_->Promise(slabs));
  promised_slabs_ += slabs;
  return absl::OkStatus();
}

absl::Status PageMemory::ReserveMore(int64_t bytes) {
  const auto lock = supply_->Lock();
  return Promise(bytes / plan_.SlabCost() + plan_.classes());
}

absl::Status PageMemory::ReserveTotal(int64_t bytes) {
  const auto lock = supply_->Lock();
  Promise(-promised_slabs_).IgnoreError();
  return Promise(std::max<int64_t>(0, bytes / plan_.SlabCost() - OwnSlabs()));
}

// Those that were not shared at the last Compact, and so are compact.
int64_t PageMemory::OwnSlabs() const {
  if (!was_shared_) return held_slabs_;
  std::vector<bool> has_unusable(slab_classes_.size());
  for (const SizeClass& size : classes_) {
    for (const Block hole : size.unusable) has_unusable[SlabOf(hole)] = true;
  }
  int64_t own = 0;
  for (Slab slab = 0; slab < std::ssize(slab_classes_); ++slab) {
    if (slab_classes_[slab] != kNotHeld && !has_unusable[slab] &&
        !supply_->IsShared(slab))
      ++own;
  }
  return own;
}

void PageMemory::Settle(int64_t spare_bytes) {
  const auto lock = supply_->Lock();
  Promise(-promised_slabs_).IgnoreError();
  supply_->Discard(spare_bytes / plan_.SlabCost());
}

Block PageMemory::FirstBlock(Slab slab) const {
  return static_cast<Block>(slab / slabs_per_extent_ * extent_units_ +
                            slab % slabs_per_extent_ * plan_.slab_bytes() /
                                kBlockUnit);
}

Slab PageMemory::SlabOf(Block block) const {
  return static_cast<Slab>(block / extent_units_ * slabs_per_extent_ +
                           block % extent_units_ /
                               (plan_.slab_bytes() / kBlockUnit));
}

Slab PageMemory::TakeSlab() {
  // Running past the reservation would write outside the pool's memory.
  if (promised_slabs_ == 0) std::abort();
  --promised_slabs_;
  ++held_slabs_;
  const Slab slab = supply_->Take();
  const int64_t extent = slab / slabs_per_extent_;
  if (extent >= std::ssize(extents_)) {
    extents_.resize(extent + 1);
    slab_classes_.resize(extents_.size() * slabs_per_extent_, kNotHeld);
  }
  extents_[extent] = supply_->extent(extent);
  return slab;
}

void PageMemory::OpenSlab(int size_class) {
  const Slab slab = TakeSlab();
  slab_classes_[slab] = static_cast<int16_t>(size_class);
  const Block first = FirstBlock(slab);
  for (int i = plan_.PerSlab(size_class) - 1; i >= 0; --i) {
    classes_[size_class].holes.push_back(first + i * plan_.SizeOf(size_class) /
                                                     kBlockUnit);
  }
}

Block PageMemory::Allocate(int bytes) {
  if (bytes == 0) return kNoBlock;
  const int size_class = plan_.ClassOf(bytes);
  SizeClass& size = classes_[size_class];
  if (size.blocks++ % plan_.PerSlab(size_class) == 0) ++compact_slabs_;
  if (size.holes.empty()) {
    const auto lock = supply_->Lock();
    OpenSlab(size_class);
  }
  return Pop(size.holes);
}

void PageMemory::Free(Block block, int bytes) {
  if (block == kNoBlock) return;
  const int size_class = plan_.ClassOf(bytes);
  SizeClass& size = classes_[size_class];
  if (--size.blocks % plan_.PerSlab(size_class) == 0) --compact_slabs_;
  size.unusable.push_back(block);
}

Relocation PageMemory::Compact() {
  Moves moves;
  const auto lock = supply_->Lock();
  for (int c = 0; c < plan_.classes(); ++c) {
    if (!classes_[c].unusable.empty()) CompactClass(c, moves);
  }
  return CarryOut(std::move(moves));
}

void PageMemory::CompactClass(int size_class, Moves& moves) {
  SizeClass& size = classes_[size_class];
  const int64_t per_slab = plan_.PerSlab(size_class);
  std::vector<Block> all = std::exchange(size.unusable, {});
  all.insert(all.end(), size.holes.begin(), size.holes.end());
  size.holes.clear();
  // Those that an earlier call left are in order already.
  const auto unsorted = std::ranges::is_sorted_until(all);
  std::sort(unsorted, all.end());
  std::ranges::inplace_merge(all, unsorted);

  // The holes of each slab.
  std::vector<std::span<const Block>> own;
  std::vector<std::span<const Block>> leaving;
  int64_t own_holes = 0;
  for (auto next = all.begin(); next != all.end();) {
    const Slab slab = SlabOf(*next);
    const Block end = FirstBlock(slab) + plan_.slab_bytes() / kBlockUnit;
    const auto first = next;
    while (next != all.end() && *next < end) ++next;
    const std::span<const Block> holes(first, next);
    if (!supply_->IsShared(slab)) {
      own.push_back(holes);
      own_holes += std::ssize(holes);
    } else if (2 * std::ssize(holes) >= per_slab) {
      leaving.push_back(holes);
    } else {
      size.unusable.insert(size.unusable.end(), first, next);
    }
  }

  // The emptiest of its own slabs go into the holes of the others.
  std::ranges::stable_sort(own, std::greater(), std::ranges::size);
  const int64_t emptied = own_holes / per_slab;
  for (const auto holes : std::span(own).subspan(emptied)) {
    size.holes.insert(size.holes.end(), holes.begin(), holes.end());
  }
  for (const auto holes : std::span(own).first(emptied)) {
    MoveOut(size_class, holes, moves);
  }
  // Leaving a shared slab only saves memory, so it can wait for room.
  for (const auto holes : leaving) {
    if (std::ssize(holes) == per_slab || Promise(1).ok()) {
      MoveOut(size_class, holes, moves);
    } else {
      size.unusable.insert(size.unusable.end(), holes.begin(), holes.end());
    }
  }
}

// Empties the slab that has these holes.
void PageMemory::MoveOut(int size_class, std::span<const Block> holes,
                         Moves& moves) {
  const int bytes = plan_.SizeOf(size_class);
  const Slab slab = SlabOf(holes.front());
  const Block first = FirstBlock(slab);
  std::vector<Block>& targets = classes_[size_class].holes;
  for (int i = 0; i < plan_.PerSlab(size_class); ++i) {
    const Block block = first + i * bytes / kBlockUnit;
    if (std::ranges::binary_search(holes, block)) continue;
    if (targets.empty()) OpenSlab(size_class);
    const Block target = Pop(targets);
    moves.relocation.push_back({block, target});
    moves.copies.push_back({Address(block), Address(target), bytes});
  }
  moves.emptied.push_back(slab);
}

Relocation PageMemory::CarryOut(Moves moves) {
  if (!moves.copies.empty()) pool_.backend().Copy(moves.copies);
  for (const Slab slab : moves.emptied) {
    slab_classes_[slab] = kNotHeld;
    --held_slabs_;
    // A reservation counts on the slabs that it frees.
    if (supply_->Release(slab)) Promise(1).IgnoreError();
  }
  return std::move(moves.relocation);
}

// Moves whole slabs. There must be enough free ones before `end`.
void PageMemory::MoveBefore(Slab end, Moves& moves) {
  for (Slab slab = end; slab < std::ssize(slab_classes_); ++slab) {
    const int16_t size_class = slab_classes_[slab];
    if (size_class == kNotHeld) continue;
    Promise(1).IgnoreError();
    const Slab target = TakeSlab();
    slab_classes_[target] = size_class;
    const Block from = FirstBlock(slab);
    const Block to = FirstBlock(target);
    for (int i = 0; i < plan_.PerSlab(size_class); ++i) {
      const Block offset = i * plan_.SizeOf(size_class) / kBlockUnit;
      moves.relocation.push_back({from + offset, to + offset});
    }
    moves.copies.push_back({Address(from), Address(to), plan_.slab_bytes()});
    moves.emptied.push_back(slab);
  }
  const RelocationMap moved(moves.relocation);
  for (SizeClass& size : classes_) {
    for (Block& hole : size.holes) moved.Update(hole);
  }
}

Relocation PageMemory::Shrink(int64_t bytes) {
  Moves moves;
  const auto lock = supply_->Lock();
  Promise(-promised_slabs_).IgnoreError();
  const bool compact = std::ranges::all_of(
      classes_, [](const SizeClass& size) { return size.unusable.empty(); });
  if (compact && !shared() && borrowed_.empty()) {
    was_shared_ = false;
    MoveBefore(
        supply_->EndOfFirst(std::max(held_slabs_, bytes / plan_.SlabCost())),
        moves);
  }
  Relocation relocation = CarryOut(std::move(moves));
  Promise(-promised_slabs_).IgnoreError();
  supply_->ReturnEmptyExtents();
  return relocation;
}

}  // namespace kvtide::internal
