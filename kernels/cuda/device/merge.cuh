// Merges the spans of a job's query blocks into its output, and adds what they
// saw to its ledger. One thread block takes one job, and uses no atomics, so
// every sum is taken in the same order.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_MERGE_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_MERGE_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/device/softmax.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/launch.h"

namespace kvtide::kernels::cuda {

// Each thread's share of the HeadTotals. The padding spreads it over the banks.
struct MergeShared {
  static constexpr int kColumns = kThreads + 1;

  float square_by_age[kAgeBuckets][kColumns];
  float pairs_by_age[kAgeBuckets][kColumns];
  float query_energy[kColumns];
  float lookup_fourth[kColumns];
  float magnitudes[kInputs][kColumns];
};

// Notes a row of the queries, the keys or the values, and gives the lane's
// share of its squared norm.
template <int D>
KVTIDE_DEVICE float Inspect(const Tokens& rows, int64_t token, int head,
                            float& magnitude) {
  float energy = 0;
  for (int c = Lane(); c < D; c += kLanes) {
    const float x = LoadNumber(rows.Row(token, head), rows.dtype, c);
    magnitude = LargerMagnitude(magnitude, fabsf(x));
    energy += x * x;
  }
  return energy;
}

// By one warp.
template <int D>
KVTIDE_DEVICE void MergeRow(const QueryBlock& block, int row,
                            MergeShared& shared) {
  const Job& job = At(block.job);
  const int group = job.queries.heads;
  const int64_t token = block.first_token + row / group;
  const int head = row % group;
  const auto sums = [&](int span) {
    return At(block.span_sums, span * block.rows + row);
  };
  const float sink =
      job.sink_logits != nullptr ? At(job.sink_logits, head) : kNoLogit;
  float max[1] = {sink};
  for (int s = Lane(); s < block.spans; s += kLanes) {
    max[0] = fmaxf(max[0], sums(s).max);
  }
  WarpMax(max);
  float sum = Exp(sink - max[0]);
  LaneChannels<D> output = {};
  for (int s = 0; s < block.spans; ++s) {
    const float factor = Exp(sums(s).max - max[0]);
    const LaneChannels<D> part = SpanOutput<D>(block, s, row);
    sum += factor * sums(s).sum;
    KVTIDE_UNROLL
    for (int i = 0; i < D / kLanes; ++i) output.at[i] += factor * part.at[i];
  }
  KVTIDE_UNROLL
  for (int i = 0; i < D / kLanes; ++i) {
    StoreNumber(job.output.Row(token, head), job.output.dtype,
                Lane() * (D / kLanes) + i, output.at[i] / sum);
  }
  if (Lane() == 0) At(block.row_sums, row) = {max[0], sum};

  auto& magnitudes = shared.magnitudes;
  shared.query_energy[Thread()] +=
      Inspect<D>(job.queries, token, head, magnitudes[0][Thread()]);
  if (head != 0) return;
  Inspect<D>(job.fresh.keys, token, 0, magnitudes[1][Thread()]);
  Inspect<D>(job.fresh.values, token, 0, magnitudes[2][Thread()]);
}

// By one thread.
KVTIDE_DEVICE void TallyWindow(const QueryBlock& block, int w,
                               MergeShared& shared) {
  const Job& job = At(block.job);
  const WindowView& window = WindowOf(job, block.first_window + w);
  const int64_t page = job.spec.PageOf(window.position);
  if (page < 0) return;
  float mass = 0;
  float square = 0;
  float peak = 0;
  for (int row = 0; row < block.rows; ++row) {
    const RowSum all = At(block.row_sums, row);
    const WindowSums own =
        At(block.window_sums, int64_t{row} * block.windows + w);
    const float share = Exp(own.max - all.max) / all.sum;
    mass += own.sum * share;
    peak = fmaxf(peak, own.sum * share);
    square += own.square * share * share;
  }
  WindowMass& drawn = At(job.masses, block.first_window + w);
  drawn.mass += mass;
  drawn.peak = fmaxf(drawn.peak, peak);
  const int64_t age = job.spec.PageOf(job.position + block.first_token) - page;
  if (age < kFarPages) return;
  drawn.far_square += square;
  shared.square_by_age[AgeBucket(age)][Thread()] += square;
  shared.pairs_by_age[AgeBucket(age)][Thread()] +=
      static_cast<float>(block.tokens * window.tokens) /
      static_cast<float>(job.spec.window_tokens);
}

// By one warp.
KVTIDE_DEVICE void TallyLookup(const QueryBlock& block, int token,
                               MergeShared& shared) {
  const Job& job = At(block.job);
  const int group = job.queries.heads;
  const int64_t query_page = job.spec.PageOf(job.position + block.first_token);
  float lookup[1] = {0};
  for (int w = Lane(); w < block.windows; w += kLanes) {
    const int64_t position = WindowOf(job, block.first_window + w).position;
    if (!IsLookup(query_page, job.spec.PageOf(position))) continue;
    for (int row = token * group; row < (token + 1) * group; ++row) {
      const RowSum all = At(block.row_sums, row);
      const WindowSums own =
          At(block.window_sums, int64_t{row} * block.windows + w);
      const float share = Exp(own.max - all.max) / all.sum;
      lookup[0] += own.square * share * share;
    }
  }
  WarpSum(lookup);
  const float square = lookup[0] * lookup[0];
  if (Lane() == 0) shared.lookup_fourth[Thread()] += square * square;
}

KVTIDE_DEVICE double SumOverThreads(const float* shares) {
  double sum = 0;
  for (int t = 0; t < kThreads; ++t) sum += shares[t];
  return sum;
}

// Each warp takes one kind of total.
KVTIDE_DEVICE void AddToTotals(const Job& job, const MergeShared& shared) {
  HeadTotals& totals = At(job.totals);
  const int i = Lane();
  if (Warp() == 0 && i < kAgeBuckets) {
    totals.square_by_age[i] += SumOverThreads(shared.square_by_age[i]);
  } else if (Warp() == 1 && i < kAgeBuckets) {
    totals.pairs_by_age[i] += SumOverThreads(shared.pairs_by_age[i]);
  } else if (Warp() == 2 && i == 0) {
    totals.query_energy += SumOverThreads(shared.query_energy) *
                           job.spec.scale * job.spec.scale / job.queries.heads;
    totals.lookup_fourth += SumOverThreads(shared.lookup_fourth);
  } else if (Warp() == 3 && i < kInputs) {
    float magnitude = totals.magnitudes[i];
    for (int t = 0; t < kThreads; ++t) {
      magnitude = LargerMagnitude(magnitude, shared.magnitudes[i][t]);
    }
    totals.magnitudes[i] = magnitude;
  }
}

template <int D>
KVTIDE_KERNEL(4)
void MergeKernel(const void* items) {
  const JobPart part = At(static_cast<const JobPart*>(items), Block().x);
  auto& shared = Shared<MergeShared>();
  for (auto& shares : shared.square_by_age) shares[Thread()] = 0;
  for (auto& shares : shared.pairs_by_age) shares[Thread()] = 0;
  for (auto& shares : shared.magnitudes) shares[Thread()] = 0;
  shared.query_energy[Thread()] = 0;
  shared.lookup_fourth[Thread()] = 0;
  for (int b = 0; b < part.count; ++b) {
    const QueryBlock block = At(part.blocks, b);
    for (int row = Warp(); row < block.rows; row += kWarps) {
      MergeRow<D>(block, row, shared);
    }
    SyncBlock();
    for (int w = Thread(); w < block.windows; w += kThreads) {
      TallyWindow(block, w, shared);
    }
    for (int token = Warp(); token < block.tokens; token += kWarps) {
      TallyLookup(block, token, shared);
    }
  }
  SyncBlock();
  AddToTotals(At(At(part.blocks).job), shared);
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_MERGE_CUH_
