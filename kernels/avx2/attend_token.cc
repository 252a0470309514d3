// Attention for one token. Windows are taken in runs: first the logits of the
// whole run, then its weights against one maximum, so that the output is
// rescaled once a run and not once a page.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/avx2/avx2.h"
#include "kernels/avx2/page_products.h"
#include "kernels/avx2/simd.h"
#include "kernels/format.h"
#include "kernels/formats/tide_layout.h"
#include "kernels/rotation.h"

KVTIDE_BEGIN_AVX2
namespace kvtide::kernels::avx2 {
namespace {

constexpr int kRunWindows = 16;

// Calls `body(format, count, first)` for `rows` in groups of up to four, with
// the format and the count as constants.
template <typename Body>
void ForRowGroups(Format format, int rows, Body body) {
  WithConstant<Format::kTide4, Format::kTide2, Format::kTide8, Format::kF16,
               Format::kBF16, Format::kF32>(format, [&](auto constant) {
    for (int first = 0; first < rows; first += 4) {
      WithConstant<4, 3, 2, 1>(std::min(4, rows - first), [&](auto count) {
        body(constant, count, first);
      });
    }
  });
}

__m256 TokenScales(const Page& page, int vector) {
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
        logits_(workspace.Take<float>(kRunWindows * rows_ * kPageTokens)),
        rotated_output_(workspace.TakeFilled(rows_ * value_width_, 0.0F)),
        tile_(workspace.Take<float>(kTileFloats)) {}

  void Run() {
    PrepareQueries();
    std::fill_n(task_.output, rows_ * value_width_, 0.0F);
    std::fill_n(task_.max, rows_, kNoLogit);
    const int windows = static_cast<int>(task_.windows.size());
    for (int first = 0; first < windows; first += kRunWindows) {
      AttendRun(first, std::min(first + kRunWindows, windows));
    }
    Unrotate(Avx2Isa(), rotated_output_, rows_, value_width_);
    for (int i = 0; i < rows_ * value_width_; ++i) {
      task_.output[i] += rotated_output_[i];
    }
  }

 private:
  void PrepareQueries() {
    for (int r = 0; r < rows_; ++r) {
      Avx2Isa().load_row(task_.queries.Row(0, r), task_.queries.dtype,
                         spec_.key_dim, plain_ + r * key_width_);
    }
    for (int i = 0; i < rows_ * key_width_; ++i) {
      rotated_[i] = plain_[i] *= spec_.scale;
    }
    Rotate(Avx2Isa(), rotated_, rows_, key_width_);
    for (int r = 0; r < rows_; ++r) {
      const float* query = rotated_ + r * key_width_;
      __m256 largest = Splat(1e-30F);
      for (int c = 0; c < key_width_; c += kLanes) {
        largest = _mm256_max_ps(largest, Abs(Load(query + c)));
      }
      narrow_step_[r] = MaxLane(largest) / 127;
      __m256 total = Splat(0);
      for (int c = 0; c < key_width_; c += kLanes) {
        const __m256i codes =
            _mm256_cvtps_epi32(Load(query + c) / narrow_step_[r]);
        total += _mm256_cvtepi32_ps(codes);
        const __m128i words = _mm_packs_epi32(
            _mm256_castsi256_si128(codes), _mm256_extracti128_si256(codes, 1));
        _mm_storeu_si64(narrow_ + r * key_width_ + c,
                        _mm_packs_epi16(words, words));
      }
      narrow_total_[r] = SumLanes(total);
    }
  }

  void AttendRun(int first, int end) {
    const std::span<const WindowView> windows = task_.windows;
    const auto logits_of = [&](int w) {
      return logits_ + (w - first) * rows_ * kPageTokens;
    };
    for (int w = first; w < end; ++w) {
      ComputeLogits(windows[w],
                    w + 1 < end ? windows[w + 1].keys : windows[first].values,
                    logits_of(w));
      CapAndMask(windows[w], logits_of(w));
    }
    RaiseMaxima(end - first);
    const Page& after = windows[std::min<size_t>(end, windows.size() - 1)].keys;
    for (int w = first; w < end; ++w) {
      Exponentiate(windows[w], logits_of(w), task_.sums + w * rows_);
      AddValues(windows[w], w + 1 < end ? windows[w + 1].values : after,
                logits_of(w));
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
    Decode(Avx2Isa(), page, shape, Basis::kPlain, tile_);
    return {.codes = reinterpret_cast<std::byte*>(tile_),
            .row_bytes = width * int64_t{sizeof(float)}};
  }

  static void PrefetchScales(const Page& page) {
    if (page.scales == nullptr) return;
    for (int line = 0; line < 4; ++line) Prefetch(page.scales, line * 64);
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
    __m256 dots[kRows] = {};
    for (int c = 0; c < key_width_; c += kLanes) {
      const __m256 mean = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(
          _mm_loadu_si64(page.scales + kTideMeanOffset + c)));
      for (int r = 0; r < kRows; ++r) {
        dots[r] = _mm256_fmadd_ps(
            mean, Load(rotated_ + (row + r) * key_width_ + c), dots[r]);
      }
    }
    const auto mean_scale =
        LoadAt<float>(page.scales + kTideMeanScaleOffset, 0);
    for (int r = 0; r < kRows; ++r) {
      const __m256 bias = Splat(SumLanes(dots[r]) * mean_scale);
      const float step = kBits == 8 ? 1 : narrow_step_[row + r];
      const float offset =
          kBits == 8 ? 0 : TideCenter(kBits) * narrow_total_[row + r];
      for (int i = 0; i < kPageVectors; ++i) {
        float* at = logits + r * kPageTokens + i * kLanes;
        Store(at, _mm256_fmadd_ps((Load(at) - offset) * step,
                                  TokenScales(page, i), bias));
      }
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
      __m256 largest = Splat(task_.max[r]);
      for (int w = 0; w < windows; ++w) {
        const float* row = logits_ + (w * rows_ + r) * kPageTokens;
        largest = _mm256_max_ps(
            largest,
            _mm256_max_ps(_mm256_max_ps(Load(row), Load(row + 8)),
                          _mm256_max_ps(Load(row + 16), Load(row + 24))));
      }
      const float max = MaxLane(largest);
      if (max == task_.max[r]) continue;
      const __m256 rescale = Exp(Splat(task_.max[r] - max));
      task_.max[r] = max;
      for (int c = r * value_width_; c < (r + 1) * value_width_; c += kLanes) {
        Store(task_.output + c, Load(task_.output + c) * rescale);
        Store(rotated_output_ + c, Load(rotated_output_ + c) * rescale);
      }
    }
  }

  // Turns logits into weights in place, with tide values' scales folded in.
  void Exponentiate(const WindowView& window, float* logits,
                    WindowSums* sums) const {
    const bool scaled = IsTide(window.values.format);
    const int vectors = CeilDiv(window.tokens, kLanes);
    for (int r = 0; r < rows_; ++r) {
      const float max = task_.max[r];
      __m256 sum = Splat(0);
      __m256 square = Splat(0);
      for (int i = 0; i < vectors; ++i) {
        float* at = logits + r * kPageTokens + i * kLanes;
        const __m256 weight = Exp(Load(at) - max);
        sum += weight;
        square = _mm256_fmadd_ps(weight, weight, square);
        Store(at, scaled ? weight * TokenScales(window.values, i) : weight);
      }
      sums[r] = {max, SumLanes(sum), SumLanes(square)};
    }
  }

  void AddValues(const WindowView& window, const Page& ahead,
                 const float* weights) {
    PrefetchScales(ahead);
    const Page page =
        Readable(window.values, spec_.Shape(Role::kValues, window));
    ForRowGroups(page.format, rows_, [&](auto format, auto count, int row) {
      const float* from = weights + row * kPageTokens;
      float* to = (IsHot(format()) ? task_.output : rotated_output_) +
                  row * value_width_;
      if constexpr (IsHot(format()) || format() == Format::kTide8) {
        WideSum<format(), count()>(page.codes, page.row_bytes, window.tokens,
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
  // rounded to int8. Each int8 row has a step, and the total of its codes.
  float* const plain_;
  float* const rotated_;
  int8_t* const narrow_;
  float* const narrow_step_;
  float* const narrow_total_;
  float* const logits_;          // [kRunWindows, rows, kPageTokens]
  float* const rotated_output_;  // [rows, value_width]: the tide pages' part.
  float* const tile_;
};

}  // namespace
}  // namespace kvtide::kernels::avx2
KVTIDE_END_AVX2

namespace kvtide::kernels::avx2 {

void AttendToken(const SpanTask& task, Workspace& workspace) {
  TokenAttention(task, workspace).Run();
}

}  // namespace kvtide::kernels::avx2
