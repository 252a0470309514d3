// Attention for one token. Windows are taken in runs: first the logits of the
// whole run, then its weights against one maximum, so that the output is
// rescaled once a run and not once a page.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "kernels/format.h"
#include "kernels/formats/tide_layout.h"
#include "kernels/rotation.h"
#include "kernels/simd/isas.h"
#include "kernels/simd/narrow_products.h"
#include "kernels/simd/simd.h"
#include "kernels/simd/wide_products.h"

KVTIDE_BEGIN_SIMD
namespace kvtide::kernels::KVTIDE_ISA {
namespace {

constexpr int kRunWindows = 16;
constexpr int kGroupRows = 4;

// Calls `body(format, count, first)` for `rows` in groups, with the format and
// the count as constants.
template <typename Body>
void ForRowGroups(Format format, int rows, Body body) {
  WithConstant<Format::kTide4, Format::kTide2, Format::kTide8, Format::kF16,
               Format::kBF16, Format::kF32>(format, [&](auto constant) {
    for (int first = 0; first < rows; first += kGroupRows) {
      WithConstant<4, 3, 2, 1>(
          std::min(kGroupRows, rows - first),
          [&](auto count) { body(constant, count, first); });
    }
  });
}

Floats TokenScales(const Page& page, int vector) {
  return LoadChannels<Format::kBF16>(page.scales, vector * kLanes);
}

class TokenAttention {
 public:
  TokenAttention(const SpanTask& task, Workspace& workspace)
      : task_(task),
        spec_(*task.spec),
        rows_(task.rows()),
        key_width_(PaddedDim(spec_.key_dim)),
        value_width_(PaddedDim(spec_.value_dim)),
        plain_(workspace.Take<float>(rows_ * key_width_)),
        rotated_(workspace.Take<float>(rows_ * key_width_)),
        narrow_(workspace.Take<int8_t>(rows_ * key_width_)),
        narrow_step_(workspace.Take<float>(rows_)),
        narrow_total_(workspace.Take<float>(rows_)),
        energy_(workspace.Take<float>(rows_)),
        logits_(workspace.Take<float>(kRunWindows * rows_ * kPageTokens)),
        rotated_output_(workspace.TakeFilled(rows_ * value_width_, 0.0F)),
        tile_(workspace.Take<float>(kPageTokens *
                                    std::max(key_width_, value_width_))) {}

  void Run() {
    PrepareQueries();
    std::fill_n(task_.output, rows_ * value_width_, 0.0F);
    std::fill_n(task_.max, rows_, kNoLogit);
    const int windows = static_cast<int>(task_.windows.size());
    for (int first = 0; first < windows; first += kRunWindows) {
      AttendRun(first, std::min(first + kRunWindows, windows));
    }
    Unrotate(BaseIsa(), rotated_output_, rows_, value_width_);
    for (int i = 0; i < rows_ * value_width_; ++i) {
      task_.output[i] += rotated_output_[i];
    }
  }

 private:
  void PrepareQueries() {
    for (int r = 0; r < rows_; ++r) {
      BaseIsa().load_row(task_.queries.Row(0, r), task_.queries.dtype,
                         spec_.key_dim, plain_ + r * key_width_);
    }
    for (int i = 0; i < rows_ * key_width_; ++i) {
      rotated_[i] = plain_[i] *= spec_.scale;
    }
    Rotate(BaseIsa(), rotated_, rows_, key_width_);
    for (int r = 0; r < rows_; ++r) {
      const float* query = rotated_ + r * key_width_;
      Floats largest = Splat(1e-30F);
      Floats energy = Splat(0);
      for (int c = 0; c < key_width_; c += kLanes) {
        largest = Max(largest, Abs(Load(query + c)));
        energy = Fma(Load(query + c), Load(query + c), energy);
      }
      energy_[r] = SumLanes(energy);
      narrow_step_[r] = MaxLane(largest) / 127;
      Floats total = Splat(0);
      int8_t codes[kMaxDim];
      for (int c = 0; c < key_width_; c += kLanes) {
        const Floats code = Round(Load(query + c) / narrow_step_[r]);
        total += code;
        StoreLowBytes(codes + c, code);
      }
      narrow_total_[r] = SumLanes(total);
      const int first = r - r % kGroupRows;
      const int group = std::min(kGroupRows, rows_ - first);
      for (int c = 0; c < key_width_; c += 4) {
        std::memcpy(narrow_ + first * key_width_ + c * group + (r - first) * 4,
                    codes + c, 4);
      }
    }
  }

