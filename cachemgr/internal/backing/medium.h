// Where a backing store keeps its bytes, and the seam for injecting its faults.

#ifndef KVTIDE_CACHEMGR_INTERNAL_BACKING_MEDIUM_H_
#define KVTIDE_CACHEMGR_INTERNAL_BACKING_MEDIUM_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace kvtide::internal {

// No write or read crosses a multiple of this.
inline constexpr int64_t kMediumChunkBytes = 1 << 20;

// Writes and reads of different bytes may run at once.
class Medium {
 public:
  virtual ~Medium() = default;

  // If so, Write is called on a thread of its own.
  virtual bool is_file() const = 0;
  // If so, Address tells where the bytes that were written lie.
  virtual bool in_memory() const { return false; }
  virtual std::byte* Address(int64_t /*offset*/) { return nullptr; }

  virtual absl::Status Write(int64_t offset,
                             std::span<const std::byte> bytes) = 0;
  // Gives as many bytes as `room` has: in there, or where they already lie.
  virtual absl::StatusOr<std::span<const std::byte>> Read(
      int64_t offset, std::span<std::byte> room) = 0;
  // Says that a Read will come, which the medium may begin on. It never waits.
  virtual void ReadAhead(int64_t /*offset*/, int /*bytes*/) {}
  // Gives all its space back.
  virtual void Clear() = 0;
};

// The host's memory, pinned if `backend` is a GPU's.
std::unique_ptr<Medium> NewMemoryMedium(kernels::Backend& backend);

// A file in `directory` that has no name, so it goes when the process does.
absl::StatusOr<std::unique_ptr<Medium>> NewFileMedium(
    const std::string& directory);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_BACKING_MEDIUM_H_
