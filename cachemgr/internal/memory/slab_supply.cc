#include "cachemgr/internal/memory/slab_supply.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "cachemgr/internal/memory/slab_plan.h"
#include "cachemgr/size.h"

namespace kvtide::internal {
namespace {

constexpr int64_t kMostBytes = int64_t{kBlockUnit} << 32;

}  // namespace

SlabSupply::SlabSupply(int slab_bytes, PoolState& pool)
    : slab_bytes_(slab_bytes),
      pool_(pool),
      slabs_per_extent_(pool.extent_bytes() / slab_bytes) {}

SlabSupply::~SlabSupply() {
  for (const Extent& extent : extents_) {
    if (extent.memory != nullptr && !extent.borrowed)
      pool_.ReturnExtent(extent.memory);
  }
}

absl::Status SlabSupply::CheckSize(int64_t more_extents) const {
  const int64_t extents =
      std::ssize(extents_) - std::ssize(vacancies_) + more_extents;
  if (extents * pool_.extent_bytes() < kMostBytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "one sequence and its forks hold less than ", FormatBytes(kMostBytes),
      " of pages; lower the budget, or release a fork"));
}

void SlabSupply::Add(std::byte* memory, bool borrowed) {
  if (vacancies_.empty()) {
    vacancies_.push_back(std::ssize(extents_));
    extents_.emplace_back();
    holders_.resize(extents_.size() * slabs_per_extent_);
  }
  const int64_t index = vacancies_.back();
  vacancies_.pop_back();
  extents_[index] = {memory, borrowed};
  for (int64_t i = 0; i < slabs_per_extent_; ++i) {
    untouched_.push_back(static_cast<Slab>(index * slabs_per_extent_ + i));
    std::ranges::push_heap(untouched_, std::greater());
  }
}

absl::Status SlabSupply::Borrow(std::span<std::byte* const> extents) {
  KVTIDE_RETURN_IF_ERROR(CheckSize(std::ssize(extents)));
  for (std::byte* extent : extents) Add(extent, /*borrowed=*/true);
  return absl::OkStatus();
}

absl::Status SlabSupply::Promise(int64_t slabs) {
  if (const int64_t lacking = promised_ + slabs - free_slabs(); lacking > 0) {
    const int64_t count = kernels::CeilDiv(lacking, slabs_per_extent_);
    KVTIDE_RETURN_IF_ERROR(CheckSize(count));
    KVTIDE_ASSIGN_OR_RETURN(const auto extents, pool_.TakeExtents(count));
    for (std::byte* extent : extents) Add(extent, /*borrowed=*/false);
  }
  promised_ += slabs;
  return absl::OkStatus();
}

Slab SlabSupply::Take() {
  if (resident_.empty()) std::ranges::pop_heap(untouched_, std::greater());
  std::vector<Slab>& list = resident_.empty() ? untouched_ : resident_;
  const Slab slab = list.back();
  list.pop_back();
  --promised_;
  holders_[slab] = 1;
  ++extents_[slab / slabs_per_extent_].held_slabs;
  return slab;
}

bool SlabSupply::Release(Slab slab) {
  if (--holders_[slab] > 0) return false;
  --extents_[slab / slabs_per_extent_].held_slabs;
  resident_.push_back(slab);
  return true;
}

void SlabSupply::Discard(int64_t slabs) {
  for (; std::ssize(resident_) > slabs; resident_.pop_back()) {
    const Slab slab = resident_.back();
    pool_.Discard(extent(slab / slabs_per_extent_) +
                      slab % slabs_per_extent_ * slab_bytes_,
                  slab_bytes_);
    untouched_.push_back(slab);
    std::ranges::push_heap(untouched_, std::greater());
  }
}

void SlabSupply::ReturnEmptyExtents() {
  const int64_t spare = (free_slabs() - promised_) / slabs_per_extent_;
  int64_t returned = 0;
  for (int64_t i = std::ssize(extents_) - 1; i >= 0 && returned < spare; --i) {
    Extent& extent = extents_[i];
    if (extent.memory == nullptr || extent.borrowed || extent.held_slabs > 0)
      continue;
    pool_.ReturnExtent(std::exchange(extent.memory, nullptr));
    vacancies_.push_back(i);
    ++returned;
  }
  if (returned > 0) ForgetSlabsOfVacancies();
}

std::byte* SlabSupply::DetachBorrowed() {
  if (free_slabs() - promised_ < slabs_per_extent_) return nullptr;
  for (int64_t i = std::ssize(extents_) - 1; i >= 0; --i) {
    Extent& extent = extents_[i];
    if (extent.memory == nullptr || !extent.borrowed || extent.held_slabs > 0)
      continue;
    std::byte* const memory = std::exchange(extent.memory, nullptr);
    vacancies_.push_back(i);
    ForgetSlabsOfVacancies();
    return memory;
  }
  return nullptr;
}

void SlabSupply::ForgetSlabsOfVacancies() {
  const auto gone = [&](Slab slab) {
    return extent(slab / slabs_per_extent_) == nullptr;
  };
  std::erase_if(resident_, gone);
  std::erase_if(untouched_, gone);
  std::ranges::make_heap(untouched_, std::greater());
  std::ranges::sort(vacancies_, std::greater());
}

Slab SlabSupply::EndOfFirst(int64_t slabs) {
  int64_t end = 0;
  for (; end < std::ssize(extents_) && slabs > 0; ++end) {
    if (extent(end) != nullptr) slabs -= slabs_per_extent_;
  }
  Discard(0);
  return static_cast<Slab>(end * slabs_per_extent_);
}

}  // namespace kvtide::internal
