// Attention for one token, straight over pages of any format. A thread block
// takes four query heads through one span. Its warps share out the windows, and
// read each page once for all four heads.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_DECODE_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_DECODE_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/device/page_products.cuh"
#include "kernels/cuda/device/softmax.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/launch.h"

namespace kvtide::kernels::cuda {

static_assert(kWarps == kDecodeRows, "Warp h prepares and finishes head h.");

template <int D>
struct DecodeShared {
  DecodeQueries<D> queries;
  // A warp's results take the place of its working memory.
  union {
    WarpSpace<D> space;
    struct {
      LaneChannels<D> outputs[kDecodeRows][kLanes];
      RowSum sums[kDecodeRows];
    } result;
  } warps[kWarps];
};

template <int D>
KVTIDE_DEVICE void PrepareQuery(const QueryBlock& block, int first_row,
                                DecodeQueries<D>& queries) {
  constexpr int kOwn = D / kLanes;
  const int h = Warp();
  const int first = Lane() * kOwn;
  float own[kOwn];
  KVTIDE_UNROLL
  for (int i = 0; i < kOwn; ++i) {
    own[i] = QueryOf(block, first_row + h, first + i);
    queries.plain[first + i].at[h] = own[i];
  }
  RotateRows<D>(own);
  float largest[1] = {};
  KVTIDE_UNROLL
  for (const float x : own) largest[0] = fmaxf(largest[0], fabsf(x));
  WarpMax(largest);
  const float per_step = largest[0] > 1e-35F ? 127 / largest[0] : 0;
  float level_sum[1] = {};
  KVTIDE_UNROLL
  for (int i = 0; i < kOwn; ++i) {
    const int c = first + i;
    const float level = fminf(fmaxf(rintf(own[i] * per_step), -127), 127);
    queries.rotated[c].at[h] = own[i];
    reinterpret_cast<int8_t*>(&queries.levels[c / 4].at[h])[c % 4] =
        static_cast<int8_t>(level);
    level_sum[0] += level;
  }
  WarpSum(level_sum);
  if (Lane() != 0) return;
  queries.step.at[h] = largest[0] / 127;
  queries.level_sum.at[h] = level_sum[0];
}

// Starts a tide page on its way from memory, before the warp needs it.
template <int D>
KVTIDE_DEVICE void PrefetchCodes(const Page& page) {
  constexpr int kLineBytes = 128;
  if (!IsTide(page.format)) return;
  const int bytes = kPageTokens * D * TideBits(page.format) / 8;
  for (int at = Lane() * kLineBytes; at < bytes; at += kLanes * kLineBytes) {
    Prefetch(page.codes + at);
  }
  if (Lane() == kLanes - 1) Prefetch(page.scales);
}

// Warp h merges what all the warps have gathered for head h.
template <int D>
KVTIDE_DEVICE void MergeWarps(const QueryBlock& block, int span, int first_row,
                              const DecodeShared<D>& shared) {
  const int h = Warp();
  RowSum total = {kNoLogit, 0};
  for (const auto& warp : shared.warps) {
    total.max = fmaxf(total.max, warp.result.sums[h].max);
  }
  LaneChannels<D> output = {};
  for (const auto& warp : shared.warps) {
    const float factor = Exp(warp.result.sums[h].max - total.max);
    const LaneChannels<D> part = warp.result.outputs[h][Lane()];
    total.sum += factor * warp.result.sums[h].sum;
    KVTIDE_UNROLL
    for (int i = 0; i < D / kLanes; ++i) output.at[i] += factor * part.at[i];
  }
  StoreSpan<D>(block, span, first_row + h, output, total);
}

template <int D>
KVTIDE_KERNEL(D == 256 ? 2 : 3)
void DecodeKernel(const void* items) {
  constexpr int kOwn = D / kLanes;
  const QueryBlock block = At(static_cast<const QueryBlock*>(items), Block().z);
  const int span = Block().y;
  const int first_row = Block().x * kDecodeRows;
  if (block.tokens > 1 || span >= block.spans || first_row >= block.rows)
    return;
  const Job& job = At(block.job);
  auto& shared = Shared<DecodeShared<D>>();
  PrepareQuery(block, first_row, shared.queries);
  SyncBlock();

  auto& own = shared.warps[Warp()];
  RunningSoftmax<kDecodeRows> softmax(block, first_row);
  DecodeOutput<D> plain = {};
  DecodeOutput<D> rotated = {};
  const int end = block.SpanStart(span + 1);
  for (int w = block.SpanStart(span) + Warp(); w < end; w += kWarps) {
    const WindowView& window = WindowOf(job, block.first_window + w);
    PrefetchCodes<D>(window.values);
    if (w + kWarps < end) {
      PrefetchCodes<D>(WindowOf(job, block.first_window + w + kWarps).keys);
    }
    PerHead<float> weights = KeyProducts(PageOf(job, window, Role::kKeys),
                                         shared.queries, own.space);
    float rescale[kDecodeRows];
    softmax.Add(block, w, window, weights.at, rescale);
    KVTIDE_UNROLL
    for (int i = 0; i < kDecodeRows * kOwn; ++i) {
      plain[i] *= rescale[i / kOwn];
      rotated[i] *= rescale[i / kOwn];
    }
    GatherPage(PageOf(job, window, Role::kValues), weights, own.space, plain,
               rotated);
    SyncWarp();
  }

  UnrotateRows<D>(rotated);
  KVTIDE_UNROLL
  for (int i = 0; i < kDecodeRows * kOwn; ++i) {
    own.result.outputs[i / kOwn][Lane()].at[i % kOwn] = plain[i] + rotated[i];
  }
  KVTIDE_UNROLL
  for (int h = 0; h < kDecodeRows; ++h) {
    if (Lane() == h) own.result.sums[h] = {softmax.max[h], softmax.sum[h]};
  }
  SyncBlock();
  MergeWarps(block, span, first_row, shared);
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_DECODE_CUH_
