// Attention for a block of tokens. Queries, logits and outputs are held
// transposed, one row of the task to a lane. Both products are then the same
// small matrix multiplication, and the softmax needs no horizontal step.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/format.h"
#include "kernels/rotation.h"
#include "kernels/x86/isas.h"
#include "kernels/x86/simd.h"

KVTIDE_BEGIN_SIMD
namespace kvtide::kernels::KVTIDE_ISA {
namespace {

// The tokens whose logits are held at once, against one maximum.
constexpr int kRunTokens = 128;
constexpr int kPanelRows = 4;

// c[i][lane] (+)= sum over k of a[i * a_row + k * a_step] * b[k][lane].
struct Product {
  const float* a;
  int a_row;
  int a_step;
  const float* b;
  float* c;
  int pitch;  // Of b and c.
  int rows;   // Rounded up to kPanelRows, in both a and c.
  int depth;
};

enum class Mode { kSet, kAdd };

template <Mode kMode, int kVectors>
void MultiplyPanel(const Product& product, int lane) {
  const ptrdiff_t a_row = product.a_row;
  const ptrdiff_t a_step = product.a_step;
  const ptrdiff_t pitch = product.pitch;
  for (int row = 0; row < product.rows; row += kPanelRows) {
    const float* a = product.a + row * a_row;
    const float* b = product.b + lane;
    float* c = product.c + row * pitch + lane;
    Floats sums[kPanelRows * kVectors];
#pragma GCC unroll 12
    for (int i = 0; i < kPanelRows * kVectors; ++i) {
      sums[i] = kMode == Mode::kSet
                    ? Splat(0)
                    : Load(c + i / kVectors * pitch + i % kVectors * kLanes);
    }
    for (int k = product.depth; k > 0; --k, a += a_step, b += pitch) {
#pragma GCC unroll 12
      for (int i = 0; i < kPanelRows * kVectors; ++i) {
        sums[i] = Fma(Splat(a[i / kVectors * a_row]),
                      Load(b + i % kVectors * kLanes), sums[i]);
      }
    }
#pragma GCC unroll 12
    for (int i = 0; i < kPanelRows * kVectors; ++i) {
      Store(c + i / kVectors * pitch + i % kVectors * kLanes, sums[i]);
    }
  }
}

template <Mode kMode>
void Multiply(const Product& product, int lanes) {
  for (int lane = 0; lane < lanes;) {
    const int left = (lanes - lane) / kLanes;
    // Two and two keep the multipliers busier than three and one.
    const int vectors = left == 4 ? 2 : std::min(left, 3);
    WithConstant<3, 2, 1>(vectors, [&](auto count) {
      MultiplyPanel<kMode, count()>(product, lane);
    });
    lane += vectors * kLanes;
  }
}

// Transposes a [rows, columns] array; both are multiples of eight.
void Transpose(const float* from, int from_pitch, int rows, int columns,
               float* to, int to_pitch) {
  for (int r = 0; r < rows; r += 8) {
    for (int c = 0; c < columns; c += 4) {
      const float* block = from + r * from_pitch + c;
      __m256 x[4];
      for (int i = 0; i < 4; ++i) {
        x[i] = _mm256_loadu2_m128(block + (i + 4) * from_pitch,
                                  block + i * from_pitch);
      }
      const __m256 low[] = {_mm256_unpacklo_ps(x[0], x[1]),
                            _mm256_unpacklo_ps(x[2], x[3])};
      const __m256 high[] = {_mm256_unpackhi_ps(x[0], x[1]),
                             _mm256_unpackhi_ps(x[2], x[3])};
      float* out = to + c * to_pitch + r;
      _mm256_storeu_ps(out, _mm256_shuffle_ps(low[0], low[1], 0x44));
      _mm256_storeu_ps(out + to_pitch, _mm256_shuffle_ps(low[0], low[1], 0xee));
      _mm256_storeu_ps(out + 2 * to_pitch,
                       _mm256_shuffle_ps(high[0], high[1], 0x44));
      _mm256_storeu_ps(out + 3 * to_pitch,
                       _mm256_shuffle_ps(high[0], high[1], 0xee));
    }
  }
}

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
            lanes_ * std::max(key_width_, value_width_), 0.0F)),
        queries_{workspace.Take<float>(key_width_ * pitch_),
                 workspace.Take<float>(key_width_ * pitch_)},
        outputs_{workspace.TakeFilled(value_width_ * pitch_, 0.0F),
                 workspace.TakeFilled(value_width_ * pitch_, 0.0F)},
        logits_(workspace.Take<float>((kRunTokens + kPanelRows) * pitch_)),
        max_(workspace.TakeFilled(lanes_, kNoLogit)),
        energy_(workspace.TakeFilled(lanes_, 0.0F)),
        token_of_lane_(workspace.Take<Ints>(lanes_ / kLanes)),
        tile_(workspace.TakeFilled(
            kPageTokens * std::max(key_width_, value_width_), 0.0F)) {}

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
      Avx2Isa().load_row(task_.queries.Row(r / group, r % group),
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
    Rotate(Avx2Isa(), by_row_, rows_, key_width_);
    Transpose(by_row_, key_width_, lanes_, key_width_, queries_.rotated,
              pitch_);
  }

  // Decodes a page into the tile, and returns the basis that it is in.
  Basis DecodeTile(const Page& page, const PageShape& shape) {
    const Codec& codec = CodecOf(page.format);
    codec.decode(Avx2Isa(), page, shape, tile_);
    return codec.basis;
  }

  void AttendRun(std::span<const WindowView> windows, int tokens,
                 WindowSums* sums) {
    float* logits = logits_;
    for (const WindowView& window : windows) {
      const Basis basis =
          DecodeTile(window.keys, spec_.Shape(Role::kKeys, window));
      Multiply<Mode::kSet>({tile_, key_width_, 1, queries_[basis], logits,
                            pitch_, window.tokens, key_width_},
                           lanes_);
      Discount(window, logits);
      CapAndMask(window, logits);
      logits += window.tokens * pitch_;
    }
    RaiseMaxima(tokens);
    logits = logits_;
    for (const WindowView& window : windows) {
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
      logits += window.tokens * pitch_;
      sums += rows_;
    }
  }

  void Discount(const WindowView& window, float* logits) const {
    if (window.key_noise == 0) return;
    for (int lane = 0; lane < lanes_; lane += kLanes) {
      const Floats excess = Load(energy_ + lane) * (window.key_noise / 2);
      for (int i = lane; i < window.tokens * pitch_; i += pitch_) {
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
      for (int i = 0; i < std::min(kLanes, rows_ - lane); ++i) {
        sums[lane + i] = {max[i], sum[i], square[i]};
      }
    }
  }

  void WriteOutput() {
    std::copy_n(max_, rows_, task_.max);
    const int size = rows_ * value_width_;
    Transpose(outputs_.rotated, pitch_, value_width_, lanes_, by_row_,
              value_width_);
    Unrotate(Avx2Isa(), by_row_, rows_, value_width_);
    std::copy_n(by_row_, size, task_.output);
    Transpose(outputs_.plain, pitch_, value_width_, lanes_, by_row_,
              value_width_);
    for (int i = 0; i < size; ++i) task_.output[i] += by_row_[i];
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
};

}  // namespace
}  // namespace kvtide::kernels::KVTIDE_ISA
KVTIDE_END_SIMD

namespace kvtide::kernels::KVTIDE_ISA {

void AttendChunk(const SpanTask& task, Workspace& workspace) {
  ChunkAttention(task, workspace).Run();
}

}  // namespace kvtide::kernels::KVTIDE_ISA
