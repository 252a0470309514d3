#include "cachemgr/buffer.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/status_macros.h"
#include "cachemgr/internal/pool_state.h"

namespace kvtide {

absl::StatusOr<Buffer> Buffer::Create(const Pool& pool, int64_t bytes) {
  bytes = std::max<int64_t>(bytes, 1);
  Buffer buffer;
  buffer.pool_ = pool.state_;
  KVTIDE_ASSIGN_OR_RETURN(std::byte* const memory,
                          pool.state_->backend().Allocate(bytes));
  buffer.data_.reset(memory, [state = pool.state_, bytes](std::byte* start) {
    state->backend().Free(start, bytes);
  });
  return buffer;
}

void Buffer::Write(std::span<const std::byte> from, int64_t offset) const {
  pool_->backend().Upload(data() + offset, from);
}

absl::Status Buffer::Read(std::span<std::byte> to, int64_t offset) const {
  pool_->backend().Download(to, data() + offset);
  pool_->backend().Synchronize();
  return pool_->backend().status();
}

}  // namespace kvtide
