// Attention for a block of tokens. Queries, logits and outputs are held
// transposed, one row of the task to a lane. Both products are then the same
// small matrix multiplication, and the softmax needs no horizontal step.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/format.h"
#include "kernels/formats/tide_layout.h"
#include "kernels/rotation.h"
#include "kernels/simd/isas.h"
#include "kernels/simd/narrow_chunk.h"
#include "kernels/simd/simd.h"
#include "kernels/simd/wide_panels.h"

KVTIDE_BEGIN_SIMD
namespace kvtide::kernels::KVTIDE_ISA {
namespace {

// The tokens whose logits are held at once, against one maximum.
constexpr int kRunTokens = 128;

// An array for each basis.
struct PerBasis {
  float* operator[](Basis basis) const {
    return basis == Basis::kPlain ? plain : rotated;
  }

  float* plain;
  float* rotated;
};

class ChunkAttention {
 public:
  ChunkAttention(const SpanTask& task, Workspace& workspace)
      : task_(task),
        spec_(*task.spec),
        rows_(task.rows()),
        lanes_(RoundUp(rows_, kLanes)),
        // An odd number of vectors, so that columns spread over the cache.
        pitch_(lanes_ | kLanes),
        key_width_(PaddedDim(spec_.key_dim)),
        value_width_(PaddedDim(spec_.value_dim)),
        by_row_(workspace.TakeFilled(
            lanes_ * RoundUp(std::max(key_width_, value_width_), kLanes),
            0.0F)),
        queries_{workspace.Take<float>(key_width_ * pitch_),
                 workspace.Take<float>(key_width_ * pitch_)},
        outputs_{
            workspace.TakeFilled(RoundUp(value_width_, kLanes) * pitch_, 0.0F),
            workspace.TakeFilled(RoundUp(value_width_, kLanes) * pitch_, 0.0F)},
        logits_(workspace.Take<float>((kRunTokens + kPanelRows) * pitch_)),
        max_(workspace.TakeFilled(lanes_, kNoLogit)),
        energy_(workspace.TakeFilled(lanes_, 0.0F)),
        token_of_lane_(workspace.Take<Ints>(lanes_ / kLanes)),
        tile_(workspace.TakeFilled(
            kPageTokens * std::max(key_width_, value_width_), 0.0F)),
        biases_(workspace.Take<float>(kPanelRows * pitch_)),
        every_channel_(workspace.TakeFilled(lanes_, 0.0F)),
        narrow_keys_(key_width_, lanes_, pitch_, workspace),
        narrow_values_(value_width_, lanes_, pitch_, workspace) {}

  void Run() {
    PrepareQueries();
    const std::span<const WindowView> windows = task_.windows;
    for (size_t first = 0; first < windows.size();) {
      size_t end = first;
      int tokens = 0;
      while (end < windows.size() &&
             tokens + windows[end].tokens <= kRunTokens) {
        tokens += windows[end++].tokens;
      }
      AttendRun(windows.subspan(first, end - first), tokens,
                task_.sums + first * rows_);
      first = end;
    }
    WriteOutput();
  }

 private:
  void PrepareQueries() {
    const int group = task_.queries.heads;
    for (int lane = 0; lane < lanes_; ++lane) {
      token_of_lane_[lane / kLanes][lane % kLanes] = lane / group;
    }
    for (int r = 0; r < rows_; ++r) {
      BaseIsa().load_row(task_.queries.Row(r / group, r % group),
                         task_.queries.dtype, spec_.key_dim,
                         by_row_ + r * key_width_);
    }
    for (int i = 0; i < rows_ * key_width_; ++i) by_row_[i] *= spec_.scale;
    Transpose(by_row_, key_width_, lanes_, key_width_, queries_.plain, pitch_);
    for (int i = 0; i < key_width_ * pitch_; i += pitch_) {
      for (int lane = 0; lane < lanes_; lane += kLanes) {
        const Floats query = Load(queries_.plain + i + lane);
        Store(energy_ + lane, Fma(query, query, Load(energy_ + lane)));
      }
    }
    Rotate(BaseIsa(), by_row_, rows_, key_width_);
    Transpose(by_row_, key_width_, lanes_, key_width_, queries_.rotated,
              pitch_);
    narrow_keys_.SetQueries(queries_.rotated);
  }

  // Decodes a page into the tile, and returns the basis that it is in.
  Basis DecodeTile(const Page& page, const PageShape& shape) {
    const Codec& codec = CodecOf(page.format);
    codec.decode(BaseIsa(), page, shape, tile_);
    return codec.basis;
  }

