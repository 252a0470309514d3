#ifndef KVTIDE_CACHEMGR_INTERNAL_DEVICE_SEGMENTS_H_
#define KVTIDE_CACHEMGR_INTERNAL_DEVICE_SEGMENTS_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "cachemgr/internal/sequence.h"

namespace kvtide::internal {

// The extents that a sequence's tables on a device may take, beside those of
// its pages, on the way to `tokens`.
int64_t TableExtents(const Sequence& sequence, int64_t tokens);

// The memory of a sequence's tables on a device. Where memory is lent, to the
// sequence or to its pool, it takes some of that, since the lender may have
// left no other.
class Segments {
 public:
  explicit Segments(Sequence& sequence) : sequence_(sequence) {}
  Segments(const Segments&) = delete;
  Segments& operator=(const Segments&) = delete;
  ~Segments();

  // Makes sure of `count` for Take, in a step that ends at `tokens`.
  absl::Status Reserve(int64_t count, int64_t tokens);
  std::byte* Take();
  // Work that is already queued may go on using it.
  void GiveBack(std::byte* segment) { spare_.push_back(segment); }

  // What lies outside any extent.
  int64_t allocated_bytes() const;

 private:
  std::byte* TakeLentExtent();  // Null if there is none.
  void Add(std::byte* memory, int64_t bytes);

  Sequence& sequence_;
  std::vector<std::byte*> spare_;
  std::vector<std::byte*> allocated_;
  std::vector<std::byte*> pooled_;
  int64_t extents_ = 0;
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_DEVICE_SEGMENTS_H_
