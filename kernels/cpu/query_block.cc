#include "kernels/cpu/query_block.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <span>

namespace kvtide::kernels {
namespace {

// With fewer rows than this, the single-token kernel is the faster one.
constexpr int kFewestChunkRows = 8;
// Blocks shrink as the context grows, to hold their window sums to this many.
constexpr int64_t kMostSums = 128 << 10;
constexpr int64_t kSpanTokens = 2048;
constexpr int64_t kMostSpans = 16;

int IndexedWindows(const HeadJob& job) {
  return job.recaller == nullptr ? 0 : job.recaller->size();
}

}  // namespace

inline float QueryBlock::RowState::Factor(float from) {
  if (from != last) {
    last = from;
    // As in the kernels, negligible weights are zero and not denormal.
    factor = from - max < -40 ? 0 : std::exp(from - max);
  }
  return factor;
}

int QueryBlock::TokensAt(const HeadJob& job, int64_t first_token) {
  const int group = job.queries.heads;
  const int64_t rows = std::clamp<int64_t>(
      kMostSums / (job.windows->size() + IndexedWindows(job)),
      2 * kFewestChunkRows, kMostRows);
  const int64_t tokens = std::min(job.TokensInPage(first_token), rows / group);
  return tokens * group < kFewestChunkRows ? 1 : static_cast<int>(tokens);
}

QueryBlock::QueryBlock(const HeadJob& job, int64_t first_token)
    : job_(&job),
      first_token_(first_token),
      tokens_(TokensAt(job, first_token)),
      own_(job.Visible(first_token, tokens_)),
      windows_(own_.count + IndexedWindows(job)),
      spans_(static_cast<int>(
          std::min(kMostSpans,
                   CeilDiv<int64_t>(int64_t{windows_} * job.spec->window_tokens,
                                    kSpanTokens)))) {}

int64_t QueryBlock::operations() const {
  const AttentionSpec& spec = *job_->spec;
  // Reading a page costs about as much as two more rows.
  return int64_t{windows_} * spec.window_tokens * (rows() + 2) *
         (spec.query_dim() + spec.value_dim);
}

int64_t QueryBlock::scratch_floats() const {
  constexpr int kSumsFloats = sizeof(WindowSums) / sizeof(float);
  constexpr int kMassFloats = sizeof(WindowMass) / sizeof(float);
  constexpr int kPlacementFloats = sizeof(Placement) / sizeof(float);
  return RoundUp<int64_t>(
      int64_t{spans_} * rows() * (value_width() + 1) +
          int64_t{windows_} *
              (rows() * kSumsFloats + kMassFloats + kPlacementFloats),
      16);
}

void QueryBlock::Bind(float* scratch) {
  outputs_ = scratch;
  maxima_ = outputs_ + int64_t{spans_} * rows() * value_width();
  sums_ = reinterpret_cast<WindowSums*>(maxima_ + spans_ * rows());
  masses_ = reinterpret_cast<WindowMass*>(sums_ + int64_t{windows_} * rows());
  placements_ = reinterpret_cast<Placement*>(masses_ + windows_);
}

void QueryBlock::View(int first, std::span<WindowView> views) const {
  const int own = std::clamp<int>(own_.count - first, 0, std::ssize(views));
  if (own > 0) job_->windows->View(own_.first + first, views.first(own));
  if (own < std::ssize(views))
    job_->recaller->View(first + own - own_.count, views.subspan(own));
}

SpanTask QueryBlock::TaskFor(std::span<const WindowView> views) const {
  return {.spec = job_->spec,
          .queries = job_->queries.SliceTokens(first_token_, tokens_),
          .position = position(),
          .windows = views};
}

void QueryBlock::AttendSpan(int span, const Isa& isa, Workspace& workspace,
                            std::span<const RecalledWindow> recalled) const {
  const Workspace::Loan loan(workspace);
  const int64_t first = int64_t{windows_} * span / spans_;
  const int64_t end = int64_t{windows_} * (span + 1) / spans_;
  const std::span views(workspace.Take<WindowView>(end - first), end - first);
  View(static_cast<int>(first), views);
  std::ranges::transform(
      views, placements_ + first, [](const WindowView& view) {
        return Placement{
            static_cast<int32_t>(view.position),
            static_cast<int16_t>(view.tokens),
            !IsHot(view.keys.format) || !IsHot(view.values.format)};
      });
  for (const auto& [window, exact] : recalled) {
    if (window >= first && window < end) views[window - first] = exact;
  }
  SpanTask task = TaskFor(views);
  task.output = outputs_ + int64_t{span} * rows() * value_width();
  task.max = maxima_ + span * rows();
  task.sums = sums_ + first * rows();
  isa.attend(task, workspace);
}

void QueryBlock::Merge(const Isa& isa, Workspace& workspace) {
  MeasureQueries(isa);
  auto* state = workspace.Take<RowState>(rows());
  Weigh(state, workspace);
  if (job_->recaller != nullptr && Recall(isa, state, workspace))
    Weigh(state, workspace);
  WriteOutput(isa, state);
}

// Finds each row's softmax, and what each window has drawn.
void QueryBlock::Weigh(RowState* state, Workspace& workspace) {
  const int rows = this->rows();
  const int group = job_->queries.heads;
  const bool has_sinks = !job_->sink_logits.empty();
  for (int r = 0; r < rows; ++r) {
    float max = has_sinks ? job_->sink_logits[r % group] : kNoLogit;
    for (int s = 0; s < spans_; ++s) max = std::max(max, maxima_[s * rows + r]);
    state[r] = {
        .max = max,
        .last = max,
        .factor = 1,
        .total = has_sinks ? std::exp(job_->sink_logits[r % group] - max) : 0};
  }
  for (int64_t w = 0; w < windows_; ++w) {
    for (int r = 0; r < rows; ++r) {
      WindowSums& sums = sums_[w * rows + r];
      const float factor = state[r].Factor(sums.max);
      sums = {state[r].max, sums.sum * factor, sums.square * (factor * factor)};
      state[r].total += sums.sum;
    }
  }

  const Workspace::Loan loan(workspace);
  // Every query sees at least itself, so no total is zero.
  auto* inverse = workspace.Take<float>(rows);
  for (int r = 0; r < rows; ++r) inverse[r] = 1 / state[r].total;
  auto* lookups = workspace.TakeFilled(rows, 0.0F);
  const int64_t query_page = job_->spec->PageOf(position());
  for (int64_t w = 0; w < windows_; ++w) {
    const float counts =
        IsLookup(query_page, job_->spec->PageOf(placements_[w].position)) ? 1
                                                                          : 0;
    WindowMass drawn;
    for (int r = 0; r < rows; ++r) {
      const WindowSums& sums = sums_[w * rows + r];
      const float square = sums.square * inverse[r] * inverse[r];
      drawn.mass += sums.sum * inverse[r];
      drawn.peak = std::max(drawn.peak, sums.sum * inverse[r]);
      drawn.far_square += square;
      lookups[r] += counts * square;
    }
    masses_[w] = drawn;
  }
  lookup_fourth_ = 0;
  for (const float* token = lookups; token < lookups + rows; token += group) {
    const double lookup = std::accumulate(token, token + group, 0.0);
    lookup_fourth_ += lookup * lookup * lookup * lookup;
  }
}

void QueryBlock::WriteOutput(const Isa& isa, RowState* state) const {
  const int rows = this->rows();
  const int group = job_->queries.heads;
  const int width = value_width();
  for (int r = 0; r < rows; ++r) {
    const float inverse = 1 / state[r].total;
    float merged[kMaxDim];
    std::fill_n(merged, width, 0.0F);
    for (int s = 0; s < spans_; ++s) {
      const float share = state[r].Factor(maxima_[s * rows + r]) * inverse;
      const float* part = outputs_ + (int64_t{s} * rows + r) * width;
      for (int c = 0; c < width; ++c) merged[c] += share * part[c];
    }
    isa.store_row(merged, job_->spec->value_dim, job_->output.dtype,
                  job_->output.Row(first_token_ + r / group, r % group));
  }
}

void QueryBlock::MeasureQueries(const Isa& isa) {
  const Tokens& queries = job_->queries;
  const int width = PaddedDim(queries.dim);
  float squares[kMaxQueryDim];
  std::fill_n(squares, width, 0.0F);
  for (int r = 0; r < rows(); ++r) {
    float row[kMaxQueryDim];
    isa.load_row(
        queries.Row(first_token_ + r / queries.heads, r % queries.heads),
        queries.dtype, queries.dim, row);
    for (int c = 0; c < width; ++c) squares[c] += row[c] * row[c];
  }
  const AttentionSpec& spec = *job_->spec;
  float* const with_keys = squares + spec.FirstQueryChannel(Role::kKeys);
  const double factor = double{spec.scale} * spec.scale / queries.heads;
  latent_energy_ = std::accumulate(squares, with_keys, 0.0) * factor;
  query_energy_ = std::accumulate(with_keys, squares + width, 0.0) * factor;
}

// Also clears what sinks have drawn, and the squares of near windows.
void QueryBlock::AddToTotals() const {
  const AttentionSpec& spec = *job_->spec;
  HeadTotals& totals = job_->report->totals;
  totals.query_energy += query_energy_;
  totals.latent_energy += latent_energy_;
  totals.lookup_fourth += lookup_fourth_;
  const int64_t query_page = spec.PageOf(position());
  for (int w = 0; w < windows_; ++w) {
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
  const int in_place = std::clamp(tallied - own_.first, 0, own_.count);
  job_->windows->Tally(own_.first, std::span(masses_, in_place));
  HeadReport& report = *job_->report;
  for (int w = in_place; w < own_.count; ++w) {
    const int entry = own_.first + w - tallied;
    report.positions[entry] = placements_[w].position;
    WindowMass& drawn = report.windows[entry];
    drawn.mass += masses_[w].mass;
    drawn.far_square += masses_[w].far_square;
    drawn.peak = std::max(drawn.peak, masses_[w].peak);
  }
}

}  // namespace kvtide::kernels
