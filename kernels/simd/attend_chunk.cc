// Attention for a block of tokens. Queries, logits and outputs are held
// transposed, one row of the task to a lane. Both products are then the same
// small matrix multiplication, and the softmax needs no horizontal step.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "kernels/rotation.h"
#include "kernels/simd/chunk_queries.h"
#include "kernels/simd/isas.h"
#include "kernels/simd/narrow_chunk.h"
#include "kernels/simd/simd.h"
#include "kernels/simd/wide_panels.h"

KVTIDE_BEGIN_SIMD
namespace kvtide::kernels::KVTIDE_ISA {
namespace {

// The tokens whose logits are held at once, against one maximum.
constexpr int kRunTokens = 128;

class ChunkAttention {
 public:
  ChunkAttention(const SpanTask& task, Workspace& workspace)
      : task_(task),
        spec_(*task.spec),
        rows_(task.rows()),
        lanes_(RoundUp(rows_, kLanes)),
        // An odd number of vectors, so that columns spread over the cache.
        pitch_(lanes_ | kLanes),
        value_width_(PaddedDim(spec_.value_dim)),
        widest_(std::max(PaddedDim(spec_.key_dim), value_width_)),
        by_row_(workspace.Take<float>(lanes_ * RoundUp(widest_, kLanes))),
        outputs_{
            workspace.TakeFilled(RoundUp(value_width_, kLanes) * pitch_, 0.0F),
            workspace.TakeFilled(RoundUp(value_width_, kLanes) * pitch_, 0.0F)},
        logits_(workspace.Take<float>((kRunTokens + kPanelRows) * pitch_)),
        max_(workspace.TakeFilled(lanes_, kNoLogit)),
        token_of_lane_(workspace.Take<Ints>(lanes_ / kLanes)),
        reach_of_lane_(workspace.Take<Ints>(lanes_ / kLanes)),
        tile_(workspace.TakeFilled(kPageTokens * widest_, 0.0F)),
        every_channel_(workspace.TakeFilled(lanes_, 0.0F)),
        with_keys_(task, lanes_, pitch_, tile_, workspace),
        narrow_values_(value_width_, lanes_, pitch_, workspace) {
    if (spec_.latent)
      with_latent_.emplace(task, lanes_, pitch_, tile_, workspace);
  }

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
    for (int lane = 0; lane < lanes_; ++lane) {
      const int token = lane / task_.queries.heads;
      const int64_t position = task_.position + token;
      token_of_lane_[lane / kLanes][lane % kLanes] = token;
      reach_of_lane_[lane / kLanes][lane % kLanes] =
          static_cast<int>(position + 1 - spec_.FirstVisible(position));
    }
    with_keys_.Prepare(by_row_);
    if (with_latent_.has_value()) with_latent_->Prepare(by_row_);
  }

  void AttendRun(std::span<const WindowView> windows, int tokens,
                 WindowSums* sums) {
    float* logits = logits_;
    for (size_t w = 0; w < windows.size(); ++w) {
      with_keys_.Meet(windows, w, logits);
      if (with_latent_.has_value()) with_latent_->Meet(windows, w, logits);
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

  void AddWideValues(const WindowView& window, float* logits,
                     WindowSums* sums) {
    Exponentiate(window.tokens, logits, sums);
    const int rows = DistinctRows(window);
    for (int r = 0; rows < window.tokens && r < rows_; ++r) {
      logits[r] = sums[r].sum;
    }
    const Basis basis =
        DecodeTile(window.values,
                   spec_.Shape(Role::kValues, window.position, rows), tile_);
    Multiply<Mode::kAdd>({tile_, 1, value_width_, logits, outputs_[basis],
                          pitch_, value_width_, rows},
                         lanes_);
  }

  void CapAndMask(const WindowView& window, float* logits) const {
    const int64_t last_query = task_.position + task_.queries.tokens - 1;
    const bool all_visible =
        window.position + window.tokens - 1 <= task_.position &&
        window.position >= spec_.FirstVisible(last_query);
    if (all_visible && spec_.soft_cap == 0) return;
    for (int t = 0; t < window.tokens; ++t) {
      const auto first_age =
          static_cast<int>(task_.position - window.position - t);
      for (int lane = 0; lane < lanes_; lane += kLanes) {
        const Ints age = token_of_lane_[lane / kLanes] + first_age;
        float* at = logits + t * pitch_ + lane;
        Floats logit =
            spec_.soft_cap > 0 ? SoftCap(Load(at), spec_.soft_cap) : Load(at);
        logit = age >= 0 ? logit : Splat(kMasked);
        Store(at, age < reach_of_lane_[lane / kLanes] ? logit : Splat(kMasked));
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
  const int value_width_;
  const int widest_;
  float* const by_row_;     // [lanes, width]: on the way in or out.
  const PerBasis outputs_;  // [value_width, pitch]
  float* const logits_;     // [kRunTokens, pitch]
  float* const max_;        // [lanes]
  Ints* const token_of_lane_;
  Ints* const reach_of_lane_;  // The tokens that it sees.
  float* const tile_;
  // [lanes]: what is still to be added to each channel of the rotated outputs.
  float* const every_channel_;
  ChunkQueries<Role::kKeys> with_keys_;
  std::optional<ChunkQueries<Role::kValues>> with_latent_;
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
