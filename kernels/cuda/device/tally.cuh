// Adds what a step's rows gave each window to the table. A *team* takes one
// window: a thread if the rows are few, and otherwise a warp.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_TALLY_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_TALLY_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/device/windows.cuh"
#include "kernels/cuda/launch.h"

namespace kvtide::kernels::cuda {

// Multiples of 2^-40 add up exactly, and so in any order, while their sum is
// below 2^13.
KVTIDE_DEVICE void AddInAnyOrder(double& sum, float value) {
  AtomicAdd(sum, rintf(value * 0x1p40F) * 0x1p-40F);
}

// Every member of the team gets the same sums.
KVTIDE_DEVICE WindowMass SumRows(const Head& head, int slot, int first_token,
                                 int end_token) {
  const Part& part = head.part;
  const WindowLogs* logs = head.LogsOf(slot);
  float sums[2] = {};
  float peak[1] = {};
  for (int row = first_token * part.group + Thread() % part.team();
       row < end_token * part.group; row += part.team()) {
    const float total = head.TotalsOf(row).log_total;
    const WindowLogs own = At(logs, row);
    const float share = Exp2(own.sum - total);
    sums[0] += share;
    sums[1] += Exp2(2 * (own.norm - total));
    peak[0] = fmaxf(peak[0], share);
  }
  if (part.team() > 1) {
    WarpSum(sums);
    WarpMax(peak);
  }
  return {sums[0], sums[1], peak[0]};
}

// Adds to `drawn`, and to the head's totals. It takes the tokens in runs that
// see the window at ages of one bucket.
KVTIDE_DEVICE void TallySlot(const Head& head, int slot, WindowMass& drawn) {
  const Part& part = head.part;
  const Extent window = head.ExtentAt(slot);
  const Extent seers = head.Seers(window);
  const int64_t page = part.spec.PageOf(window.position);
  for (int token = seers.position, end = token + seers.tokens; token < end;) {
    const int bucket =
        AgeBucket(part.spec.PageOf(part.first_position() + token) - page);
    const int64_t older = part.spec.sink_tokens +
                          (page + (2 << bucket)) * kPageTokens -
                          part.first_position();
    const int run_end =
        bucket + 1 < kAgeBuckets && older < end ? static_cast<int>(older) : end;
    const WindowMass run = SumRows(head, slot, token, run_end);
    drawn.mass += run.mass;
    drawn.peak = fmaxf(drawn.peak, run.peak);
    static_assert(AgeBucket(kFarPages - 1) == 0 && AgeBucket(kFarPages) == 1);
    if (bucket > 0 && Thread() % part.team() == 0) {
      HeadTotals& totals = At(head.table.root).totals;
      drawn.far_square += run.far_square;
      AddInAnyOrder(totals.square_by_age[bucket], run.far_square);
      AddInAnyOrder(totals.pairs_by_age[bucket],
                    static_cast<float>((run_end - token) * window.tokens) /
                        static_cast<float>(part.spec.window_tokens));
    }
    token = run_end;
  }
}

KVTIDE_DEVICE void TallyWindow(const Head& head, int slot) {
  const Part& part = head.part;
  TableEntry& entry = EntryAt(head.table, slot);
  const int64_t page = part.spec.PageOf(entry.position);
  if (page < 0) return;
  WindowMass step;
  const bool is_open = entry.position < part.position &&
                       entry.position + entry.tokens > part.position;
  KVTIDE_NO_UNROLL
  for (int piece = 0; piece < (is_open ? 2 : 1); ++piece) {
    TallySlot(head, piece == 0 ? slot : head.table.entries, step);
  }
  if (Thread() % part.team() != 0) return;
  Drawn& drawn = entry.drawn;
  drawn.mass += step.mass;
  drawn.far_square += step.far_square;
  if (part.most_demand == 0) return;
  if (part.spec.PageOf(part.first_position()) - page >= kFarPages) {
    const int change =
        IsMostOfAHead(step, part.tokens) ? part.tokens : -part.tokens;
    drawn.demand = static_cast<uint16_t>(
        Max(0, Min(drawn.demand + change, part.most_demand)));
  }
  for (int block = 0; part.most_picks > 0 && block < part.blocks(); ++block) {
    if (head.Picked(block, slot) != nullptr && drawn.recalls < UINT16_MAX)
      ++drawn.recalls;
  }
}

// By a warp.
KVTIDE_DEVICE void TallyTokens(const Head& head) {
  const Part& part = head.part;
  float sums[3] = {};
  for (int token = Lane(); token < part.tokens; token += kLanes) {
    float lookup = 0;
    for (int row = token * part.group; row < (token + 1) * part.group; ++row) {
      const RowSums own = head.TotalsOf(row);
      lookup += own.lookup;
      sums[0] += own.energy;
      sums[2] += own.latent_energy;
    }
    sums[1] += (lookup * lookup) * (lookup * lookup);
  }
  WarpSum(sums);
  if (Lane() != 0) return;
  HeadTotals& totals = At(head.table.root).totals;
  const double factor = double{part.spec.scale} * part.spec.scale / part.group;
  totals.query_energy += sums[0] * factor;
  totals.latent_energy += sums[2] * factor;
  totals.lookup_fourth += sums[1];
}

// The same for every head size. The first thread block takes the tokens.
template <int>
KVTIDE_KERNEL(kThreads, 8)
void TallyKernel(const void* items) {
  const Part& part = OwnPart(items);
  if (Block().y >= part.fresh.keys.heads) return;
  const Head head(part);
  if (Block().x == 0) {
    if (Warp() == 0) TallyTokens(head);
    return;
  }
  const int slot = ((Block().x - 1) * kThreads + Thread()) / part.team();
  if (slot < head.table.entries) TallyWindow(head, slot);
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_TALLY_CUH_
