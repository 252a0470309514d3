#include "kernels/cpu/query_block.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

namespace kvtide::kernels {
namespace {

constexpr int kMostRows = 128;
// With fewer rows than this, the single-token kernel is the faster one.
constexpr int kFewestChunkRows = 8;
// Blocks shrink as the context grows, to hold their window sums to this many.
constexpr int64_t kMostSums = 128 << 10;
constexpr int64_t kSpanTokens = 2048;
constexpr int64_t kMostSpans = 16;

int BlockTokens(const HeadJob& job, int64_t first_token) {
  const int group = job.queries.heads;
  const int64_t rows = std::clamp<int64_t>(kMostSums / job.windows->size(),
                                           2 * kFewestChunkRows, kMostRows);
  const int64_t tokens = std::min(job.TokensInPage(first_token), rows / group);
  return tokens * group < kFewestChunkRows ? 1 : static_cast<int>(tokens);
}

// Converts one row's sums to a common maximum. Neighbouring windows mostly
// share theirs, which saves the exponential.
struct Rescaler {
  float Factor(float from) {
    if (from != last) {
      last = from;
      // As in the kernels, negligible weights are zero and not denormal.
      factor = from - max < -40 ? 0 : std::exp(from - max);
    }
    return factor;
  }

  float max;
  float last;
  float factor;
  float total;  // Of the row's weights.
};

}  // namespace

QueryBlock::QueryBlock(const HeadJob& job, int64_t first_token)
    : job_(&job),
      first_token_(first_token),
      tokens_(BlockTokens(job, first_token)),
      windows_(job.Visible(first_token, tokens_)),
      spans_(static_cast<int>(std::min(
          kMostSpans,
          CeilDiv<int64_t>(int64_t{windows_.count} * job.spec->window_tokens,
                           kSpanTokens)))) {}

int64_t QueryBlock::operations() const {
  const AttentionSpec& spec = *job_->spec;
  // Reading a page costs about as much as two more rows.
  return int64_t{windows_.count} * spec.window_tokens * (rows() + 2) *
         (spec.key_dim + spec.value_dim);
}

int64_t QueryBlock::scratch_floats() const {
  constexpr int kSumsFloats = sizeof(WindowSums) / sizeof(float);
  constexpr int kMassFloats = sizeof(WindowMass) / sizeof(float);
  constexpr int kPlacementFloats = sizeof(Placement) / sizeof(float);
  return RoundUp<int64_t>(
      int64_t{spans_} * rows() * (value_width() + 1) +
          int64_t{windows_.count} *
              (rows() * kSumsFloats + kMassFloats + kPlacementFloats),
      16);
}

void QueryBlock::Bind(float* scratch) {
  outputs_ = scratch;
  maxima_ = outputs_ + int64_t{spans_} * rows() * value_width();
  sums_ = reinterpret_cast<WindowSums*>(maxima_ + spans_ * rows());
  masses_ =
      reinterpret_cast<WindowMass*>(sums_ + int64_t{windows_.count} * rows());
  placements_ = reinterpret_cast<Placement*>(masses_ + windows_.count);
}

SpanTask QueryBlock::Task(int span, Workspace& workspace) const {
  const int64_t first = int64_t{windows_.count} * span / spans_;
  const int64_t end = int64_t{windows_.count} * (span + 1) / spans_;
  const std::span views(workspace.Take<WindowView>(end - first), end - first);
  job_->windows->View(static_cast<int>(windows_.first + first), views);
  std::ranges::transform(
      views, placements_ + first, [](const WindowView& view) {
        return Placement{static_cast<int32_t>(view.position), view.tokens};
      });
  return {.spec = job_->spec,
          .queries = job_->queries.SliceTokens(first_token_, tokens_),
          .position = position(),
          .windows = views,
          .output = outputs_ + int64_t{span} * rows() * value_width(),
          .max = maxima_ + span * rows(),
          .sums = sums_ + first * rows()};
}

void QueryBlock::Merge(const Isa& isa, Workspace& workspace) {
  MeasureQueries(isa);
  const int rows = this->rows();
  const int group = job_->queries.heads;
  const int width = value_width();
  const bool has_sinks = !job_->sink_logits.empty();

  auto* row_state = workspace.Take<Rescaler>(rows);
  for (int r = 0; r < rows; ++r) {
    float max = has_sinks ? job_->sink_logits[r % group] : kNoLogit;
    for (int s = 0; s < spans_; ++s) max = std::max(max, maxima_[s * rows + r]);
    row_state[r] = {
        .max = max,
        .last = max,
        .factor = 1,
        .total = has_sinks ? std::exp(job_->sink_logits[r % group] - max) : 0};
  }
  for (int64_t w = 0; w < windows_.count; ++w) {
    for (int r = 0; r < rows; ++r) {
      WindowSums& sums = sums_[w * rows + r];
      const float factor = row_state[r].Factor(sums.max);
      sums.sum *= factor;
      sums.square *= factor * factor;
      row_state[r].total += sums.sum;
    }
  }

  // Every query sees at least itself, so no total is zero.
  auto* inverse = workspace.Take<float>(rows);
  for (int r = 0; r < rows; ++r) {
    inverse[r] = 1 / row_state[r].total;
    float merged[kMaxDim];
    std::fill_n(merged, width, 0.0F);
    for (int s = 0; s < spans_; ++s) {
      const float share =
          row_state[r].Factor(maxima_[s * rows + r]) * inverse[r];
      const float* part = outputs_ + (int64_t{s} * rows + r) * width;
      for (int c = 0; c < width; ++c) merged[c] += share * part[c];
    }
    isa.store_row(merged, job_->spec->value_dim, job_->output.dtype,
                  job_->output.Row(first_token_ + r / group, r % group));
  }
  for (int64_t w = 0; w < windows_.count; ++w) {
    WindowMass drawn;
    for (int r = 0; r < rows; ++r) {
      const WindowSums& sums = sums_[w * rows + r];
      drawn.mass += sums.sum * inverse[r];
      drawn.peak = std::max(drawn.peak, sums.sum * inverse[r]);
      drawn.far_square += sums.square * inverse[r] * inverse[r];
    }
    masses_[w] = drawn;
  }
}

void QueryBlock::MeasureQueries(const Isa& isa) {
  const Tokens& queries = job_->queries;
  const int width = PaddedDim(queries.dim);
  float squares[kMaxDim] = {};
  for (int r = 0; r < rows(); ++r) {
    float row[kMaxDim];
    isa.load_row(
        queries.Row(first_token_ + r / queries.heads, r % queries.heads),
        queries.dtype, queries.dim, row);
    for (int c = 0; c < width; ++c) squares[c] += row[c] * row[c];
  }
  for (int c = 0; c < width; ++c) query_energy_ += squares[c];
  query_energy_ *=
      double{job_->spec->scale} * job_->spec->scale / queries.heads;
}

// Also clears what sinks have drawn, and the squares of near windows.
void QueryBlock::AddToTotals() const {
  const AttentionSpec& spec = *job_->spec;
  HeadTotals& totals = job_->report->totals;
  totals.query_energy += query_energy_;
  const int64_t query_page = spec.PageOf(position());
  for (int w = 0; w < windows_.count; ++w) {
    const int64_t page = spec.PageOf(placements_[w].position);
    if (page < 0) {
      masses_[w] = {};
    } else if (query_page - page < kFarPages) {
      masses_[w].far_square = 0;
    } else {
      const int bucket = AgeBucket(query_page - page);
      totals.square_by_age[bucket] += masses_[w].far_square;
      // A window may come in two parts: one stored, one the caller's.
      totals.pairs_by_age[bucket] +=
          static_cast<double>(tokens_ * placements_[w].tokens) /
          spec.window_tokens;
    }
  }
}

void QueryBlock::AddToReport() const {
  AddToTotals();
  const int tallied = Tallied(*job_);
  const int in_place = std::clamp(tallied - windows_.first, 0, windows_.count);
  job_->windows->Tally(windows_.first, std::span(masses_, in_place));
  HeadReport& report = *job_->report;
  for (int w = in_place; w < windows_.count; ++w) {
    const int entry = windows_.first + w - tallied;
    report.positions[entry] = placements_[w].position;
    WindowMass& drawn = report.windows[entry];
    drawn.mass += masses_[w].mass;
    drawn.far_square += masses_[w].far_square;
    drawn.peak = std::max(drawn.peak, masses_[w].peak);
  }
}

}  // namespace kvtide::kernels
