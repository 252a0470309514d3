// Finding a head's windows in its table.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_WINDOWS_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_WINDOWS_CUH_

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/device/slices.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/device_table.h"

namespace kvtide::kernels::cuda {

KVTIDE_DEVICE int Min(int a, int b) { return a < b ? a : b; }
KVTIDE_DEVICE int Max(int a, int b) { return a < b ? b : a; }

KVTIDE_DEVICE TableEntry& EntryAt(const TableRef& table, uint32_t slot) {
  return At(At(At(table.root).segments.data(), slot / kSegmentEntries),
            slot % kSegmentEntries);
}

KVTIDE_DEVICE const Part& OwnPart(const void* items) {
  return At(static_cast<const Part*>(items), Block().z);
}

// Consecutive positions.
struct Extent {
  int position;
  int tokens;
};

// What the thread block's KV head attends: the entries of its table, and in the
// slot after those, the job's tokens that continue a window.
class Head {
 public:
  KVTIDE_DEVICE explicit Head(const Part& part)
      : part(part), table(At(part.tables, Block().y)) {}

  // Of the entry that the job continues; -1 if there is none.
  KVTIDE_DEVICE int OpenSlot() const {
    const int slot = part.position < part.spec.sink_tokens
                         ? part.position / part.spec.window_tokens
                         : table.entries - part.opened - 1;
    if (slot < 0) return -1;
    const TableEntry& entry = EntryAt(table, slot);
    const int held = part.position - entry.position;
    return held > 0 && held < entry.tokens ? slot : -1;
  }

  // It may have no tokens, or fewer than none.
  KVTIDE_DEVICE Extent ExtentAt(int slot) const {
    const bool continues = slot == table.entries;
    if (continues && (slot = OpenSlot()) < 0) return {0, 0};
    const TableEntry& entry = EntryAt(table, slot);
    const int first = continues ? part.position : entry.position;
    const int end = first < part.position
                        ? part.position
                        : part.position + static_cast<int>(part.queries.tokens);
    return {first, Min(entry.position + entry.tokens, end) - first};
  }

  // The part's tokens that can see any of those.
  KVTIDE_DEVICE Extent Seers(const Extent& window) const {
    const int start = window.position - part.first_position();
    const int first = Max(0, start);
    if (window.tokens <= 0) return {first, 0};
    const int64_t end =
        part.spec.SeenUntil(window.position + window.tokens - 1) -
        part.first_position();
    return {first,
            (end > part.tokens ? part.tokens : static_cast<int>(end)) - first};
  }

  // The head's place in an array of scratch that has `count` for each.
  template <typename T>
  KVTIDE_DEVICE T* Own(T* scratch, int64_t count) const {
    return scratch + Block().y * count;
  }
  KVTIDE_DEVICE WindowLogs* LogsOf(int slot) const {
    return Own(part.window_logs, int64_t{part.slots} * part.rows()) +
           int64_t{slot} * part.rows();
  }
  KVTIDE_DEVICE SpanSums& SumsOf(int span, int row) const {
    return At(Own(part.span_sums, part.spans() * part.rows()),
              span * part.rows() + row);
  }
  KVTIDE_DEVICE float* OutputOf(int span, int row) const {
    const int64_t dim = part.spec.value_dim;
    return Own(part.outputs, dim * part.spans() * part.rows()) +
           dim * (span * part.rows() + row);
  }
  KVTIDE_DEVICE RowSums& TotalsOf(int row) const {
    return At(Own(part.row_sums, part.rows()), row);
  }
  KVTIDE_DEVICE Pick* PicksOf(int block) const {
    return Own(part.picks, part.blocks() * part.most_picks) +
           block * part.most_picks;
  }
  template <typename T>
  KVTIDE_DEVICE T* BySlot(T* scratch, int block) const {
    return Own(scratch, int64_t{part.blocks()} * part.slots) +
           int64_t{block} * part.slots;
  }

  // The exact page that a block of rows attends in a slot's place; or null.
  KVTIDE_DEVICE const std::byte* Recalled(int block, int slot) const {
    return part.picked ? Picked(block, slot) : nullptr;
  }
  KVTIDE_DEVICE const std::byte* Picked(int block, int slot) const {
    const int rank = At(BySlot(part.ranks, block), slot);
    return rank < part.most_picks ? At(PicksOf(block), rank).exact : nullptr;
  }

  KVTIDE_DEVICE int QueryHead(int row) const {
    return Block().y * part.group + row % part.group;
  }
  KVTIDE_DEVICE int TokenOf(int row) const {  // In the job.
    return part.first_token + row / part.group;
  }

  const Part& part;
  const TableRef table;
};

// The work of one thread block of an attention kernel.
struct Task {
  // Which one `Block().x` is, among those of `kernel`.
  KVTIDE_DEVICE Task(const Part& part, Kernel kernel, int block_rows) {
    const int blocks = CeilDiv(part.rows(), block_rows);
    first_row = Block().x % blocks * block_rows;
    end_row = Min(first_row + block_rows, part.rows());
    block = first_row / part.block_rows();
    const int bands = Bands(part.spec.value_dim);
    band = Block().x / blocks % bands;
    offset = Block().x / blocks / bands;
    if (Block().y >= part.fresh.keys.heads) return;
    for (int k = 0; k < kKinds && kind < 0; ++k) {
      if (part.KernelOf(k) != kernel) continue;
      stride = part.first_span[k + 1] - part.first_span[k];
      span = part.first_span[k] + offset;
      offset < stride ? kind = k : offset -= stride;
    }
  }

