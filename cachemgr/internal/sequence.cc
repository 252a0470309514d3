#include "cachemgr/internal/sequence.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "cachemgr/internal/budget.h"
#include "cachemgr/internal/checks.h"
#include "cachemgr/internal/pins.h"
#include "cachemgr/internal/snapshot_state.h"

namespace kvtide::internal {
namespace {

using eviction::Move;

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

Sequence::Sequence(std::shared_ptr<const Layout> layout, PoolState& pool,
                   std::shared_ptr<BackingStore> backing)
    : layout_(std::move(layout)),
      pool_(pool),
      pages_(*layout_, pool, std::move(backing)),
      policy_(layout_->new_policy->Clone()),
      open_(layout_->layers.size()) {}

absl::Status Sequence::status() const {
  KVTIDE_RETURN_IF_ERROR(pool_.backend().status());
  return fault_;
}

absl::Status Sequence::Begin(int layer, const AttendRequest& request,
                             StepWork& work) {
  KVTIDE_RETURN_IF_ERROR(status());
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

  std::unique_ptr<Stretch>& stretch = open_[layer];
  if (stretch != nullptr && !stretch->GoesOnWith(incoming)) Close(layer);
  if (stretch == nullptr) stretch = std::make_unique<Stretch>(pages_, incoming);
  stretch->AddJobs(incoming, request, pool_.backend(), work.jobs);
  pages_.TopUp(incoming, work.appends);
  return absl::OkStatus();
}

void Sequence::Recall(int layer, const KeyValues& fresh) {
  if (fresh.keys.tokens == 0) return;
  pages_.exact().DropLost();
  open_[layer]->Recall(pages_.exact(), *policy_, pool_);
}

void Sequence::Finish(int layer, const KeyValues& fresh) {
  if (fresh.keys.tokens == 0) return;
  const Incoming incoming = {layer, pages_.table().layers[layer].tokens, fresh};
  pages_.Admit(incoming, SealedAt(pages_, layer, incoming.end()));
  open_[layer]->MeasureFilled(incoming, pool_.backend());
  if (!open_[layer]->MayGoOn()) Close(layer);
  TakeInArrived();
  DropUnreachable(layer);
  const eviction::Step step = {layer, incoming.position, incoming.end(),
                               Shortfall(pages_, incoming.end())};
  if (policy_->Due(step)) Route(step);
  pages_.Place(incoming);
}

void Sequence::Close(int layer) {
  if (open_[layer] == nullptr) return;
  open_[layer]->Close();
  closed_.push_back(std::move(open_[layer]));
}

void Sequence::TakeInArrived() {
  for (; !closed_.empty() && closed_.front()->Arrived(); closed_.pop_front()) {
    // Statistics that may hold NaN must not reach the policy.
    if (!status().ok()) continue;
    const absl::Status taken = closed_.front()->TakeIn(pages_, *policy_);
    if (taken.ok()) continue;
    fault_ = absl::InvalidArgumentError(
        absl::StrCat(taken.message(),
                     " (a device finds this after it has stored them, so "
                     "reset the cache)"));
  }
}

absl::Status Sequence::Settle() {
  for (int l = 0; l < std::ssize(open_); ++l) Close(l);
  if (!closed_.empty()) pool_.backend().Synchronize();
  TakeInArrived();
  return status();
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
  // The budget holds even if the sequence has failed.
  Settle().IgnoreError();
  pages_.MarkBacked();
  const PageTable& table = pages_.table();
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
  KVTIDE_RETURN_IF_ERROR(Settle());
  pages_.Truncate(tokens);
  return absl::OkStatus();
}

absl::Status Sequence::Pin(int64_t start, int64_t end) {
  KVTIDE_RETURN_IF_ERROR(status());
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
  return status();
}

absl::StatusOr<std::unique_ptr<Sequence>> Sequence::Fork() {
  KVTIDE_RETURN_IF_ERROR(Settle());
  std::unique_ptr<Sequence> copy = Blank();
  KVTIDE_RETURN_IF_ERROR(copy->pages_.CopyFrom(pages_));
  copy->policy_ = policy_->Clone();
  KVTIDE_RETURN_IF_ERROR(status());
  return copy;
}

absl::Status Sequence::Save(SnapshotWriter& writer) {
  KVTIDE_RETURN_IF_ERROR(Settle());
  WriteState(pages_, *policy_, pool_.backend(), writer);
  return status();
}

absl::Status Sequence::Restore(SnapshotReader& reader) {
  return ReadState(reader, pool_.backend(), pages_, *policy_);
}

std::unique_ptr<Sequence> Sequence::Successor() const {
  std::unique_ptr<Sequence> blank = Blank();
  blank->Borrow(pages_.arena().borrowed())
      .IgnoreError();  // They fitted before.
  return blank;
}

std::unique_ptr<Sequence> Sequence::Blank() const {
  return std::make_unique<Sequence>(layout_, pool_, pages_.exact().store());
}

}  // namespace kvtide::internal
