// Internal: for the project's own programs, which have no tensor library to put
// their arrays on a device.

#ifndef KVTIDE_CACHEMGR_BUFFER_H_
#define KVTIDE_CACHEMGR_BUFFER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cachemgr/pool.h"

namespace kvtide {

// Memory on a pool's device, outside any budget. Copies of a Buffer share it.
// Writes and reads take their turn among the pool's other work.
class Buffer {
 public:
  static absl::StatusOr<Buffer> Create(const Pool& pool, int64_t bytes);

  std::byte* data() const { return data_.get(); }

  void Write(std::span<const std::byte> from, int64_t offset = 0) const;
  // Waits for the device.
  absl::Status Read(std::span<std::byte> to, int64_t offset = 0) const;

 private:
  Buffer() = default;

  std::shared_ptr<internal::PoolState> pool_;
  std::shared_ptr<std::byte> data_;
};

}  // namespace kvtide

#endif  // KVTIDE_CACHEMGR_BUFFER_H_
