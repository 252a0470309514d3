// Attention for one tile of rows. The warps of a thread block share out the
// windows of a span, and each takes its pages from memory straight into the
// tensor cores' registers.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_DECODE_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_DECODE_CUH_

#include <cstdint>

#include "kernels/cuda/device/operands.cuh"
#include "kernels/cuda/device/softmax.cuh"
#include "kernels/cuda/device/windows.cuh"
#include "kernels/cuda/launch.h"

namespace kvtide::kernels::cuda {

template <int D, int Terms>
struct DecodeShared {
  QueryTile<D, Terms> queries;
  Gathered<kBandSlices<D>, 1> relay[kLanes];  // From each warp to the next.
};

template <int D>
struct GeneralShared {
  DecodeShared<D, 2> common;
  SliceTerms rooms[kWarps];
};

// Starts a tide page on its way from memory, before the warp needs it.
template <int D>
KVTIDE_DEVICE void PrefetchCodes(const Page& page) {
  constexpr int kLineBytes = 128;
  const int at = Lane() * kLineBytes;
  if (at < kPageTokens * D * TideBits(page.format) / 8)
    Prefetch(page.codes + at);
  if (Lane() == 0) Prefetch(page.scales);
}

// With more, the loads that the compiler hoists would not fit the registers.
inline constexpr int kMostUnrolledSlices = 8;

template <int Slices, typename Body>
KVTIDE_DEVICE void ForSlices(Body body) {
  constexpr int kAtOnce = Slices <= kMostUnrolledSlices ? Slices : 2;
  KVTIDE_NO_UNROLL
  for (int first = 0; first < Slices; first += kAtOnce) {
    KVTIDE_UNROLL
    for (int s = 0; s < kAtOnce; ++s) body(Slices == kAtOnce ? s : first + s);
  }
}

// Calls `use(i, terms)` for each slice of a page of role R as keys, or of a
// band of it as values, and gives the page's factor.
template <int D, typename Operands, Role R, Role As = R, typename Use>
KVTIDE_DEVICE float ReadPage(const ShapedPage& of, const Task& task, Use use) {
  constexpr int kDim = PageDim(R, D);
  constexpr int kSlices =
      As == Role::kKeys ? kDim / kSliceChannels : kBandSlices<D>;
  const int base = As == Role::kKeys ? 0 : FirstSlice<D>(task);
  float factor = 1;
  if constexpr (Operands::kTerms == 2) {
    ForSlices<kSlices>([&](int s) {
      Slice terms[2];
      ReadTerms<kDim, As>(of, base + s,
                          Shared<GeneralShared<D>>().rooms[Warp()], terms);
      use(s, terms);
    });
  } else {
    Operands::template WithReader<kDim, R, As>(of.page.format, [&](auto type) {
      using Reader = typename decltype(type)::type;
      const Fetched first = Reader::Fetch(of, base);
      const Reader reader(first);
      factor = reader.factor();
      ForSlices<kSlices>([&](int s) {
        const bool is_fetched = kSlices <= kMostUnrolledSlices && s == 0;
        const Slice terms[1] = {
            reader.Expand(is_fetched ? first : Reader::Fetch(of, base + s))};
        use(s, terms);
      });
    });
  }
  return factor;
}

template <int D, typename Operands>
KVTIDE_DEVICE void AttendTile(const Part& part, const Task& task) {
  const Head head(part);
  auto& shared = Shared<DecodeShared<D, Operands::kTerms>>();
  KVTIDE_NO_UNROLL
  for (int row = 0; row < kTileRows / kWarps;
       row += shared.queries.kRowsAtOnce) {
    const int place = Warp() * kTileRows / kWarps + row;
    shared.queries.template Load<Operands>(head, task, task.first_row + place,
                                           place);
  }
  Walk<D, Operands::kKind> walk(head, task, Warp(), kWarps);
  int slot = walk.Next();
  SyncBlock();

  WarpAttention<D, 1, Operands> attention(head, task, task.first_row,
                                          &shared.queries);
  while (slot >= 0) {
    const int next = walk.Next();
    if (Operands::kKind == kCodedKind && next >= 0) {
      PrefetchCodes<KeyDim(D)>(walk.WindowAt(next).keys.page);
      PrefetchCodes<ValueDim(D)>(walk.WindowAt(next).values.page);
    }
    const Window window = walk.WindowAt(slot);
    float factor = ReadPage<D, Operands, Role::kKeys>(
        window.keys, task, [&](int s, const auto& keys) {
          attention.MeetKeys((D - KeyDim(D)) / kSliceChannels + s, keys);
        });
    if constexpr (IsLatent(D)) {
      attention.AddProducts(factor, [&] {
        return ReadPage<D, Operands, Role::kValues, Role::kKeys>(
            walk.WindowAt(slot).values, task,
            [&](int s, const auto& latent) { attention.MeetKeys(s, latent); });
      });
      factor = 1;
    }
    attention.Weigh(slot, window.extent, factor);
    // There are too few registers to keep its page until now.
    ReadPage<D, Operands, Role::kValues>(
        walk.WindowAt(slot).values, task,
        [&](int s, const auto& values) { attention.GatherValues(s, values); });
    slot = next;
  }

  KVTIDE_NO_UNROLL
  for (int turn = 0; turn < kWarps; ++turn) {
    if (turn > 0) SyncBlock();
    if (turn != Warp()) continue;
    if (turn > 0) attention.gathered.Join(shared.relay[Lane()]);
    shared.relay[Lane()] = attention.gathered;
  }
  if (Warp() == kWarps - 1) attention.Store(task);
}

template <int D>
KVTIDE_KERNEL(kThreads, D <= 96 ? 3 : 2)
void DecodeKernel(const void* items) {
  const Part& part = OwnPart(items);
  const Task task(part, Kernel::kDecode, kTileRows);
  if (!IsDue(part, task)) return;
  WithOperands(part, task.kind, [&](auto operands) {
    AttendTile<D, decltype(operands)>(part, task);
  });
}

// For all that the other two kernels cannot read, in steps of any length.
template <int D>
KVTIDE_KERNEL(kThreads, 2)
void GeneralKernel(const void* items) {
  const Part& part = OwnPart(items);
  const Task task(part, Kernel::kGeneral, kTileRows);
  if (IsDue(part, task)) AttendTile<D, GeneralOperands>(part, task);
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_DECODE_CUH_
