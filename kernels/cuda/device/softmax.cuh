// What the attention kernels share: a block's rows and windows, and a warp's
// running softmax.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_SOFTMAX_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_SOFTMAX_CUH_

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/device/pages.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/launch.h"

namespace kvtide::kernels::cuda {

// `index` counts from the job's first window.
KVTIDE_DEVICE const WindowView& WindowOf(const Job& job, int index) {
  return index < job.lasting ? At(job.lasting_windows, index)
                             : At(job.other_windows, index - job.lasting);
}

KVTIDE_DEVICE ShapedPage PageOf(const Job& job, const WindowView& window,
                                Role role) {
  return {role == Role::kKeys ? window.keys : window.values, role,
          window.tokens, window.position, job.rope};
}

// A channel of a row's query, scaled; 0 if the block has no such row.
KVTIDE_DEVICE float QueryOf(const QueryBlock& block, int row, int channel) {
  if (row >= block.rows) return 0;
  const Job& job = At(block.job);
  const Tokens& queries = job.queries;
  return job.spec.scale *
         LoadNumber(queries.Row(block.first_token + row / queries.heads,
                                row % queries.heads),
                    queries.dtype, channel);
}

// The softmax of R consecutive rows, as one warp takes it through windows. A
// lane stands for one token of the window.
template <int R>
struct RunningSoftmax {
  KVTIDE_DEVICE RunningSoftmax(const QueryBlock& block, int first_row)
      : first_row(first_row) {
    const Job& job = At(block.job);
    KVTIDE_UNROLL
    for (int r = 0; r < R; ++r) {
      token[r] = (first_row + r) / job.queries.heads;
      max[r] = kNoLogit;
      sum[r] = 0;
    }
  }

  // Turns the lane's products with window `w` of the block into weights, and
  // records their sums. What each row has gathered so far must be multiplied by
  // `rescale`.
  KVTIDE_DEVICE void Add(const QueryBlock& block, int w,
                         const WindowView& window, float (&weights)[R],
                         float (&rescale)[R]) {
    const Job& job = At(block.job);
    const float cap = job.spec.soft_cap;
    const int64_t reach = job.spec.sliding_window;
    const int64_t behind =
        job.position + block.first_token - (window.position + Lane());
    float top[R];
    KVTIDE_UNROLL
    for (int r = 0; r < R; ++r) {
      const int64_t distance = behind + token[r];
      const bool visible = Lane() < window.tokens && distance >= 0 &&
                           (reach == 0 || distance < reach);
      if (cap > 0) weights[r] = cap * tanhf(weights[r] / cap);
      if (!visible) weights[r] = -INFINITY;
      top[r] = fmaxf(max[r], weights[r]);
    }
    WarpMax(top);
    float powers[2 * R];
    KVTIDE_UNROLL
    for (int r = 0; r < R; ++r) {
      rescale[r] = Exp(max[r] - top[r]);
      max[r] = top[r];
      powers[r] = weights[r] = Exp(weights[r] - top[r]);
      powers[R + r] = weights[r] * weights[r];
    }
    WarpSum(powers);
    WindowSums own = {};  // Lane r records row r.
    KVTIDE_UNROLL
    for (int r = 0; r < R; ++r) {
      sum[r] = sum[r] * rescale[r] + powers[r];
      if (Lane() == r) own = {max[r], powers[r], powers[R + r]};
    }
    if (const int row = first_row + Lane(); Lane() < R && row < block.rows) {
      At(block.window_sums, int64_t{row} * block.windows + w) = own;
    }
  }

  int first_row;
  int token[R];  // Within the block.
  float max[R];
  float sum[R];
};

template <int D>
using LaneChannels = Pack<float, D / kLanes>;

// The lane's share of what one span gives one row.
template <int D>
KVTIDE_DEVICE LaneChannels<D>& SpanOutput(const QueryBlock& block, int span,
                                          int row) {
  return At(reinterpret_cast<LaneChannels<D>*>(block.outputs),
            (int64_t{span} * block.rows + row) * kLanes + Lane());
}

template <int D>
KVTIDE_DEVICE void StoreSpan(const QueryBlock& block, int span, int row,
                             const LaneChannels<D>& output, RowSum sum) {
  if (row >= block.rows) return;
  SpanOutput<D>(block, span, row) = output;
  if (Lane() == 0) At(block.span_sums, span * block.rows + row) = sum;
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_SOFTMAX_CUH_