  void AttendRun(std::span<const WindowView> windows, int tokens,
                 WindowSums* sums) {
    float* logits = logits_;
    for (size_t w = 0; w < windows.size(); ++w) {
      if (w % kPanelRows == 0) MultiplyMeans(windows.subspan(w));
      ComputeLogits(windows[w], biases_ + w % kPanelRows * pitch_, logits);
      CapAndMask(windows[w], logits);
      logits += windows[w].tokens * pitch_;
    }
    RaiseMaxima(tokens);
    logits = logits_;
    for (const WindowView& window : windows) {
      if (IsNarrow(window.values.format)) {
        AddNarrowValues(window, logits, sums);
      } else {
        AddWideValues(window, logits, sums);
      }
      logits += window.tokens * pitch_;
      sums += rows_;
    }
    narrow_values_.Flush(outputs_.rotated);
  }

  // Gives the first windows with narrow keys their biases: the products with
  // their mean keys. Those are in floats, as a mean may dwarf the rest.
  void MultiplyMeans(std::span<const WindowView> windows) {
    bool any = false;
    for (size_t w = 0; w < std::min<size_t>(kPanelRows, windows.size()); ++w) {
      const Page& page = windows[w].keys;
      if (!IsNarrow(page.format)) continue;
      any = true;
      const auto scale = LoadAt<float>(page.scales + kTideMeanScaleOffset, 0);
      for (int c = 0; c < key_width_; ++c) {
        tile_[w * key_width_ + c] =
            scale * LoadAt<int8_t>(page.scales + kTideMeanOffset, c);
      }
    }
    if (!any) return;
    Multiply<Mode::kSet>({tile_, key_width_, 1, queries_.rotated, biases_,
                          pitch_, kPanelRows, key_width_},
                         lanes_);
  }

  void ComputeLogits(const WindowView& window, float* biases, float* logits) {
    if (IsNarrow(window.keys.format)) {
      Discount(window.key_noise, 1, biases);
      narrow_keys_.Logits(window.keys, window.tokens, biases, logits);
      return;
    }
    const Basis basis =
        DecodeTile(window.keys, spec_.Shape(Role::kKeys, window));
    Multiply<Mode::kSet>({tile_, key_width_, 1, queries_[basis], logits, pitch_,
                          window.tokens, key_width_},
                         lanes_);
    Discount(window.key_noise, window.tokens, logits);
  }

  void AddWideValues(const WindowView& window, float* logits,
                     WindowSums* sums) {
    Exponentiate(window.tokens, logits, sums);
    const int rows = DistinctRows(window);
    for (int r = 0; rows < window.tokens && r < rows_; ++r) {
      logits[r] = sums[r].sum;
    }
    const Basis basis = DecodeTile(
        window.values, spec_.Shape(Role::kValues, window.position, rows));
    Multiply<Mode::kAdd>({tile_, 1, value_width_, logits, outputs_[basis],
                          pitch_, value_width_, rows},
                         lanes_);
  }

  void Discount(float key_noise, int tokens, float* logits) const {
    if (key_noise == 0) return;
    for (int lane = 0; lane < lanes_; lane += kLanes) {
      const Floats excess = Load(energy_ + lane) * (key_noise / 2);
      for (int i = lane; i < tokens * pitch_; i += pitch_) {
        Store(logits + i, Load(logits + i) - excess);
      }
    }
  }

  void CapAndMask(const WindowView& window, float* logits) const {
    const int64_t last_query = task_.position + task_.queries.tokens - 1;
    const bool all_visible =
        window.position + window.tokens - 1 <= task_.position &&
        window.position >= spec_.FirstVisible(last_query);
    if (all_visible && spec_.soft_cap == 0) return;
    const int reach = spec_.sliding_window > 0
                          ? static_cast<int>(spec_.sliding_window)
                          : INT32_MAX;
    for (int t = 0; t < window.tokens; ++t) {
      const auto first_age =
          static_cast<int>(task_.position - window.position - t);
      for (int lane = 0; lane < lanes_; lane += kLanes) {
        const Ints age = token_of_lane_[lane / kLanes] + first_age;
        float* at = logits + t * pitch_ + lane;
        Floats logit =
            spec_.soft_cap > 0 ? SoftCap(Load(at), spec_.soft_cap) : Load(at);
        logit = age >= 0 ? logit : Splat(kMasked);
        Store(at, age < reach ? logit : Splat(kMasked));
      }
    }
  }

