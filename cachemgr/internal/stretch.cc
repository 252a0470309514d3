#include "cachemgr/internal/stretch.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "cachemgr/internal/checks.h"
#include "kernels/format.h"

namespace kvtide::internal {
namespace {

using eviction::Geometry;

constexpr int64_t kMostRecallingTokens = 32;
// For each KV head in a step: so many for each token, and so many in all.
constexpr int64_t kRecallsForToken = 8;
constexpr int64_t kMostRecalls = 32;
static_assert(kMostRecalls * kernels::kTileFloats * 2 * sizeof(float) <=
              kRecallBytes);

// Appends the incoming tokens of one head, cut where windows end.
void AppendIncoming(const Geometry& geometry, const Incoming& incoming,
                    int head, std::vector<kernels::WindowView>& views) {
  for (int64_t start = incoming.position; start < incoming.end();) {
    const int64_t window_end = geometry.Start(
        start < geometry.sink_tokens ? 0 : geometry.FullWindows(start) + 1);
    const int64_t end =
        std::min({window_end, start + geometry.window_tokens, incoming.end()});
    views.push_back(incoming.View(head, start, static_cast<int>(end - start)));
    start = end;
  }
}

// Whether a window, and no sink, has been begun and has room.
bool WithinWindow(const Geometry& geometry, int64_t tokens) {
  return geometry.Windows(tokens) > geometry.FullWindows(tokens);
}

void UpdateDemand(const kernels::WindowMass& drawn, int64_t queries,
                  eviction::Window& window) {
  const bool most =
      std::min(drawn.peak, drawn.mass / static_cast<float>(queries)) > 0.5F;
  window.demand = static_cast<uint8_t>(std::clamp<int64_t>(
      window.demand + (most ? queries : -queries), 0, eviction::kMostDemand));
}

}  // namespace

Stretch::Stretch(const PageStore& pages, const Incoming& first)
    : pages_(pages),
      layer_(first.layer),
      start_(first.position),
      end_(start_),
      by_single_tokens_(first.rows.keys.tokens == 1),
      recalls_(first.rows.keys.tokens <= kMostRecallingTokens &&
               pages.exact().bytes() > 0),
      rearrangements_(pages.rearrangements()),
      heads_(pages.layout().layers[layer_].kv_heads) {}

bool Stretch::MayGoOn() const {
  return ledger_ != nullptr && by_single_tokens_ && !recalls_ &&
         WithinWindow(pages_.layout().geometry, end_);
}

bool Stretch::GoesOnWith(const Incoming& incoming) const {
  return incoming.rows.keys.tokens == 1 && incoming.position == end_ &&
         pages_.rearrangements() == rearrangements_;
}

void Stretch::ListWindows(const Incoming& incoming, int head) {
  const Layout& layout = pages_.layout();
  const auto stored = static_cast<int>(
      pages_.table().layers[layer_].heads[head].windows.size());
  auto& [views, lasting, report] = heads_[head];
  if (end_ > start_) {
    views.resize(lasting);
    views.push_back(pages_.View(layer_, head, stored - 1));
    return AppendIncoming(layout.geometry, incoming, head, views);
  }
  views.reserve(stored + layout.sink_pages() + 3 +
                incoming.rows.keys.tokens / layout.geometry.window_tokens);
  pages_.AppendViews(layer_, head, views);
  AppendIncoming(layout.geometry, incoming, head, views);
  // The next step would have another token, and one more in the open window.
  const int passing = WithinWindow(layout.geometry, start_) ? 2 : 1;
  lasting = static_cast<int>(views.size()) - passing;
}

void Stretch::AddJobs(const Incoming& incoming, const AttendRequest& request,
                      kernels::Backend& backend,
                      std::vector<kernels::HeadJob>& jobs) {
  const LayerLayout& shape = pages_.layout().layers[layer_];
  const std::span<const float> sink_logits =
      pages_.layout().options.layers[layer_].sink_logits;
  for (int h = 0; h < shape.kv_heads; ++h) {
    ListWindows(incoming, h);
    const int first = h * shape.group;
    jobs.push_back(
        {.spec = &shape.spec,
         .queries = request.queries.SliceHeads(first, shape.group),
         .output = request.output.SliceHeads(first, shape.group),
         .sink_logits = sink_logits.empty()
                            ? sink_logits
                            : sink_logits.subspan(first, shape.group),
         .position = incoming.position,
         .windows = heads_[h].views,
         .report = &heads_[h].report,
         .fresh = {request.fresh.keys.SliceHeads(h, 1),
                   request.fresh.values.SliceHeads(h, 1)},
         .ledger_head = h,
         .lasting_windows = heads_[h].lasting});
  }
  const std::span<kernels::HeadJob> added = std::span(jobs).last(heads_.size());
  if (end_ == start_) ledger_ = backend.OpenLedger(added);
  for (kernels::HeadJob& job : added) job.ledger = ledger_.get();
  if (recalls_) jobs_.assign(added.begin(), added.end());
  end_ = incoming.end();
}

// The most wanted first.
std::vector<int> Stretch::WantedSlots(int head,
                                      const eviction::Policy& policy) const {
  const auto& windows = pages_.table().layers[layer_].heads[head].windows;
  std::vector<std::pair<float, int>> wanted;
  for (int slot = 0; slot < std::ssize(windows); ++slot) {
    const eviction::Window& window = windows[slot];
    if (window.rung == eviction::kHot) continue;
    const float urge =
        heads_[head].report.windows[pages_.layout().sink_pages() + slot].peak /
        policy.RecallShare(window.rung);
    if (urge > 1 && pages_.exact().Has({layer_, head, window.index}))
      wanted.emplace_back(-urge, slot);
  }
  std::ranges::sort(wanted);
  std::vector<int> slots(std::min(
      {std::ssize(wanted), kMostRecalls, kRecallsForToken * (end_ - start_)}));
  for (size_t i = 0; i < slots.size(); ++i) slots[i] = wanted[i].second;
  return slots;
}

void Stretch::Await(kernels::Backend& backend) {
  Close();
  backend.Synchronize();
  Arrived();
}

void Stretch::AttendAgain(std::vector<kernels::HeadJob> jobs,
                          kernels::Backend& backend) {
  // Even with no jobs, the new ledger tells when later results are in.
  ledger_ = backend.OpenLedger(jobs);
  for (int i = 0; i < std::ssize(jobs); ++i) {
    jobs[i].ledger = ledger_.get();
    jobs[i].ledger_head = i;
  }
  backend.Attend(jobs);
}

void Stretch::Recall(ExactPages& exact, const eviction::Policy& policy,
                     PoolState& pool) {
  if (!recalls_) return;
  Await(pool.backend());
  const int64_t page_bytes = exact.PageBytes(layer_);
  std::vector<kernels::HeadJob> jobs;
  int64_t used = 0;
  for (int h = 0; h < std::ssize(heads_); ++h) {
    const std::vector<int> slots = WantedSlots(h, policy);
    if (used + std::ssize(slots) * page_bytes > kRecallBytes) {
      AttendAgain(std::exchange(jobs, {}), pool.backend());
      Await(pool.backend());
      used = 0;
    }
    const int64_t used_before = used;
    for (const int slot : slots) {
      const int32_t index =
          pages_.table().layers[layer_].heads[h].windows[slot].index;
      const auto view =
          exact.Recall({layer_, h, index}, pool.recalled() + used);
      if (!view.has_value()) continue;
      heads_[h].views[pages_.layout().sink_pages() + slot] = *view;
      used += page_bytes;
    }
    if (used > used_before) jobs.push_back(jobs_[h]);
  }
  AttendAgain(std::move(jobs), pool.backend());
}

void Stretch::MeasureFilled(const Incoming& incoming,
                            kernels::Backend& backend) {
  const Layout& layout = pages_.layout();
  const int32_t first = layout.geometry.FullWindows(start_);
  const int32_t count = layout.geometry.FullWindows(end_) - first;
  if (count == 0) return;
  std::vector<kernels::WindowView> filled;
  for (int h = 0; h < std::ssize(heads_); ++h) {
    const int slot = pages_.table().layers[layer_].heads[h].SlotOf(first);
    for (int i = 0; i < count; ++i) {
      filled.push_back(pages_.View(layer_, h, slot + i, &incoming));
    }
  }
  moments_.resize(filled.size());
  backend.Measure(layout.layers[layer_].spec, filled, moments_);
}

void Stretch::Close() {
  if (ledger_ != nullptr) ledger_->Close();
}

bool Stretch::Arrived() { return ledger_ == nullptr || ledger_->Deliver(); }

absl::Status Stretch::TakeIn(PageStore& pages, eviction::Policy& policy) const {
  for (const Head& head : heads_) {
    KVTIDE_RETURN_IF_ERROR(
        CheckMagnitudes(pages.layout(), layer_, head.report.totals.magnitudes));
  }
  const Geometry& geometry = pages.layout().geometry;
  const size_t filled = moments_.size() / heads_.size();
  for (int h = 0; h < std::ssize(heads_); ++h) {
    const auto& [views, lasting, report] = heads_[h];
    const auto moments = std::span(moments_).subspan(h * filled, filled);
    // Both lists are in order, but windows may have gone since the steps.
    size_t view = 0;
    for (eviction::Window& window : pages.windows(layer_, h)) {
      const int64_t start = geometry.Start(window.index);
      for (; view < views.size() &&
             views[view].position < start + geometry.window_tokens;
           ++view) {
        // NaN can come only from a forged snapshot, or from a caller that
        // changes its arrays during a call; but policies sort by mass.
        if (views[view].position < start ||
            !std::isfinite(report.windows[view].mass)) {
          continue;
        }
        window.mass += report.windows[view].mass;
        window.far_square += report.windows[view].far_square;
        if (pages.exact().store() != nullptr &&
            window.index + kernels::kFarPages <= geometry.FullWindows(start_)) {
          UpdateDemand(report.windows[view], end_ - start_, window);
        }
      }
      const int32_t nth = window.index - geometry.FullWindows(start_);
      if (nth >= 0 && nth < std::ssize(moments)) {
        window.key_variance = moments[nth].key_variance;
        window.value_energy = moments[nth].value_energy;
      }
    }
    eviction::HeadEvidence evidence = {
        .queries = end_ - start_,
        .query_energy = report.totals.query_energy,
        .square_by_age = report.totals.square_by_age,
        .pairs_by_age = report.totals.pairs_by_age,
        .filled_windows = std::ssize(moments)};
    for (const kernels::WindowMoments& one : moments) {
      evidence.value_energy += one.value_energy;
    }
    policy.Observe(layer_, h, evidence);
  }
  return absl::OkStatus();
}

}  // namespace kvtide::internal
