// A thread block's queries, as the left-hand side of the product with keys.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_QUERIES_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_QUERIES_CUH_

#include <cmath>
#include <cstdint>
#include <numbers>

#include "kernels/cuda/device/operands.cuh"
#include "kernels/cuda/device/windows.cuh"
#include "kernels/cuda/launch.h"

namespace kvtide::kernels::cuda {

inline constexpr auto kLog2E = std::numbers::log2e_v<float>;

// kTileRows of them, in shared memory.
template <int D, int Terms>
struct QueryTile {
  static constexpr int kRowsAtOnce = IsWide(D) ? 1 : 4;

  // By a warp: the rows from `row` on become the tile's from `place` on. Those
  // that the task lacks become zero.
  template <typename Operands>
  KVTIDE_DEVICE void Load(const Head& head, const Task& task, int row,
                          int place) {
    constexpr int kOwn = D / kLanes;
    const Tokens& queries = head.part.queries;
    if (Lane() < kRowsAtOnce) Locate(head, row + Lane(), place + Lane());
    float numbers[kRowsAtOnce * kOwn] = {};
    KVTIDE_UNROLL
    for (int r = 0; r < kRowsAtOnce; ++r) {
      if (row + r >= task.end_row) continue;
      const std::byte* query =
          queries.Row(head.TokenOf(row + r), head.QueryHead(row + r));
      KVTIDE_UNROLL
      for (int i = 0; i < kOwn; ++i) {
        numbers[r * kOwn + i] =
            LoadNumber(query, queries.dtype, i * kLanes + Lane());
      }
    }
    if (row < task.end_row) Rotate(task.kind, numbers);
    KVTIDE_UNROLL
    for (int r = 0; r < kRowsAtOnce; ++r) {
      float stretch = 1;
      float factor = head.part.spec.scale * kLog2E;
      if (Operands::kKind == kCodedKind && row + r < task.end_row) {
        float largest = 0;
        KVTIDE_UNROLL
        for (int i = 0; i < kOwn; ++i) {
          largest = fmaxf(largest, fabsf(numbers[r * kOwn + i]));
        }
        const Stretch fitting(LargestMagnitude(largest));
        stretch = fitting.factor;
        factor *= fitting.inverse;
      }
      if (Lane() == 0) factors[place + r] = factor;
      KVTIDE_UNROLL
      for (int i = 0; i < kOwn; ++i) {
        Put(place + r, i,
            MakeTerms<Operands::kKeys, Terms>(numbers[r * kOwn + i] * stretch,
                                              0));
      }
    }
  }

  // Each part turns to the basis of the page that it meets.
  static KVTIDE_DEVICE void Rotate(int kind,
                                   float (&rows)[kRowsAtOnce * D / kLanes]) {
    if constexpr (IsLatent(D)) {
      if ((kind & kRotatedValues) != 0) RotatePart<0, ValueDim(D)>(rows);
      if ((kind & kRotatedKeys) != 0) RotatePart<ValueDim(D), KeyDim(D)>(rows);
    } else if ((kind & kRotatedKeys) != 0) {
      RotateRows<D>(rows);
    }
  }

  template <int First, int Channels>
  static KVTIDE_DEVICE void RotatePart(float (&row)[D / kLanes]) {
    float part[Channels / kLanes];
    KVTIDE_UNROLL
    for (int i = 0; i < Channels / kLanes; ++i)
      part[i] = row[First / kLanes + i];
    RotateRows<Channels>(part);
    KVTIDE_UNROLL
    for (int i = 0; i < Channels / kLanes; ++i)
      row[First / kLanes + i] = part[i];
  }

  // By one thread for each row.
  KVTIDE_DEVICE void Locate(const Head& head, int row, int place) {
    const AttentionSpec& spec = head.part.spec;
    const int position = head.part.position + head.TokenOf(row);
    lookup_spans[place] =
        Max(0, static_cast<int>(spec.PageOf(position)) - kLookupPages) *
        kPageTokens;
    if (place == 0)
      last_plain = spec.soft_cap > 0 ? -1 : position - kPageTokens + 1;
    if (place == kTileRows - 1)
      first_plain = static_cast<int>(spec.FirstVisible(position));
  }

  // The lane's channel of a slice goes where slices.cuh has that of the keys.
  KVTIDE_DEVICE void Put(int row, int slice, Pack<uint32_t, Terms> number) {
    const int pair = Lane() % 8 / 2;
    KVTIDE_UNROLL
    for (int term = 0; term < Terms; ++term) {
      steps[term][2 * slice + pair / 2][pair % 2 * kTileRows + row]
          .at[Lane() / 8 * 2 + Lane() % 2] =
          static_cast<uint16_t>(number.at[term]);
    }
  }

  // For each 16 channels, the rows of four matrices for LoadMatrices.
  Pack<uint16_t, 8> steps[Terms][D / 16][kLanes];
  float factors[kTileRows];  // From a row's products to its logits.
  // How many positions, after the first window, count in a row's look-up.
  uint32_t lookup_spans[kTileRows];
  // A whole window that begins between these needs neither mask nor cap.
  int first_plain;
  int last_plain;
};

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_QUERIES_CUH_
