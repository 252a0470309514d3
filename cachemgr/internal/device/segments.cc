#include "cachemgr/internal/device/segments.h"

#include <algorithm>

#include "base/status_macros.h"
#include "kernels/device_table.h"

namespace kvtide::internal {
namespace {

using kernels::CeilDiv;
using kernels::kSegmentBytes;
using kernels::kSegmentEntries;

constexpr int64_t kAllocationBytes = 32 * kSegmentBytes;

}  // namespace

int64_t TableExtents(const Sequence& sequence, int64_t tokens) {
  const int64_t per_extent = sequence.pool.extent_bytes() / kSegmentBytes;
  if (sequence.device == nullptr || !sequence.pool.borrows() ||
      per_extent == 0 || tokens == 0)
    return 0;
  const Layout& layout = *sequence.layout;
  int64_t heads = 0;
  int64_t most_heads = 0;
  int64_t least_bytes = INT64_MAX;
  for (const LayerLayout& layer : layout.layers) {
    heads += layer.kv_heads;
    most_heads = std::max<int64_t>(most_heads, layer.kv_heads);
    least_bytes = std::min(least_bytes, std::ranges::min(layer.rung_bytes));
  }
  // One layer may list all of a step's windows before any is deleted.
  const int64_t windows = layout.geometry.Windows(tokens);
  const int64_t entries =
      heads * layout.sink_pages() +
      std::min(heads * windows, sequence.limits.budget_bytes / least_bytes +
                                    most_heads * windows);
  // Each head has a root, and a segment that is partly filled.
  return CeilDiv(entries / kSegmentEntries + 2 * heads, per_extent);
}

Segments::~Segments() {
  for (std::byte* memory : allocated_) {
    sequence_.backend().Free(memory, kAllocationBytes);
  }
  for (std::byte* extent : pooled_) sequence_.pool.ReturnExtent(extent);
}

std::byte* Segments::TakeLentExtent() {
  if (!sequence_.memory->borrowed().empty())
    return sequence_.memory->DetachBorrowed();
  const auto taken = sequence_.pool.TakeExtents(1);
  return taken.ok() ? pooled_.emplace_back(taken->front()) : nullptr;
}

absl::Status Segments::Reserve(int64_t count, int64_t tokens) {
  while (std::ssize(spare_) < count) {
    std::byte* const extent =
        extents_ < TableExtents(sequence_, tokens) ? TakeLentExtent() : nullptr;
    if (extent != nullptr) {
      ++extents_;
      Add(extent, sequence_.pool.extent_bytes());
      continue;
    }
    KVTIDE_ASSIGN_OR_RETURN(std::byte* const memory,
                            sequence_.backend().Allocate(kAllocationBytes));
    Add(allocated_.emplace_back(memory), kAllocationBytes);
  }
  return absl::OkStatus();
}

void Segments::Add(std::byte* memory, int64_t bytes) {
  for (int64_t i = 0; i < bytes / kSegmentBytes; ++i) {
    spare_.push_back(memory + i * kSegmentBytes);
  }
}

std::byte* Segments::Take() {
  std::byte* const segment = spare_.back();
  spare_.pop_back();
  return segment;
}

int64_t Segments::allocated_bytes() const {
  return std::ssize(allocated_) * kAllocationBytes;
}

}  // namespace kvtide::internal
