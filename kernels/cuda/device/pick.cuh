// After a first pass over the coarse pages, picks the windows that each block
// of rows is to attend exactly: those most over their share of any row.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_PICK_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_PICK_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/device/merge.cuh"
#include "kernels/cuda/device/windows.cuh"
#include "kernels/cuda/launch.h"

namespace kvtide::kernels::cuda {

using PickShared =
    float[PromptRows(kHeadDims[0])];  // The log of each row's total.

// Over 1 if the window is worth recalling.
KVTIDE_DEVICE float UrgeOf(const Head& head, int slot, int first_row,
                           int end_row, const PickShared& log_totals) {
  const float share = EntryAt(head.table, slot).recall_share;
  if (share == 0) return 0;
  const Extent seers = head.Seers(head.ExtentAt(slot));
  end_row =
      Min(end_row, (seers.position + Max(0, seers.tokens)) * head.part.group);
  float peak = -INFINITY;
  for (int row = first_row; row < end_row; ++row) {
    peak = fmaxf(peak,
                 At(head.LogsOf(slot), row).sum - log_totals[row - first_row]);
  }
  return Exp2(peak) / share;
}

// The same for every head size.
template <int>
KVTIDE_KERNEL(kThreads, 4)
void PickKernel(const void* items) {
  const Part& part = OwnPart(items);
  const int block = Block().x;
  if (Block().y >= part.fresh.keys.heads || block >= part.blocks()) return;
  const Head head(part);
  const int entries = head.table.entries;
  const int first_row = block * part.block_rows();
  const int end_row = Min(first_row + part.block_rows(), part.rows());
  auto& log_totals = Shared<PickShared>();
  for (int row = first_row + Warp(); row < end_row; row += kWarps) {
    const SpanSums all = SumSpans(head, row);
    if (Lane() == 0)
      log_totals[row - first_row] = all.reference + Log2(all.sum);
  }
  for (int i = Thread(); i < part.most_picks; i += kThreads) {
    At(head.PicksOf(block), i) = Pick();
  }
  SyncBlock();

  float* const urges = head.BySlot(part.urges, block);
  for (int slot = Thread(); slot < entries; slot += kThreads) {
    At(urges, slot) = UrgeOf(head, slot, first_row, end_row, log_totals);
  }
  SyncBlock();

  for (int slot = Thread(); slot < entries; slot += kThreads) {
    const float own = At(urges, slot);
    int rank = own > 1 ? 0 : part.most_picks;
    for (int s = 0; s < entries && rank < part.most_picks; ++s) {
      const float other = At(urges, s);
      if (other > own || (other == own && s < slot)) ++rank;
    }
    At(head.BySlot(part.ranks, block), slot) = static_cast<uint8_t>(rank);
    if (rank == part.most_picks) continue;
    const TableEntry& entry = EntryAt(head.table, slot);
    At(head.PicksOf(block), rank) = {slot, entry.position, entry.exact};
  }
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_PICK_CUH_
