// The kernels that change a head's table, and that read its statistics out. A
// thread block takes one table. They are the same for every head size.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_TABLES_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_TABLES_CUH_

#include <cstdint>

#include "kernels/cuda/device/windows.cuh"
#include "kernels/cuda/launch.h"

namespace kvtide::kernels::cuda {

using EditShared = int[kWarps];  // The entries that each warp keeps.

// Other threads may be changing the table, but no entry's position.
KVTIDE_DEVICE void Replace(const TableRef& table, const TableEntry& changed) {
  int low = 0;
  for (int high = table.entries - 1; low < high;) {
    const int middle = (low + high) / 2;
    EntryAt(table, middle).position < changed.position ? low = middle + 1
                                                       : high = middle;
  }
  TableEntry& entry = EntryAt(table, low);
  TableEntry replacement = changed;
  replacement.drawn = entry.drawn;
  entry = replacement;
}

KVTIDE_DEVICE void CloseGaps(const TableRef& table) {
  auto& kept_by = Shared<EditShared>();
  int kept = 0;
  for (int first = 0; first < table.entries; first += kThreads) {
    TableEntry entry;
    if (first + Thread() < table.entries)
      entry = EntryAt(table, first + Thread());
    const uint32_t keepers = Ballot(entry.tokens > 0);
    SyncBlock();
    if (Lane() == 0) kept_by[Warp()] = CountBits(keepers);
    SyncBlock();
    int slot = kept + CountBits(keepers & ((1U << Lane()) - 1));
    for (int w = 0; w < kWarps; ++w) {
      if (w < Warp()) slot += kept_by[w];
      kept += kept_by[w];
    }
    if (entry.tokens > 0) EntryAt(table, slot) = entry;
  }
}

template <int>
KVTIDE_KERNEL(kThreads, 4)
void EditKernel(const void* items) {
  const Edit& edit = At(static_cast<const Edit*>(items), Block().x);
  TableRoot& root = At(edit.before.root);
  if (edit.is_new && Thread() == 0) {
    root.totals = {};
    root.magnitudes = {};
  }
  for (int i = Thread(); i < edit.segment_count; i += kThreads) {
    root.segments[edit.first_segment + i] = At(edit.segments, i);
  }
  for (int i = Thread(); i < edit.changed_count; i += kThreads) {
    Replace(edit.before, At(edit.changed, i));
  }
  SyncBlock();
  if (edit.erased_count > 0) CloseGaps(edit.before);
  const int end = edit.before.entries - edit.erased_count;
  for (int i = Thread(); i < edit.added_count; i += kThreads) {
    EntryAt(edit.before, end + i) = At(edit.added, i);
  }
}

template <int>
KVTIDE_KERNEL(kThreads, 4)
void CollectKernel(const void* items) {
  const Collection& item = At(static_cast<const Collection*>(items), Block().x);
  for (int slot = Thread(); slot < item.table.entries; slot += kThreads) {
    Drawn& drawn = EntryAt(item.table, slot).drawn;
    At(item.drawn, slot) = drawn;
    drawn.recalls = 0;
  }
  if (Thread() != 0) return;
  TableRoot& root = At(item.table.root);
  At(item.root) = {root.totals, root.magnitudes};
  root.totals = {};
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_TABLES_CUH_
