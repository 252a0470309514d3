// One warp's attention, a window at a time, for some tiles of rows. A lane has
// rows g and g + 8 of each tile; see slices.cuh for g and t.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_SOFTMAX_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_SOFTMAX_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/device/operands.cuh"
#include "kernels/cuda/device/queries.cuh"
#include "kernels/cuda/device/windows.cuh"
#include "kernels/cuda/launch.h"

namespace kvtide::kernels::cuda {

// A row's reference moves only when a logit passes it by this much, so outputs
// are seldom rescaled.
inline constexpr float kHeadroom = 8;
// Beyond this, a fused multiply-add could be off by more than that.
inline constexpr float kHugeLogit = 0x1p20F;

// A lane's share of what its rows have gathered.
template <int Slices, int Tiles>
struct alignas(16) Gathered {
  static constexpr int kRows = 2 * Tiles;

  // Row r's number for channel 8 t + i of a slice.
  KVTIDE_DEVICE float& Output(int r, int slice, int i) {
    return outputs[r / 2][slice][i % 4][r % 2 * 2 + i / 4];
  }

  // That of the row whose sums the lane keeps. An index would put the array in
  // memory, and so would a plain choice, which the compiler makes into one.
  static KVTIDE_DEVICE float OfOwnRow(const float (&values)[kRows]) {
    const int row = InQuad() % kRows;
    float own = -INFINITY;
    KVTIDE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      own = fmaxf(own, r == row ? values[r] : -INFINITY);
    }
    return own;
  }

  KVTIDE_DEVICE void MoveReferences(const float (&to)[kRows]) {
    float factors[kRows];
    KVTIDE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      factors[r] = Exp2(references[r] - to[r]);
      references[r] = to[r];
      KVTIDE_UNROLL
      for (int i = 0; i < 8 * Slices; ++i)
        Output(r, i / 8, i % 8) *= factors[r];
    }
    const float factor = OfOwnRow(factors);
    sum *= factor;
    lookup *= factor * factor;
  }

  // Adds what the same lane of another warp has gathered for the same rows.
  KVTIDE_DEVICE void Join(Gathered& other) {
    float joint[kRows];
    float factors[kRows];
    KVTIDE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      joint[r] = fmaxf(references[r], other.references[r]);
      factors[r] = Exp2(other.references[r] - joint[r]);
    }
    MoveReferences(joint);
    KVTIDE_UNROLL
    for (int i = 0; i < kRows * Slices * 8; ++i) {
      const int r = i / 8 / Slices;
      Output(r, i / 8 % Slices, i % 8) +=
          factors[r] * other.Output(r, i / 8 % Slices, i % 8);
    }
    const float factor = OfOwnRow(factors);
    sum += factor * other.sum;
    lookup += factor * factor * other.lookup;
  }

  float outputs[Tiles][Slices][4][4];
  float references[kRows];
  float sum;
  float lookup;
};

// For each window: MeetKeys with each slice, Weigh, and GatherValues with each.
template <int D, int Tiles, typename Operands>
class WarpAttention {
 public:
  static constexpr int kRows = 2 * Tiles;
  static constexpr int kTerms = Operands::kTerms;
  using Queries = QueryTile<D, kTerms>;

  // The first of `Tiles` at `queries` begins with `first_row`.
  KVTIDE_DEVICE WarpAttention(const Head& head, const Task& task, int first_row,
                              const Queries* queries)
      : head_(head), first_row_(first_row), queries_(queries) {
    const Part& part = head.part;
    KVTIDE_UNROLL
    for (float& reference : gathered.references) reference = kNoLogit;
    const int own = Row(InQuad() % kRows);
    records_ = task.band == 0 && InQuad() < kRows && own < part.rows();
  }

  KVTIDE_DEVICE void MeetKeys(int slice, const Slice (&keys)[kTerms]) {
    KVTIDE_UNROLL
    for (int i = 0; i < 2 * Tiles; ++i) {
      const int step = i / Tiles;
      const int tile = i % Tiles;
      uint32_t left[kTerms][4];
      KVTIDE_UNROLL
      for (int term = 0; term < kTerms; ++term) {
        LoadMatrices(&queries_[tile].steps[term][2 * slice + step][Lane()],
                     left[term]);
      }
      Multiply<Operands::kKeys>(left, keys, step, products_[tile]);
    }
  }

