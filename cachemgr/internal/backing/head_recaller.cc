#include "cachemgr/internal/backing/head_recaller.h"

#include <utility>

namespace kvtide::internal {
namespace {

// A window with this urge may well be wanted soon, and so is read ahead.
constexpr float kRisingUrge = 0.5F;
constexpr int kRecallsPerToken = 16;

}  // namespace

int MostRecalls(int64_t tokens) {
  return static_cast<int>(
      std::min<int64_t>(kMostRecalls, kRecallsPerToken * tokens));
}

HeadRecaller::HeadRecaller(Sequence& sequence, int layer, int head)
    : sequence_(sequence),
      layer_(layer),
      head_(head),
      indexed_(sequence.exact.index().entries(layer, head)),
      least_share_(kRisingUrge *
                   sequence.policy->RecallShare(eviction::kCold)) {}

void HeadRecaller::View(int first, std::span<kernels::WindowView> views) const {
  const WindowIndex& index = sequence_.exact.index();
  for (kernels::WindowView& view : views)
    view = index.View(layer_, indexed_[first++]);
}

int64_t HeadRecaller::RoomBytes(int tokens) const {
  return int64_t{MostRecalls(tokens)} * sequence_.exact.PageBytes(layer_);
}

// The most wanted first.
std::vector<HeadRecaller::Choice> HeadRecaller::Rank(
    const kernels::Wishes& wishes) const {
  const eviction::Geometry& geometry = sequence_.layout->geometry;
  const HeadTable& table = sequence_.table.head(layer_, head_);
  std::vector<Choice> ranked;
  for (const kernels::Wishes::Wish& wish : wishes.windows) {
    const WindowId id = {layer_, head_, geometry.FullWindows(wish.position)};
    if (!sequence_.exact.Has(id)) continue;
    eviction::Window window = {.index = id.index, .rung = eviction::kCold};
    if (const auto slot = table.Find(id.index)) window = table.windows[*slot];
    const float urge =
        wish.drawn.peak / sequence_.policy->RecallShare(window.rung);
    if (urge > kRisingUrge)
      ranked.push_back(
          {urge, &wish, id, sequence_.table.RunOf(layer_, window)});
  }
  std::ranges::sort(ranked, {}, [](const Choice& choice) {
    return std::pair(-choice.urge, choice.id.index);
  });
  return ranked;
}

// The disk then works on all of these at once, and on the next step's while
// this one is attended. A head that copies a passage moves on to the next
// window.
void HeadRecaller::ReadAhead(std::span<const Choice> ranked, int tokens) const {
  if (!sequence_.exact.store()->is_file()) return;
  const auto likely =
      ranked.first(std::min<size_t>(ranked.size(), 2 * MostRecalls(tokens)));
  for (const Choice& choice : likely) sequence_.exact.ReadAhead(choice.id);
  if (!ranked.empty())
    sequence_.exact.ReadAhead({layer_, head_, ranked.front().id.index + 1});
}

std::vector<kernels::RecalledWindow> HeadRecaller::Recall(
    const kernels::Wishes& wishes, std::byte* room) {
  const ExactPages& exact = sequence_.exact;
  const std::vector<Choice> ranked = Rank(wishes);
  ReadAhead(ranked, wishes.tokens);
  std::vector<kernels::RecalledWindow> recalled;
  for (const auto& [urge, wish, id, run] : ranked) {
    if (urge <= 1 || std::ssize(recalled) == MostRecalls(wishes.tokens)) break;
    const std::span place(room + recalled.size() * exact.PageBytes(layer_),
                          exact.PageBytes(layer_));
    const auto page = exact.Peek(id, place);
    if (!page.has_value()) continue;
    recalled.push_back({wish->window, exact.ViewOf(layer_, run, *page)});
    const std::lock_guard lock(mutex_);
    granted_.push_back(
        {wishes.position, id.index,
         IsMostOfAHead(wish->drawn, wishes.tokens) ? wishes.tokens : 0});
  }
  return recalled;
}

void HeadRecaller::Finish() {
  ExactPages& exact = sequence_.exact;
  std::ranges::sort(granted_);  // Threads have added them in any order.
  for (const auto& [position, index, steady_queries] : granted_) {
    const WindowId id = {layer_, head_, index};
    exact.CountRecalls(id, 1);
    WindowIndex::Entry* entry = exact.index().Find(id);
    if (entry != nullptr && steady_queries > 0)
      entry->Want(position, steady_queries);
  }
}

}  // namespace kvtide::internal
