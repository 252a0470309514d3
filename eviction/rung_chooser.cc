#include "eviction/rung_chooser.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace kvtide::eviction {
namespace {

// A window rises only if that gains this many times what the room for it costs.
constexpr double kHysteresis = 4;

bool HasMoved(const Candidate& c) { return c.rung != c.first_rung; }

}  // namespace

RungChooser::RungChooser(std::span<const LayerState> layers,
                         std::vector<Candidate> candidates)
    : layers_(layers), candidates_(std::move(candidates)) {
  heap_.reserve(candidates_.size());
  for (int id = 0; id < std::ssize(candidates_); ++id) {
    heap_.push_back(NextDemotion(id));
  }
  std::make_heap(heap_.begin(), heap_.end(), std::greater());
}

bool RungChooser::Free(int64_t bytes, double price) {
  while (freed_ < bytes && !heap_.empty() && heap_.front().price <= price) {
    std::pop_heap(heap_.begin(), heap_.end(), std::greater());
    const Change cheapest = heap_.back();
    heap_.pop_back();
    const Candidate& c = candidates_[cheapest.candidate];
    if (c.rung < c.first_rung) continue;
    Apply(cheapest);
    if (cheapest.rung == kDeleted) continue;
    heap_.push_back(NextDemotion(cheapest.candidate));
    std::push_heap(heap_.begin(), heap_.end(), std::greater());
  }
  return freed_ >= bytes;
}

void RungChooser::Promote(int64_t reserve) {
  if (heap_.empty()) return;
  const double price = kHysteresis * heap_.front().price;
  std::vector<Change> offers;
  for (int id = 0; id < std::ssize(candidates_); ++id) {
    if (const auto offer = BestPromotion(id, price)) offers.push_back(*offer);
  }
  std::sort(offers.begin(), offers.end(), std::greater());
  int64_t spent = 0;
  for (const Change& offer : offers) {
    const Candidate& c = candidates_[offer.candidate];
    if (HasMoved(c)) continue;
    const int64_t cost = BytesAt(c, offer.rung) - BytesAt(c, c.rung);
    if (!Free(reserve + cost, offer.price / kHysteresis) || HasMoved(c))
      continue;
    Apply(offer);
    if ((spent += cost) >= reserve) break;
  }
}

std::vector<Move> RungChooser::Moves() const {
  std::vector<Move> moves;
  for (const Candidate& c : candidates_) {
    if (!HasMoved(c)) continue;
    moves.push_back(
        {c.layer, c.head, c.slot, c.rung == kDeleted ? kCold : c.rung});
  }
  return moves;
}

void RungChooser::Apply(const Change& change) {
  Candidate& c = candidates_[change.candidate];
  freed_ += BytesAt(c, c.rung) - BytesAt(c, change.rung);
  c.rung = static_cast<Rung>(change.rung);
}

// The next corner of the candidate's convex hull, which may skip rungs.
RungChooser::Change RungChooser::NextDemotion(int id) const {
  const Candidate& c = candidates_[id];
  Change best = {kAnyPrice, id, kDeleted};
  const double error = c.errors[c.rung];
  for (int rung = c.rung + 1; rung <= kDeleted; ++rung) {
    const int64_t freed = BytesAt(c, c.rung) - BytesAt(c, rung);
    if (freed <= 0) continue;
    const double slope = (c.errors[rung] - error) / static_cast<double>(freed);
    if (slope < best.price) best = {slope, id, rung};
  }
  best.price *= c.weight;
  return best;
}

// The rung that the candidate would choose if bytes had that price.
std::optional<RungChooser::Change> RungChooser::BestPromotion(
    int id, double price) const {
  const Candidate& c = candidates_[id];
  if (!c.backed || HasMoved(c)) return std::nullopt;
  std::optional<Change> best;
  double best_profit = 0;
  for (int rung = c.rung - 1; rung >= 0; --rung) {
    const auto cost =
        static_cast<double>(BytesAt(c, rung) - BytesAt(c, c.rung));
    const double gain = c.weight * (c.errors[c.rung] - c.errors[rung]);
    if (cost <= 0 || gain - price * cost <= best_profit) continue;
    best_profit = gain - price * cost;
    best = {gain / cost, id, rung};
  }
  return best;
}

}  // namespace kvtide::eviction
