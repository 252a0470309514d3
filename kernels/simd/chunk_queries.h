// A chunk's queries, and their products with one page of each window. Its
// arrays have a row of the task in each lane.

#ifndef KVTIDE_KERNELS_SIMD_CHUNK_QUERIES_H_
#define KVTIDE_KERNELS_SIMD_CHUNK_QUERIES_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/format.h"
#include "kernels/formats/tide_layout.h"
#include "kernels/isa.h"
#include "kernels/rotation.h"
#include "kernels/simd/isas.h"
#include "kernels/simd/narrow_chunk.h"
#include "kernels/simd/simd.h"
#include "kernels/simd/wide_panels.h"

KVTIDE_BEGIN_SIMD
namespace kvtide::kernels::KVTIDE_ISA {

// An array for each basis.
struct PerBasis {
  float* operator[](Basis basis) const {
    return basis == Basis::kPlain ? plain : rotated;
  }

  float* plain;
  float* rotated;
};

// Decodes a page into a tile, and returns the basis that it is in.
inline Basis DecodeTile(const Page& page, const PageShape& shape, float* tile) {
  const Codec& codec = CodecOf(page.format);
  codec.decode(BaseIsa(), page, shape, tile);
  return codec.basis;
}

// The channels that meet the keys, or those that meet the values of a latent.
template <Role kRole>
class ChunkQueries {
 public:
  // `tile` is scratch for a page.
  ChunkQueries(const SpanTask& task, int lanes, int pitch, float* tile,
               Workspace& workspace)
      : task_(task),
        lanes_(lanes),
        pitch_(pitch),
        width_(PaddedDim(task.spec->dim(kRole))),
        tile_(tile),
        queries_{workspace.Take<float>(width_ * pitch),
                 workspace.Take<float>(width_ * pitch)},
        energy_(workspace.TakeFilled(lanes, 0.0F)),
        biases_(workspace.Take<float>(kPanelRows * pitch)),
        narrow_(width_, lanes, pitch, workspace) {}

  // `by_row` is scratch of [lanes, width].
  void Prepare(float* by_row) {
    const AttentionSpec& spec = *task_.spec;
    const Tokens& given = task_.queries;
    const int rows = task_.rows();
    const int offset =
        spec.FirstQueryChannel(kRole) * ElementBytes(given.dtype);
    for (int r = 0; r < rows; ++r) {
      BaseIsa().load_row(given.Row(r / given.heads, r % given.heads) + offset,
                         given.dtype, spec.dim(kRole), by_row + r * width_);
    }
    std::fill(by_row + rows * width_, by_row + lanes_ * width_, 0.0F);
    for (int i = 0; i < rows * width_; ++i) by_row[i] *= spec.scale;
    Transpose(by_row, width_, lanes_, width_, queries_.plain, pitch_);
    for (int i = 0; i < width_ * pitch_; i += pitch_) {
      for (int lane = 0; lane < lanes_; lane += kLanes) {
        const Floats query = Load(queries_.plain + i + lane);
        Store(energy_ + lane, Fma(query, query, Load(energy_ + lane)));
      }
    }
    Rotate(BaseIsa(), by_row, rows, width_);
    Transpose(by_row, width_, lanes_, width_, queries_.rotated, pitch_);
    narrow_.SetQueries(queries_.rotated);
  }

  // Keys set the [tokens, pitch] logits of window `w`, and values add to them.
  // The windows must be taken in order, from the first.
  void Meet(std::span<const WindowView> windows, size_t w, float* logits) {
    if (kRole == Role::kKeys && w % kPanelRows == 0)
      MultiplyMeans(windows.subspan(w));
    const WindowView& window = windows[w];
    const Page& page = window.page(kRole);
    if (IsNarrow(page.format)) {
      float* biases = biases_ + w % kPanelRows * pitch_;
      if (kRole == Role::kKeys) Discount(window.key_noise, 1, biases);
      narrow_.Logits(page, window.tokens, biases, logits);
      if (kRole == Role::kKeys) return;
    } else {
      const Basis basis =
          DecodeTile(page, task_.spec->Shape(kRole, window), tile_);
      Multiply<kRole == Role::kKeys ? Mode::kSet : Mode::kAdd>(
          {tile_, width_, 1, queries_[basis], logits, pitch_, window.tokens,
           width_},
          lanes_);
    }
    Discount(window.noise(kRole), window.tokens, logits);
  }

 private:
  // Gives the first windows with narrow keys their biases: the products with
  // their mean keys. Those are in floats, as a mean may dwarf the rest.
  void MultiplyMeans(std::span<const WindowView> windows) {
    bool any = false;
    for (size_t w = 0; w < std::min<size_t>(kPanelRows, windows.size()); ++w) {
      const Page& page = windows[w].keys;
      if (!IsNarrow(page.format)) continue;
      any = true;
      const auto scale = LoadAt<float>(page.scales + kTideMeanScaleOffset, 0);
      for (int c = 0; c < width_; ++c) {
        tile_[w * width_ + c] =
            scale * LoadAt<int8_t>(page.scales + kTideMeanOffset, c);
      }
    }
    if (!any) return;
    Multiply<Mode::kSet>({tile_, width_, 1, queries_.rotated, biases_, pitch_,
                          kPanelRows, width_},
                         lanes_);
  }

  void Discount(float noise, int tokens, float* logits) const {
    if (noise == 0) return;
    for (int lane = 0; lane < lanes_; lane += kLanes) {
      const Floats excess = Load(energy_ + lane) * (noise / 2);
      for (int i = lane; i < tokens * pitch_; i += pitch_) {
        Store(logits + i, Load(logits + i) - excess);
      }
    }
  }

  const SpanTask& task_;
  const int lanes_;
  const int pitch_;
  const int width_;
  float* const tile_;
  const PerBasis queries_;  // [width, pitch], scaled.
  float* const energy_;     // [lanes]: their squared norms.
  float* const biases_;     // [kPanelRows, pitch]
  NarrowDots<kRole> narrow_;
};

}  // namespace kvtide::kernels::KVTIDE_ISA
KVTIDE_END_SIMD

#endif  // KVTIDE_KERNELS_SIMD_CHUNK_QUERIES_H_
