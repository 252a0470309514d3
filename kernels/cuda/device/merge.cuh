// Merges the spans of each row into its output, with a warp for each row. It
// also checks the step's inputs, and stores the tokens that continue a window.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_MERGE_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_MERGE_CUH_

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/device/pages.cuh"
#include "kernels/cuda/device/queries.cuh"
#include "kernels/cuda/device/windows.cuh"
#include "kernels/cuda/launch.h"

namespace kvtide::kernels::cuda {

// By a warp: the sums of all of a row's spans, and of its sink logit.
KVTIDE_DEVICE SpanSums SumSpans(const Head& head, int row) {
  const Part& part = head.part;
  const float sink = part.sink_logits != nullptr
                         ? At(part.sink_logits, head.QueryHead(row)) * kLog2E
                         : kNoLogit;
  float reference[1] = {sink};
  for (int s = Lane(); s < part.spans(); s += kLanes) {
    reference[0] = fmaxf(reference[0], head.SumsOf(s, row).reference);
  }
  WarpMax(reference);
  float sums[2] = {};
  for (int s = Lane(); s < part.spans(); s += kLanes) {
    const SpanSums own = head.SumsOf(s, row);
    const float factor = Exp2(own.reference - reference[0]);
    sums[0] += own.sum * factor;
    sums[1] += own.lookup * factor * factor;
  }
  WarpSum(sums);
  return {reference[0], sums[0] + Exp2(sink - reference[0]), sums[1]};
}

template <int D>
KVTIDE_DEVICE void AddSpans(const Head& head, int row, int first, int end,
                            float reference, float (&output)[D / kLanes]) {
  for (int s = first; s < end; ++s) {
    const float factor = Exp2(head.SumsOf(s, row).reference - reference);
    const float* own = head.OutputOf(s, row);
    KVTIDE_UNROLL
    for (int i = 0; i < D / kLanes; ++i) {
      output[i] += factor * At(own, i * kLanes + Lane());
    }
  }
}

// Reads a row of an input, and notes its magnitude if a check could refuse it.
template <int D>
KVTIDE_DEVICE void Inspect(const Part& part, int input, const Tokens& rows,
                           int token, int head, float (&numbers)[D / kLanes]) {
  float magnitude = 0;
  KVTIDE_UNROLL
  for (int i = 0; i < D / kLanes; ++i) {
    numbers[i] =
        LoadNumber(rows.Row(token, head), rows.dtype, i * kLanes + Lane());
    magnitude = LargerMagnitude(magnitude, fabsf(numbers[i]));
  }
  if (magnitude <= kMaxF16) return;
  AtomicMax(At(At(part.tables).root).magnitudes[input],
            std::bit_cast<uint32_t>(magnitude));
}

template <int D>
KVTIDE_DEVICE void StoreRow(std::byte* row, DType dtype,
                            const float (&numbers)[D / kLanes]) {
  KVTIDE_UNROLL
  for (int i = 0; i < D / kLanes; ++i) {
    StoreNumber(row, dtype, i * kLanes + Lane(), numbers[i]);
  }
}

template <int D>
KVTIDE_DEVICE void TakeFresh(const Head& head, int token) {
  const Part& part = head.part;
  float key[KeyDim(D) / kLanes];
  float value[ValueDim(D) / kLanes];
  Inspect<KeyDim(D)>(part, 1, part.fresh.keys, token, Block().y, key);
  Inspect<ValueDim(D)>(part, 2, part.fresh.values, token, Block().y, value);
  const int slot = token < kPageTokens ? head.OpenSlot() : -1;
  if (slot < 0) return;
  const TableEntry& open = EntryAt(head.table, slot);
  const int row = part.position + token - open.position;
  if (row >= open.tokens) return;
  const DType dtype = HotDType(open.key_format);
  const int offset = row * ElementBytes(dtype);
  StoreRow<KeyDim(D)>(open.key_codes + offset * KeyDim(D), dtype, key);
  StoreRow<ValueDim(D)>(open.value_codes + offset * ValueDim(D), dtype, value);
}

template <int D>
KVTIDE_DEVICE void WriteOutput(const Head& head, int row, const SpanSums& all) {
  const Part& part = head.part;
  // The kinds with rotated values come last.
  const int first_rotated = part.first_span[kRotatedValues];
  float numbers[D / kLanes] = {};
  AddSpans<D>(head, row, first_rotated, part.spans(), all.reference, numbers);
  if (first_rotated < part.spans()) UnrotateRows<D>(numbers);
  AddSpans<D>(head, row, 0, first_rotated, all.reference, numbers);
  const float per_sum = 1 / all.sum;
  KVTIDE_UNROLL
  for (float& number : numbers) number *= per_sum;
  StoreRow<D>(part.output.Row(head.TokenOf(row), head.QueryHead(row)),
              part.output.dtype, numbers);
}

template <int D>
KVTIDE_KERNEL(kThreads, 4)
void MergeKernel(const void* items) {
  const Part& part = OwnPart(items);
  const int row = Block().x * kWarps + Warp();
  if (Block().y >= part.fresh.keys.heads || row >= part.rows()) return;
  const Head head(part);
  const int token = head.TokenOf(row);
  const SpanSums all = SumSpans(head, row);
  WriteOutput<ValueDim(D)>(head, row, all);

  float query[D / kLanes];
  Inspect<D>(part, 0, part.queries, token, head.QueryHead(row), query);
  float energies[IsLatent(D) ? 2 : 1] = {};
  KVTIDE_UNROLL
  for (int i = 0; i < D / kLanes; ++i) {
    energies[i * kLanes < D - KeyDim(D) ? 1 : 0] += query[i] * query[i];
  }
  WarpSum(energies);
  if (Lane() == 0) {
    const float per_sum = 1 / all.sum;
    head.TotalsOf(row) = {all.reference + Log2(all.sum),
                          all.lookup * per_sum * per_sum, energies[0]};
    if constexpr (IsLatent(D)) head.TotalsOf(row).latent_energy = energies[1];
  }
  if (row % part.group == 0) TakeFresh<D>(head, token);
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_MERGE_CUH_