  void AttendRun(int first, int end) {
    const std::span<const WindowView> windows = task_.windows;
    const int count = end - first;
    // Pages are read in the order: this run's keys, its values, the next keys.
    const auto ahead_of = [&](int page) -> const Page& {
      ++page;
      if (page < count) return windows[first + page].keys;
      const size_t w =
          std::min<size_t>(first + page - count, windows.size() - 1);
      return page < 2 * count ? windows[w].values : windows[w].keys;
    };
    for (int i = 0; i < count; ++i) {
      float* logits = logits_ + i * rows_ * kPageTokens;
      ComputeLogits(windows[first + i], ahead_of(i), logits);
      Discount(windows[first + i].key_noise, logits);
      CapAndMask(windows[first + i], logits);
    }
    RaiseMaxima(count);
    for (int i = 0; i < count; ++i) {
      AddValues(windows[first + i], ahead_of(count + i),
                logits_ + i * rows_ * kPageTokens,
                task_.sums + (first + i) * rows_);
    }
  }

  // A page as the products can read it. Formats with no product of their own,
  // and hot rows that end within a vector, become a tile of floats.
  Page Readable(const Page& page, const PageShape& shape) {
    const int width = PaddedDim(shape.dim);
    if (IsTide(page.format)) {
      return {page.codes, page.scales, width, page.format};
    }
    if (IsHot(page.format) && width == shape.dim) return page;
    Decode(BaseIsa(), page, shape, Basis::kPlain, tile_);
    return {.codes = reinterpret_cast<std::byte*>(tile_),
            .row_bytes = width * int64_t{sizeof(float)}};
  }

  static void PrefetchScales(const Page& page) {
    if (page.scales == nullptr) return;
    PrefetchLines<256>(page.scales, 0);
  }

  void ComputeLogits(const WindowView& window, const Page& ahead,
                     float* logits) {
    PrefetchScales(ahead);
    const Page page = Readable(window.keys, spec_.Shape(Role::kKeys, window));
    ForRowGroups(page.format, rows_, [&](auto format, auto count, int row) {
      float* to = logits + row * kPageTokens;
      if constexpr (IsHot(format()) || format() == Format::kTide8) {
        WideLogits<format(), count()>(
            page.codes, page.row_bytes, window.tokens, key_width_,
            (IsHot(format()) ? plain_ : rotated_) + row * key_width_,
            ahead.codes, to);
      } else {
        NarrowLogits<TideBits(format()), count()>(page.codes, key_width_,
                                                  narrow_ + row * key_width_,
                                                  ahead.codes, to);
      }
      if constexpr (IsTide(format())) {
        FinishTideLogits<TideBits(format()), count()>(page, row, to);
      }
    });
  }

  // Turns products with codes into logits: scales them, and adds the product
  // with the mean key. That one is in floats, as the mean may dwarf the rest.
  template <int kBits, int kRows>
  void FinishTideLogits(const Page& page, int row, float* logits) const {
    Floats dots[kRows] = {};
    for (int c = 0; c < key_width_; c += kLanes) {
      const Floats mean = LoadSigned(page.scales + kTideMeanOffset + c);
      for (int r = 0; r < kRows; ++r) {
        dots[r] =
            Fma(mean, Load(rotated_ + (row + r) * key_width_ + c), dots[r]);
      }
    }
    const Four biases = FoldEach(dots, Plus()) *
                        LoadAt<float>(page.scales + kTideMeanScaleOffset, 0);
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      const Floats bias = Splat(biases[r]);
      const float step = kBits == 8 ? 1 : narrow_step_[row + r];
      const float offset =
          kBits == 8 ? 0 : TideCenter(kBits) * narrow_total_[row + r];
      for (int i = 0; i < kPageVectors; ++i) {
        float* at = logits + r * kPageTokens + i * kLanes;
        Store(at, Fma((Load(at) - offset) * step, TokenScales(page, i), bias));
      }
    }
  }

  void Discount(float key_noise, float* logits) const {
    if (key_noise == 0) return;
    for (int i = 0; i < rows_ * kPageTokens; i += kLanes) {
      Store(logits + i,
            Load(logits + i) - key_noise / 2 * energy_[i / kPageTokens]);
    }
  }