  int kind = -1;  // -1 if there is nothing to do.
  int first_row;
  int end_row;
  int block;  // The Part's block that has those rows.
  int band;
  int span = 0;
  int offset;  // How far its first slot is from the last.
  int stride = 0;
};

// The values' slices in a band, and the first of them in a task's.
template <int D>
inline constexpr int kBandSlices = ValueDim(D) /
                                   Bands(ValueDim(D)) / kSliceChannels;
template <int D>
KVTIDE_DEVICE int FirstSlice(const Task& task) {
  return Bands(ValueDim(D)) == 1 ? 0 : task.band * kBandSlices<D>;
}

// By a warp. Once the picks are made, only the spans that they lie in change.
KVTIDE_DEVICE bool IsDue(const Part& part, const Task& task) {
  if (task.kind < 0 || !part.picked) return task.kind >= 0;
  const Head head(part);
  bool changes = false;
  for (int i = Lane(); i < part.most_picks; i += kLanes) {
    const Pick pick = At(head.PicksOf(task.block), i);
    changes |= pick.exact != nullptr &&
               (head.table.entries - pick.slot) % task.stride == task.offset;
  }
  return Ballot(changes) != 0;
}

struct Window {
  Extent extent;
  ShapedPage keys;
  ShapedPage values;
};

// A warp's walk through the windows of a task that its rows can see. Several
// warps may share them out. Each lane looks at one slot in 32.
template <int D, int Kind>
class Walk {
 public:
  KVTIDE_DEVICE Walk(const Head& head, const Task& task, int walker,
                     int walkers)
      : head_(head),
        task_(task),
        stride_(task.stride * walkers),
        base_(head.table.entries - task.offset - task.stride * walker +
              kLanes * stride_) {}

  // Gives its slot, or -1 at the end.
  KVTIDE_DEVICE int Next() {
    while (wanted_ == 0) {
      if (base_ < kLanes * stride_) return -1;
      base_ -= kLanes * stride_;
      wanted_ = Ballot(Wants(base_ - Lane() * stride_));
    }
    const int slot = base_ - LowestBit(wanted_) * stride_;
    wanted_ &= wanted_ - 1;
    MarkPath<kWalkMark>();
    return slot;
  }

  KVTIDE_DEVICE Window WindowAt(int slot) const {
    return Kind == kCodedKind ? Coded(slot) : Any(slot);
  }

 private:
  KVTIDE_DEVICE bool Wants(int slot) const {
    if (slot < 0) return false;
    const Extent seers = head_.Seers(head_.ExtentAt(slot));
    const int group = head_.part.group;
    if (seers.tokens <= 0 || seers.position * group >= task_.end_row ||
        (seers.position + seers.tokens) * group <= task_.first_row)
      return false;
    if (slot == head_.table.entries ||
        head_.Recalled(task_.block, slot) != nullptr)
      return task_.kind == kPlainKind;
    const TableEntry& entry = EntryAt(head_.table, slot);
    return task_.kind == KindOf(entry.key_format, entry.value_format);
  }

  KVTIDE_DEVICE Window Make(Extent extent, const Page& keys,
                            const Page& values) const {
    const auto [position, tokens] = extent;
    return {extent,
            {keys, Role::kKeys, tokens, position, head_.part.rope},
            {values, Role::kValues, tokens, position}};
  }

  template <Role R>
  static KVTIDE_DEVICE Page PageAt(const std::byte* codes, std::byte* scales,
                                   Format format) {
    return {const_cast<std::byte*>(codes), scales,
            PageDim(R, D) * ElementBytes(HotDType(format)), format};
  }

  KVTIDE_DEVICE Window Stored(Extent extent, const TableEntry& entry) const {
    return Make(extent,
                PageAt<Role::kKeys>(entry.key_codes, entry.key_scales,
                                    entry.key_format),
                PageAt<Role::kValues>(entry.value_codes, entry.value_scales,
                                      entry.value_format));
  }

  KVTIDE_DEVICE Window Coded(int slot) const {
    const TableEntry& entry = EntryAt(head_.table, slot);
    return Stored({entry.position, entry.tokens}, entry);
  }

  KVTIDE_DEVICE Window Any(int slot) const {
    const Part& part = head_.part;
    const Extent extent = head_.ExtentAt(slot);
    if (const int token = extent.position - part.position; token >= 0) {
      return Make(extent, CallerPage(part.fresh.keys, token, Block().y),
                  CallerPage(part.fresh.values, token, Block().y));
    }
    if (const std::byte* exact = head_.Recalled(task_.block, slot)) {
      const Page keys = PageAt<Role::kKeys>(exact, nullptr, part.exact_format);
      return Make(extent, keys,
                  PageAt<Role::kValues>(
                      exact + part.spec.window_tokens * keys.row_bytes, nullptr,
                      keys.format));
    }
    return Stored(extent, EntryAt(head_.table, slot));
  }

  const Head& head_;
  const Task& task_;
  const int stride_;
  int base_;
  uint32_t wanted_ = 0;
};

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_WINDOWS_CUH_
