// Attention for many rows. The warps of a thread block share out the rows, and
// go through the windows of a span together. Each expands a slice or two of a
// window into shared memory, for all of them, and fetches the next window's
// while it multiplies.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_PROMPT_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_PROMPT_CUH_

#include "kernels/cuda/device/operands.cuh"
#include "kernels/cuda/device/softmax.cuh"
#include "kernels/cuda/device/windows.cuh"
#include "kernels/cuda/launch.h"

namespace kvtide::kernels::cuda {

template <int D>
struct ExpandedWindow {
  static constexpr int kSlices = D / kSliceChannels;
  static constexpr int kUnits = kSlices + kBandSlices<D>;

  KVTIDE_DEVICE Slice Read(int unit) const {
    Slice slice;
    KVTIDE_UNROLL
    for (int j = 0; j < 4; ++j) slice.lines[j] = units[unit][j][Lane()];
    return slice;
  }

  Line units[kUnits][4][kLanes];  // The keys' slices, then the band's.
  Extent extent;
  float key_factor;
};

template <int D>
struct PromptShared {
  // With two, a window can be written while slower warps read the last.
  static constexpr int kBuffers = D <= 128 ? 2 : 1;

  QueryTile<D, 1> queries[kPromptWarps][PromptTiles(D)];
  ExpandedWindow<D> windows[kBuffers];
};

// The slices of a window that are one warp's to expand.
template <int D, typename Operands>
class WarpSlices {
 public:
  KVTIDE_DEVICE void Fetch(const Window& window, const Task& task) {
    extent_ = window.extent;
    key_format_ = window.keys.page.format;
    value_format_ = window.values.page.format;
    ForEach([&](auto type, int unit, Fetched& raw) {
      const bool keys = unit < kSlices;
      raw = decltype(type)::type::Fetch(
          keys ? window.keys : window.values,
          keys ? unit : FirstSlice<D>(task) + unit - kSlices);
    });
  }

  KVTIDE_DEVICE void Expand(ExpandedWindow<D>& to) {
    ForEach([&](auto type, int unit, Fetched& raw) {
      const typename decltype(type)::type reader(raw);
      const Slice slice = reader.Expand(raw);
      KVTIDE_UNROLL
      for (int j = 0; j < 4; ++j) to.units[unit][j][Lane()] = slice.lines[j];
      if (unit != 0 || Lane() != 0) return;
      to.extent = extent_;
      to.key_factor = reader.factor();
    });
  }

 private:
  static constexpr int kSlices = ExpandedWindow<D>::kSlices;
  static constexpr int kUnits = ExpandedWindow<D>::kUnits;
  static constexpr int kOwn = CeilDiv(kUnits, kPromptWarps);

  template <typename Use>
  KVTIDE_DEVICE void ForEach(Use use) {
    KVTIDE_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const int unit = i * kPromptWarps + Warp();
      const auto with_own = [&](auto type) { use(type, unit, raw_[i]); };
      if (unit < kSlices) {
        Operands::template WithReader<D, Role::kKeys>(key_format_, with_own);
      } else if (unit < kUnits) {
        Operands::template WithReader<D, Role::kValues>(value_format_,
                                                        with_own);
      }
    }
  }

  Extent extent_ = {};
  Format key_format_ = Format::kF32;
  Format value_format_ = Format::kF32;
  Fetched raw_[kOwn];
};

template <int D, typename Operands>
KVTIDE_DEVICE void AttendBlock(const Part& part, const Task& task) {
  constexpr int kTiles = PromptTiles(D);
  constexpr int kSlices = D / kSliceChannels;
  constexpr int kBuffers = PromptShared<D>::kBuffers;
  const Head head(part);
  auto& shared = Shared<PromptShared<D>>();
  const int first_row = task.first_row + Warp() * kTiles * kTileRows;
  const bool has_rows = first_row < task.end_row;
  QueryTile<D, 1>* const queries = shared.queries[Warp()];
  KVTIDE_NO_UNROLL
  for (int row = 0; has_rows && row < kTiles * kTileRows;
       row += queries->kRowsAtOnce) {
    queries[row / kTileRows].template Load<Operands>(
        head, task, first_row + row, row % kTileRows);
  }

  WarpAttention<D, kTiles, Operands> attention(head, task, first_row, queries);
  Walk<D, Operands::kKind> walk(head, task, 0, 1);
  int slot = -1;  // Of the window that is in `buffer`.
  for (int buffer = 0;; buffer = (buffer + 1) % kBuffers) {
    WarpSlices<D, Operands> slices;
    const auto fetch_next = [&] {
      if ((slot = walk.Next()) >= 0) slices.Fetch(walk.WindowAt(slot), task);
    };
    if (slot >= 0 && has_rows) {
      const ExpandedWindow<D>& window = shared.windows[buffer];
      KVTIDE_UNROLL
      for (int s = 0; s < kSlices; ++s) attention.MeetKeys(s, {window.Read(s)});
      attention.Weigh(slot, window.extent, window.key_factor);
      fetch_next();  // Only now are there registers for it.
      KVTIDE_UNROLL
      for (int s = 0; s < kBandSlices<D>; ++s) {
        attention.GatherValues(s, {window.Read(kSlices + s)});
      }
    } else {
      fetch_next();
    }
    if (slot < 0) break;
    if (kBuffers == 1) SyncBlock();
    slices.Expand(shared.windows[(buffer + 1) % kBuffers]);
    SyncBlock();
  }
  attention.Store(task);
}

template <int D>
KVTIDE_KERNEL(kPromptWarps* kLanes, 1)
void PromptKernel(const void* items) {
  const Part& part = OwnPart(items);
  const Task task(part, Kernel::kPrompt, PromptRows(D));
  if (!IsDue(part, task)) return;
  WithOperands(part, task.kind, [&](auto operands) {
    AttendBlock<D, decltype(operands)>(part, task);
  });
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_PROMPT_CUH_