  void CapAndMask(const WindowView& window, float* logits) const {
    const int64_t begin = std::clamp<int64_t>(
        spec_.FirstVisible(task_.position) - window.position, 0, window.tokens);
    const int64_t end = std::clamp<int64_t>(
        task_.position + 1 - window.position, begin, window.tokens);
    if (spec_.soft_cap > 0) {
      for (int i = 0; i < rows_ * kPageTokens; i += kLanes) {
        Store(logits + i, SoftCap(Load(logits + i), spec_.soft_cap));
      }
    }
    if (end - begin == kPageTokens) return;
    for (int r = 0; r < rows_; ++r) {
      float* row = logits + r * kPageTokens;
      std::fill(row, row + begin, kMasked);
      std::fill(row + end, row + kPageTokens, kMasked);
    }
  }

  void RaiseMaxima(int windows) {
    for (int r = 0; r < rows_; ++r) {
      Floats largest = Splat(task_.max[r]);
      for (int w = 0; w < windows; ++w) {
        const float* row = logits_ + (w * rows_ + r) * kPageTokens;
        Floats own = Load(row);
        for (int t = kLanes; t < kPageTokens; t += kLanes)
          own = Max(own, Load(row + t));
        largest = Max(largest, own);
      }
      const float max = MaxLane(largest);
      if (max == task_.max[r]) continue;
      const Floats rescale = Exp(Splat(task_.max[r] - max));
      task_.max[r] = max;
      for (int c = r * value_width_; c < (r + 1) * value_width_; c += kLanes) {
        Store(task_.output + c, Load(task_.output + c) * rescale);
        Store(rotated_output_ + c, Load(rotated_output_ + c) * rescale);
      }
    }
  }

  // Turns logits into weights in place, with tide values' scales folded in.
  template <Format kFormat, int kRows>
  static void Exponentiate(const Page& values, const float* maxima,
                           float* logits, WindowSums* sums) {
    Floats totals[kRows] = {};
    Floats squares[kRows] = {};
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int i = 0; i < kPageVectors; ++i) {
        float* at = logits + r * kPageTokens + i * kLanes;
        const Floats logit = Load(at) - maxima[r];
        const Floats weight = IsNarrow(kFormat) ? RoughExp(logit) : Exp(logit);
        totals[r] += weight;
        squares[r] = Fma(weight, weight, squares[r]);
        Store(at, IsTide(kFormat) ? weight * TokenScales(values, i) : weight);
      }
    }
    const Four total = FoldEach(totals, Plus());
    const Four square = FoldEach(squares, Plus());
    for (int r = 0; r < kRows; ++r) sums[r] = {maxima[r], total[r], square[r]};
  }

  void AddValues(const WindowView& window, const Page& ahead, float* logits,
                 WindowSums* sums) {
    PrefetchScales(ahead);
    const int tokens = DistinctRows(window);
    const Page page = Readable(
        window.values, spec_.Shape(Role::kValues, window.position, tokens));
    ForRowGroups(page.format, rows_, [&](auto format, auto count, int row) {
      float* from = logits + row * kPageTokens;
      Exponentiate<format(), count()>(page, task_.max + row, from, sums + row);
      for (int r = 0; tokens < window.tokens && r < count(); ++r) {
        from[r * kPageTokens] = sums[row + r].sum;
      }
      float* to = (IsHot(format()) ? task_.output : rotated_output_) +
                  row * value_width_;
      if constexpr (IsHot(format()) || format() == Format::kTide8) {
        WideSum<format(), count()>(page.codes, page.row_bytes, tokens,
                                   value_width_, from, ahead.codes, to);
      } else {
        NarrowSum<TideBits(format()), count()>(page.codes, value_width_, from,
                                               ahead.codes, to);
      }
    });
  }

  const SpanTask& task_;
  const AttentionSpec& spec_;
  const int rows_;
  const int key_width_;
  const int value_width_;
  // The scaled queries, [rows, key_width]: as given, rotated, and rotated and
  // rounded to int8, in groups for NarrowLogits. Each int8 row has a step, and
  // the total of its codes.
  float* const plain_;
  float* const rotated_;
  int8_t* const narrow_;
  float* const narrow_step_;
  float* const narrow_total_;
  float* const energy_;          // [rows]: their squared norms.
  float* const logits_;          // [kRunWindows, rows, kPageTokens]
  float* const rotated_output_;  // [rows, value_width]: the tide pages' part.
  float* const tile_;
};

}  // namespace
}  // namespace kvtide::kernels::KVTIDE_ISA
KVTIDE_END_SIMD

namespace kvtide::kernels::KVTIDE_ISA {

void AttendToken(const SpanTask& task, Workspace& workspace) {
  TokenAttention(task, workspace).Run();
}

}  // namespace kvtide::kernels::KVTIDE_ISA
