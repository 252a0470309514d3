#ifndef KVTIDE_KERNELS_CUDA_SCRATCH_H_
#define KVTIDE_KERNELS_CUDA_SCRATCH_H_

#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "kernels/cuda/work_queue.h"

namespace kvtide::kernels::cuda {

// Device memory that the back end needs for itself. Failing to get it fails the
// queue. Sizes are powers of two, so that the queue's spares fit again.
class Scratch {
 public:
  // `total_bytes` counts this memory for as long as it is held.
  Scratch(WorkQueue& queue, int64_t& total_bytes, int64_t bytes)
      : queue_(queue), total_bytes_(total_bytes) {
    Grow(bytes);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { Release(); }

  std::byte* data() const { return data_; }
  int64_t bytes() const { return bytes_; }

  // If it has to grow, the contents are lost.
  void Grow(int64_t bytes) {
    if (bytes <= bytes_) return;
    bytes = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes)));
    const absl::StatusOr<std::byte*> memory = queue_.Allocate(bytes);
    if (!queue_.Check(memory.status())) return;
    Release();
    data_ = *memory;
    bytes_ = bytes;
    total_bytes_ += bytes_;
  }

  // Work that is already queued may go on using it.
  void Release() {
    if (data_ != nullptr) queue_.Free(std::exchange(data_, nullptr), bytes_);
    total_bytes_ -= std::exchange(bytes_, 0);
  }

 private:
  WorkQueue& queue_;
  int64_t& total_bytes_;
  std::byte* data_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_SCRATCH_H_