  void RaiseMaxima(int tokens) {
    for (int lane = 0; lane < lanes_; lane += kLanes) {
      const Floats before = Load(max_ + lane);
      Floats max = before;
      for (int t = 0; t < tokens; ++t) {
        max = Max(max, Load(logits_ + t * pitch_ + lane));
      }
      if (MaxLane(max - before) == 0) continue;
      Store(max_ + lane, max);
      const Floats rescale = Exp(before - max);
      Store(every_channel_ + lane, Load(every_channel_ + lane) * rescale);
      for (int i = lane; i < value_width_ * pitch_; i += pitch_) {
        Store(outputs_.plain + i, Load(outputs_.plain + i) * rescale);
        Store(outputs_.rotated + i, Load(outputs_.rotated + i) * rescale);
      }
    }
  }

  // Turns the logits of one window into weights, in place.
  void Exponentiate(int tokens, float* logits, WindowSums* sums) const {
    const int pitch = pitch_;
    for (int lane = 0; lane < lanes_; lane += kLanes) {
      const Floats max = Load(max_ + lane);
      Floats sum = Splat(0);
      Floats square = Splat(0);
      for (int t = 0; t < tokens; ++t) {
        float* at = logits + t * pitch + lane;
        const Floats weight = Exp(Load(at) - max);
        Store(at, weight);
        sum += weight;
        square = Fma(weight, weight, square);
      }
      WriteSums(lane, sum, square, sums);
    }
  }

  void AddNarrowValues(const WindowView& window, const float* logits,
                       WindowSums* sums) {
    if (narrow_values_.full()) narrow_values_.Flush(outputs_.rotated);
    narrow_values_.Add(window.values);
    float scales[kPageTokens];
    LoadScales(window.values, scales);
    const int pitch = pitch_;
    const int tokens = window.tokens;
    Floats weights[kPageTokens];
    for (int t = tokens; t < kPageTokens; ++t) weights[t] = Splat(0);
    for (int lane = 0; lane < lanes_; lane += kLanes) {
      const Floats max = Load(max_ + lane);
      Floats sum = Splat(0);
      Floats square = Splat(0);
      Floats greatest = Splat(0);
#pragma GCC unroll 2
      for (int t = 0; t < tokens; ++t) {
        const Floats weight = RoughExp(Load(logits + t * pitch + lane) - max);
        sum += weight;
        square = Fma(weight, weight, square);
        weights[t] = weight * scales[t];
        greatest = Max(greatest, weights[t]);
      }
      WriteSums(lane, sum, square, sums);
      Store(every_channel_ + lane,
            Load(every_channel_ + lane) +
                narrow_values_.SetWeights(lane, weights, greatest));
    }
  }

  void WriteSums(int lane, Floats sum, Floats square, WindowSums* sums) const {
    for (int i = 0; i < std::min(kLanes, rows_ - lane); ++i) {
      sums[lane + i] = {max_[lane + i], sum[i], square[i]};
    }
  }

  void WriteOutput() {
    std::copy_n(max_, rows_, task_.max);
    const int width = value_width_;
    const int padded = RoundUp(width, kLanes);
    Transpose(outputs_.rotated, pitch_, padded, lanes_, by_row_, padded);
    for (int r = 0; r < rows_; ++r) {
      for (int c = 0; c < width; ++c) {
        task_.output[r * width + c] =
            by_row_[r * padded + c] + every_channel_[r];
      }
    }
    Unrotate(BaseIsa(), task_.output, rows_, width);
    Transpose(outputs_.plain, pitch_, padded, lanes_, by_row_, padded);
    for (int r = 0; r < rows_; ++r) {
      for (int c = 0; c < width; ++c) {
        task_.output[r * width + c] += by_row_[r * padded + c];
      }
    }
  }

  const SpanTask& task_;
  const AttentionSpec& spec_;
  const int rows_;
  const int lanes_;
  const int pitch_;
  const int key_width_;
  const int value_width_;
  float* const by_row_;     // [lanes, width]: on the way in or out.
  const PerBasis queries_;  // [key_width, pitch], scaled.
  const PerBasis outputs_;  // [value_width, pitch]
  float* const logits_;     // [kRunTokens, pitch]
  float* const max_;        // [lanes]
  float* const energy_;     // [lanes]: the queries' squared norms.
  Ints* const token_of_lane_;
  float* const tile_;
  float* const biases_;  // [kPanelRows, pitch]
  // [lanes]: what is still to be added to each channel of the rotated outputs.
  float* const every_channel_;
  NarrowKeys narrow_keys_;
  NarrowValues narrow_values_;
};

}  // namespace
}  // namespace kvtide::kernels::KVTIDE_ISA
KVTIDE_END_SIMD

namespace kvtide::kernels::KVTIDE_ISA {

void AttendChunk(const SpanTask& task, Workspace& workspace) {
  ChunkAttention(task, workspace).Run();
}

}  // namespace kvtide::kernels::KVTIDE_ISA