  // Scales the products so far by `factor`. Then adds those that `meet` makes
  // with another page, scaled by the factor that it gives.
  template <typename Meet>
  KVTIDE_DEVICE void AddProducts(float factor, Meet meet) {
    float before[8 * kRows];
    KVTIDE_UNROLL
    for (int i = 0; i < 8 * kRows; ++i) {
      before[i] = Product(i / 8, i % 8) * factor;
      Product(i / 8, i % 8) = 0;
    }
    factor = meet();
    KVTIDE_UNROLL
    for (int i = 0; i < 8 * kRows; ++i) {
      Product(i / 8, i % 8) = Product(i / 8, i % 8) * factor + before[i];
    }
  }

  // Turns the products into weights, and records their sums.
  KVTIDE_DEVICE void Weigh(int slot, Extent window, float key_factor) {
    MarkPath<kWeighMark>();
    float factors[kRows];
    bool is_plain = window.tokens == kPageTokens &&
                    window.position >= queries_[Tiles - 1].first_plain &&
                    window.position <= queries_[0].last_plain;
    KVTIDE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      factors[r] = key_factor * queries_[r / 2].factors[r % 2 * 8 + Quad()];
      const float top = Top(r) * factors[r];
      is_plain &= top <= gathered.references[r] + kHeadroom;
      is_plain &= fabsf(top) < kHugeLogit;
    }
    if (Ballot(!is_plain) != 0) Settle(window, factors);

