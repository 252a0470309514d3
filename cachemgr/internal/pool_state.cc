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
      memory_(options.memory) {}

PoolState::~PoolState() {
  if (staging_ != nullptr) backend_->Free(staging_, kStagingBytes);
  if (recalled_ != nullptr) backend_->Free(recalled_, kRecallBytes);
}

absl::StatusOr<std::shared_ptr<BackingStore>> PoolState::OpenBacking(
    const std::string& where) {
  if (where.empty()) return nullptr;
  if (recalled_ == nullptr) {
    KVTIDE_ASSIGN_OR_RETURN(recalled_, backend_->Allocate(kRecallBytes));
  }
  if (where == kMemoryBacking) {
    return std::make_shared<BackingStore>(NewMemoryMedium(*backend_));
  }
  std::erase_if(mounts_, [](const auto& m) { return m.second.expired(); });
  std::error_code ignored;
  const std::string directory = std::filesystem::absolute(where, ignored);
  if (mounts_.contains(directory)) return mounts_[directory].lock();
  KVTIDE_ASSIGN_OR_RETURN(auto medium, NewFileMedium(where));
  auto store = std::make_shared<BackingStore>(std::move(medium));
  Mount(directory, store);
  return store;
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
  spare_extents_.insert(spare_extents_.end(), extents.begin(), extents.end());
  return absl::OkStatus();
}

absl::Status PoolState::MakeStaging() {
  if (staging_ != nullptr) return absl::OkStatus();
  KVTIDE_ASSIGN_OR_RETURN(staging_, backend_->Allocate(kStagingBytes));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::byte*>> PoolState::TakeExtents(int64_t count) {
  KVTIDE_RETURN_IF_ERROR(MakeStaging());
  std::vector<std::byte*> taken;
  if (memory_ == PoolOptions::Memory::kCaller) {
    if (count > std::ssize(spare_extents_)) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "the cache needs ", count, " more extents of ",
          FormatBytes(extent_bytes_), ", but its pool has ",
          spare_extents_.size(), " left; add extents or release a cache"));
    }
    taken.assign(spare_extents_.end() - count, spare_extents_.end());
    spare_extents_.resize(spare_extents_.size() - count);
    held_extents_ += count;
  }
  while (std::ssize(taken) < count) {
    const absl::StatusOr<std::byte*> extent = backend_->Allocate(extent_bytes_);
    if (!extent.ok()) {
      ReturnExtents(taken);
      return extent.status();
    }
    taken.push_back(*extent);
    ++held_extents_;
  }
  return taken;
}

void PoolState::ReturnExtents(std::span<std::byte* const> extents) {
  held_extents_ -= std::ssize(extents);
  for (std::byte* extent : extents) {
    if (memory_ == PoolOptions::Memory::kCaller) {
      spare_extents_.push_back(extent);
    } else {
      backend_->Free(extent, extent_bytes_);
    }
  }
}

void PoolState::Discard(std::byte* memory, int64_t bytes) {
  if (memory_ == PoolOptions::Memory::kOwn) backend_->Discard(memory, bytes);
}

}  // namespace kvtide::internal
