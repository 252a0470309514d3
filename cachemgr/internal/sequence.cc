#include "cachemgr/internal/sequence.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "cachemgr/internal/budget.h"
#include "cachemgr/internal/checks.h"
#include "cachemgr/internal/pins.h"

namespace kvtide::internal {
namespace {

using eviction::Geometry;
using eviction::Move;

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

// The moves that bring every pinned window to the hot rung.
std::vector<Move> PinnedPromotions(const PageTable& table) {
  std::vector<Move> moves;
  for (int l = 0; l < std::ssize(table.layers); ++l) {
    for (int h = 0; h < std::ssize(table.layers[l].heads); ++h) {
      const auto& windows = table.layers[l].heads[h].windows;
      for (int slot = 0; slot < std::ssize(windows); ++slot) {
        if (windows[slot].pinned && windows[slot].rung != eviction::kHot) {
          moves.push_back({l, h, slot, eviction::kHot});
        }
      }
    }
  }
  return moves;
}

}  // namespace

Sequence::Sequence(std::shared_ptr<const Layout> layout, PoolState& pool)
    : layout_(std::move(layout)),
      pool_(pool),
      pages_(*layout_, pool),
      policy_(layout_->new_policy->Clone()) {}

// The back end may still be using our pages, or writing our reports.
Sequence::~Sequence() { pool_.backend().Synchronize(); }

absl::Status Sequence::Begin(int layer, const AttendRequest& request,
                             std::vector<kernels::HeadJob>& jobs) {
  KVTIDE_RETURN_IF_ERROR(CheckShapes(*layout_, layer, request));
  if (request.queries.tokens == 0) return absl::OkStatus();
  const Incoming incoming = {layer, pages_.table().layers[layer].tokens,
                             request.fresh};
  KVTIDE_RETURN_IF_ERROR(
      CheckRange("the sequence's length", incoming.end(), 0, kMaxTokens));
  KVTIDE_ASSIGN_OR_RETURN(const int64_t room,
                          RoomForStep(pages_, layer, incoming.end()));
  KVTIDE_RETURN_IF_ERROR(
      CheckValues(*layout_, layer, request, pool_.backend()));
  KVTIDE_RETURN_IF_ERROR(pages_.Reserve(room));

  const LayerLayout& shape = layout_->layers[layer];
  const std::span<const float> sink_logits =
      layout_->options.layers[layer].sink_logits;
  open_steps_.push_back(
      {layer, request.queries.tokens, std::vector<HeadStep>(shape.kv_heads)});
  for (int h = 0; h < shape.kv_heads; ++h) {
    HeadStep& head = open_steps_.back().heads[h];
    head.views.reserve(pages_.windows(layer, h).size() + layout_->sink_pages() +
                       request.queries.tokens / shape.spec.window_tokens + 3);
    pages_.AppendViews(layer, h, head.views);
    AppendIncoming(layout_->geometry, incoming, h, head.views);
    const int first = h * shape.group;
    jobs.push_back(
        {.spec = &shape.spec,
         .queries = request.queries.SliceHeads(first, shape.group),
         .output = request.output.SliceHeads(first, shape.group),
         .sink_logits = sink_logits.empty()
                            ? sink_logits
                            : sink_logits.subspan(first, shape.group),
         .position = incoming.position,
         .windows = head.views,
         .report = &head.report});
  }
  return absl::OkStatus();
}

void Sequence::Finish(int layer, const KeyValues& fresh) {
  if (fresh.keys.tokens == 0) return;
  const Incoming incoming = {layer, pages_.table().layers[layer].tokens, fresh};
  pages_.Admit(incoming, SealedAt(pages_, layer, incoming.end()));
  MeasureFilled(incoming, open_steps_.back());
  TakeInArrived();
  DropUnreachable(layer);
  const eviction::Step step = {layer, incoming.position, incoming.end(),
                               Shortfall(pages_, incoming.end())};
  if (policy_->Due(step)) Route(step);
  pages_.Place(incoming);
}

void Sequence::MeasureFilled(const Incoming& incoming, OpenStep& step) {
  const int32_t first = layout_->geometry.FullWindows(incoming.position);
  const int32_t count = layout_->geometry.FullWindows(incoming.end()) - first;
  if (count == 0) return;
  std::vector<kernels::Measurement> measurements;
  for (int h = 0; h < std::ssize(step.heads); ++h) {
    HeadStep& head = step.heads[h];
    head.first_filled = first;
    head.moments.resize(count);
    const int slot = pages_.table().layers[step.layer].heads[h].SlotOf(first);
    for (int i = 0; i < count; ++i) {
      measurements.push_back({&layout_->layers[step.layer].spec,
                              pages_.View(step.layer, h, slot + i, &incoming),
                              &head.moments[i]});
    }
  }
  pool_.backend().Measure(measurements);
}

void Sequence::TakeIn(const OpenStep& step) {
  const Geometry& geometry = layout_->geometry;
  for (int h = 0; h < std::ssize(step.heads); ++h) {
    const HeadStep& head = step.heads[h];
    const std::span<eviction::Window> windows = pages_.windows(step.layer, h);
    // Both lists are in order, but windows may have gone since the step.
    size_t view = 0;
    for (eviction::Window& window : windows) {
      const int64_t start = geometry.Start(window.index);
      for (; view < head.views.size() &&
             head.views[view].position < start + geometry.window_tokens;
           ++view) {
        if (head.views[view].position < start) continue;
        window.mass += head.report.windows[view].mass;
        window.far_square += head.report.windows[view].far_square;
      }
      const int32_t filled = window.index - head.first_filled;
      if (filled >= 0 && filled < std::ssize(head.moments)) {
        window.key_variance = head.moments[filled].key_variance;
        window.value_energy = head.moments[filled].value_energy;
      }
    }
    eviction::HeadEvidence evidence = {
        .queries = step.queries,
        .query_energy = head.report.query_energy,
        .square_by_age = head.report.square_by_age,
        .pairs_by_age = head.report.pairs_by_age,
        .filled_windows = std::ssize(head.moments)};
    for (const kernels::WindowMoments& moments : head.moments) {
      evidence.value_energy += moments.value_energy;
    }
    policy_->Observe(step.layer, h, evidence);
  }
}

void Sequence::TakeInArrived() {
  const size_t in_flight = pool_.backend().report_lag();
  for (; open_steps_.size() > in_flight; open_steps_.pop_front()) {
    TakeIn(open_steps_.front());
  }
}

const PageStore& Sequence::Settled() {
  if (!open_steps_.empty()) pool_.backend().Synchronize();
  for (const OpenStep& step : open_steps_) TakeIn(step);
  open_steps_.clear();
  return pages_;
}

void Sequence::DropUnreachable(int layer) {
  const LayerTable& table = pages_.table().layers[layer];
  const int32_t reachable = FirstReachable(pages_, layer, table.tokens);
  if (reachable == 0) return;
  std::vector<Move> moves;
  for (int h = 0; h < std::ssize(table.heads); ++h) {
    const int end = table.heads[h].SlotOf(reachable);
    for (int slot = 0; slot < end; ++slot) {
      moves.push_back({layer, h, slot, eviction::kCold});
    }
  }
  pages_.Apply(moves);
}

void Sequence::Route(const eviction::Step& step) {
  const PageTable& table = Settled().table();
  std::vector<eviction::LayerState> layers(table.layers.size());
  for (size_t l = 0; l < layers.size(); ++l) {
    layers[l].tokens = table.layers[l].tokens;
    layers[l].rung_bytes = layout_->layers[l].rung_bytes;
    for (const HeadTable& head : table.layers[l].heads) {
      layers[l].heads.emplace_back(head.windows);
    }
  }
  pages_.Apply(policy_->Route(layers, step));
}

absl::Status Sequence::Truncate(int64_t tokens) {
  const int64_t length = pages_.table().MostTokens();
  KVTIDE_RETURN_IF_ERROR(CheckRange("the new length", tokens, 0, length));
  const int64_t sealed = pages_.table().Sealed();
  if (tokens < sealed) {
    return absl::OutOfRangeError(absl::StrCat(
        "cannot truncate from ", length, " tokens to ", tokens,
        ": with recent_tokens = ", layout_->geometry.recent_tokens,
        ", truncation reaches back to ", sealed,
        "; raise recent_tokens, or fork before adding the tokens"));
  }
  Settled();
  pages_.Truncate(tokens);
  return absl::OkStatus();
}

absl::Status Sequence::Pin(int64_t start, int64_t end) {
  KVTIDE_RETURN_IF_ERROR(CheckRange("the pin's start", start, 0, kMaxTokens));
  KVTIDE_RETURN_IF_ERROR(CheckRange("the pin's end", end, start, kMaxTokens));
  const WindowRange range = {layout_->geometry.FullWindows(start),
                             layout_->geometry.Windows(end)};
  if (start == end || range.first == range.end) return absl::OkStatus();
  std::vector<WindowRange> pins = WithPin(pages_.table().pins, range);
  KVTIDE_ASSIGN_OR_RETURN(const int64_t room, RoomForPins(pages_, pins));
  KVTIDE_RETURN_IF_ERROR(pages_.Reserve(room));
  pages_.SetPins(std::move(pins));

  int64_t shortfall = pages_.charged_bytes() - layout_->budget_bytes;
  for (const Move& move : PinnedPromotions(pages_.table())) {
    const auto& bytes = layout_->layers[move.layer].rung_bytes;
    shortfall += bytes[eviction::kHot] -
                 bytes[pages_.windows(move.layer, move.head)[move.slot].rung];
  }
  if (shortfall > 0 &&
      layout_->accounting == eviction::Accounting::kMakesRoom) {
    Route({.shortfall_bytes = shortfall});
  }
  // Listed anew, because routing changes slots.
  pages_.Apply(PinnedPromotions(pages_.table()));
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Sequence>> Sequence::Fork() {
  std::unique_ptr<Sequence> copy = Blank();
  KVTIDE_RETURN_IF_ERROR(copy->pages_.CopyFrom(Settled()));
  copy->policy_ = policy_->Clone();
  return copy;
}

std::unique_ptr<Sequence> Sequence::Blank() const {
  return std::make_unique<Sequence>(layout_, pool_);
}

}  // namespace kvtide::internal