    float sums[2 * kRows] = {};  // For each row, of weights and of squares.
    KVTIDE_UNROLL
    for (int i = 0; i < kRows * 4; ++i) {
      const int r = i / 4;
      const int pair = i % 4;
      float two[2];
      KVTIDE_UNROLL
      for (int k = 0; k < 2; ++k) {
        float& product = Product(r, 2 * pair + k);
        two[k] = Exp2(product * factors[r] - gathered.references[r]);
        product = 0;
        sums[2 * r] = pair + k == 0 ? two[k] : sums[2 * r] + two[k];
        sums[2 * r + 1] += two[k] * two[k];
      }
      const auto terms = MakeTerms<Operands::kValues, kTerms>(two[0], two[1]);
      KVTIDE_UNROLL
      for (int term = 0; term < kTerms; ++term) {
        weights_[r / 2][pair / 2][term][pair % 2 * 2 + r % 2] = terms.at[term];
      }
    }
    Record(slot, window.position, sums);
  }

  KVTIDE_DEVICE void GatherValues(int slice, const Slice (&values)[kTerms]) {
    KVTIDE_UNROLL
    for (int i = 0; i < 2 * Tiles; ++i) {
      Multiply<Operands::kValues>(weights_[i % Tiles][i / Tiles], values,
                                  i / Tiles,
                                  gathered.outputs[i % Tiles][slice]);
    }
  }

  KVTIDE_DEVICE void Store(const Task& task) {
    KVTIDE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (Row(r) >= head_.part.rows()) continue;
      auto* output =
          reinterpret_cast<Pack<float, 8>*>(head_.OutputOf(task.span, Row(r)));
      KVTIDE_UNROLL
      for (int slice = 0; slice < kBandSlices<D>; ++slice) {
        Pack<float, 8> own;
        KVTIDE_UNROLL
        for (int i = 0; i < 8; ++i) own.at[i] = gathered.Output(r, slice, i);
        At(output, 4 * (FirstSlice<D>(task) + slice) + InQuad()) = own;
      }
    }
    if (!records_) return;
    head_.SumsOf(task.span, Row(InQuad())) = {
        gathered.OfOwnRow(gathered.references), gathered.sum, gathered.lookup};
  }

  Gathered<kBandSlices<D>, Tiles> gathered = {};

 private:
  KVTIDE_DEVICE int Row(int r) const { return first_row_ + 8 * r + Quad(); }

  // Of row r, with token 8 t + i.
  KVTIDE_DEVICE float& Product(int r, int i) {
    return products_[r / 2][i % 4][r % 2 * 2 + i / 4];
  }
  KVTIDE_DEVICE float Top(int r) {
    float top = Product(r, 0);
    KVTIDE_UNROLL
    for (int i = 1; i < 8; ++i) top = fmaxf(top, Product(r, i));
    return top;
  }

  // With two terms a side, the product of the small ones is left out.
  template <DType T>
  static KVTIDE_DEVICE void Multiply(const uint32_t (&left)[kTerms][4],
                                     const Slice (&right)[kTerms], int step,
                                     float (&sums)[4][4]) {
    KVTIDE_UNROLL
    for (int i = 2 * kTerms - 2; i >= 0; --i) {
      uint32_t columns[4][2];
      KVTIDE_UNROLL
      for (int k = 0; k < 8; ++k) {
        columns[k / 2][k % 2] = right[i / 2].lines[k / 2].at[2 * step + k % 2];
      }
      MultiplyAdd<T>(left[i % 2], columns, sums);
    }
  }

  // The slow way: makes the products logits, with the cap and the mask, and
  // moves the references if need be.
  KVTIDE_DEVICE void Settle(Extent window, float (&factors)[kRows]) {
    const Part& part = head_.part;
    const float cap = part.spec.soft_cap * kLog2E;
    float tops[kRows];
    KVTIDE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const int position = part.position + head_.TokenOf(Row(r));
      const auto reach = static_cast<uint32_t>(
          position + 1 - part.spec.FirstVisible(position));
      const int behind = position - (window.position + 8 * InQuad());
      KVTIDE_UNROLL
      for (int i = 0; i < 8; ++i) {
        float logit = RoundedProduct(Product(r, i), factors[r]);
        if (cap > 0) logit = cap * tanhf(logit * (1 / cap));
        const bool visible = 8 * InQuad() + i < window.tokens &&
                             static_cast<uint32_t>(behind - i) < reach;
        Product(r, i) = visible ? logit : -INFINITY;
      }
      factors[r] = 1;
      tops[r] = Top(r);
    }
    WarpReduce<4>(tops, [](float a, float b) { return fmaxf(a, b); });
    bool moves = false;
    KVTIDE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      moves |= tops[r] > gathered.references[r] + kHeadroom;
      tops[r] = fmaxf(tops[r], gathered.references[r]);
    }
    if (Ballot(moves) != 0) gathered.MoveReferences(tops);
  }

  // Each lane keeps half of `sums`, and adds the same half of its neighbour's.
  template <int N>
  static KVTIDE_DEVICE void Halve(const float (&sums)[N], int mask,
                                  float (&kept)[N / 2]) {
    const bool upper = (Lane() & mask) != 0;
    float given[N / 2];
    float taken[N / 2];
    KVTIDE_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      kept[i] = upper ? sums[N / 2 + i] : sums[i];
      given[i] = upper ? sums[i] : sums[N / 2 + i];
    }
    ShuffleXor(given, mask, taken);
    KVTIDE_UNROLL
    for (int i = 0; i < N / 2; ++i) kept[i] += taken[i];
  }

  KVTIDE_DEVICE void Record(int slot, int position, float (&sums)[2 * kRows]) {
    float two_rows[4];
    if constexpr (kRows == 4) {
      Halve(sums, 2, two_rows);
    } else {
      ShuffleXor(sums, 2, two_rows);
      KVTIDE_UNROLL
      for (int i = 0; i < 4; ++i) two_rows[i] += sums[i];
    }
    float own[2];
    Halve(two_rows, 1, own);
    gathered.sum += own[0];
    const int after_first_window =
        position - head_.part.spec.sink_tokens - kPageTokens;
    const int r = InQuad() % kRows;
    if (static_cast<uint32_t>(after_first_window) <
        queries_[r / 2].lookup_spans[r % 2 * 8 + Quad()])
      gathered.lookup += own[1];
    const float reference = gathered.OfOwnRow(gathered.references);
    const WindowLogs logs = {reference + Log2(own[0]),
                             reference + Log2(own[1]) / 2};
    if (records_) At(head_.LogsOf(slot), Row(InQuad())) = logs;
  }

  const Head& head_;
  const int first_row_;
  const Queries* const queries_;
  bool records_;  // Whether it is the one to write its own row's sums.
  float products_[Tiles][4][4] = {};
  uint32_t weights_[Tiles][2][kTerms][4];
};

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_SOFTMAX_CUH_
