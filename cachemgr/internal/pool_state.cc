#include "cachemgr/internal/pool_state.h"

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "cachemgr/size.h"

namespace kvtide::internal {

PoolState::PoolState(const PoolOptions& options,
                     std::unique_ptr<kernels::Backend> backend)
    : backend_(std::move(backend)),
      extent_bytes_(options.extent_bytes),
      max_bytes_(options.max_bytes.value_or(INT64_MAX)),
      memory_(options.memory) {}

PoolState::~PoolState() {
  for (const auto& [bytes, spares] : spare_scratch_) {
    for (std::byte* memory : spares) backend_->Free(memory, bytes);
  }
}

void PoolState::InChild() {
  if (calls_ > 0 || backend_->device() != "cpu") {
    abandoned_ = weak_from_this().lock();
  } else {
    mounts_.clear();
  }
}

absl::StatusOr<PoolState::Call> PoolState::BeginCall() {
  if (abandoned_ != nullptr) {
    return absl::FailedPreconditionError(
        "this process inherited the pool through fork() while it was in use or "
        "on a GPU; make a new pool here, or start the process by spawning");
  }
  ++calls_;
  return Call(this, [](PoolState* pool) { --pool->calls_; });
}

absl::StatusOr<std::shared_ptr<BackingStore>> PoolState::OpenBacking(
    const std::string& where) {
  if (where.empty()) return nullptr;
  if (where == kMemoryBacking) {
    return std::make_shared<BackingStore>(NewMemoryMedium(*backend_),
                                          backing_quota_);
  }
  std::error_code ignored;
  const std::string directory = std::filesystem::absolute(where, ignored);
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(mounts_, [](const auto& m) { return m.second.expired(); });
    if (auto store = mounts_[directory].lock()) return store;
  }
  KVTIDE_ASSIGN_OR_RETURN(auto medium, NewFileMedium(where));
  auto store =
      std::make_shared<BackingStore>(std::move(medium), backing_quota_);
  Mount(directory, store);
  return store;
}

void PoolState::Mount(const std::string& directory,
                      const std::shared_ptr<BackingStore>& store) {
  const std::lock_guard lock(mutex_);
  mounts_[directory] = store;
}

absl::Status PoolState::CheckExtents(
    std::span<std::byte* const> extents) const {
  if (memory_ != PoolOptions::Memory::kCaller) {
    return absl::FailedPreconditionError(
        "this pool maps its own memory; create it with Memory::kCaller to lend "
        "it extents");
  }
  for (size_t i = 0; i < extents.size(); ++i) {
    if (extents[i] == nullptr ||
        reinterpret_cast<uintptr_t>(extents[i]) % 64 != 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("extent ", i, " is null or not aligned to 64 bytes"));
    }
  }
  return absl::OkStatus();
}

absl::Status PoolState::AddExtents(std::span<std::byte* const> extents) {
  KVTIDE_RETURN_IF_ERROR(CheckExtents(extents));
  const std::lock_guard lock(mutex_);
  spare_extents_.insert(spare_extents_.end(), extents.begin(), extents.end());
  return absl::OkStatus();
}

absl::StatusOr<PoolState::Scratch> PoolState::BorrowScratch(int64_t bytes) {
  {
    const std::lock_guard lock(mutex_);
    if (std::vector<std::byte*>& spares = spare_scratch_[bytes];
        !spares.empty()) {
      Scratch scratch(spares.back(), {this, bytes});
      spares.pop_back();
      return scratch;
    }
  }
  KVTIDE_ASSIGN_OR_RETURN(std::byte* const memory, backend_->Allocate(bytes));
  scratch_bytes_ += bytes;
  return Scratch(memory, {this, bytes});
}

void PoolState::GiveBack::operator()(std::byte* memory) const {
  const std::lock_guard lock(pool->mutex_);
  pool->spare_scratch_[bytes].push_back(memory);
}

absl::StatusOr<std::vector<std::byte*>> PoolState::TakeExtents(int64_t count) {
  const auto lacking = [&](int64_t left, absl::string_view remedy) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the cache needs ", count, " more extents of ",
                     FormatBytes(extent_bytes_), ", but its pool has ", left,
                     " left; ", remedy, " or release a cache"));
  };
  std::vector<std::byte*> taken;
  {
    const std::lock_guard lock(mutex_);
    const int64_t allowed = max_bytes_ / extent_bytes_ - held_extents_;
    if (count > allowed) return lacking(allowed, "raise max_bytes");
    if (memory_ == PoolOptions::Memory::kCaller) {
      if (count > std::ssize(spare_extents_))
        return lacking(std::ssize(spare_extents_), "add extents");
      taken.assign(spare_extents_.end() - count, spare_extents_.end());
      spare_extents_.resize(spare_extents_.size() - count);
    }
    held_extents_ += count;
  }
  while (std::ssize(taken) < count) {
    const absl::StatusOr<std::byte*> extent = backend_->Allocate(extent_bytes_);
    if (!extent.ok()) {
      held_extents_ -= count - std::ssize(taken);
      for (std::byte* unwanted : taken) ReturnExtent(unwanted);
      return extent.status();
    }
    taken.push_back(*extent);
  }
  return taken;
}

void PoolState::ReturnExtent(std::byte* extent) {
  --held_extents_;
  if (memory_ == PoolOptions::Memory::kOwn) {
    return backend_->Free(extent, extent_bytes_);
  }
  const std::lock_guard lock(mutex_);
  spare_extents_.push_back(extent);
}

void PoolState::Discard(std::byte* memory, int64_t bytes) {
  if (memory_ == PoolOptions::Memory::kOwn) backend_->Discard(memory, bytes);
}

}  // namespace kvtide::internal
