// The default policy: gives each window of every layer and head the rung that
// minimises the expected error of the attention output, under the one budget.
//
// Noise in a token reaches the output in proportion to the square of its
// attention weight, and so does its loss. A window's weight is therefore a
// forecast of its sum of p^2, from its own past and from what its head does
// with windows of that age.
//
// With a backing store, a coarse window is an index to its exact page. It is
// then worth far more than a deleted one, and its rung may rise again.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "eviction/policy.h"

namespace kvtide::eviction {
namespace {

struct Width {
  const char* format;
  double error;  // Mean squared error, as a share of the energy.
};

constexpr Width kExact = {"", 0};
constexpr Width k8Bits = {"tide8", 0.00009};
constexpr Width k4Bits = {"tide4", 0.0115};
constexpr Width k2Bits = {"tide2", 0.133};

struct RungWidths {
  Width keys;
  Width values;
};

constexpr std::array<RungWidths, 6> kLadder = {{{kExact, kExact},
                                                {k8Bits, k8Bits},
                                                {k8Bits, k4Bits},
                                                {k4Bits, k4Bits},
                                                {k4Bits, k2Bits},
                                                {k2Bits, k2Bits}}};
constexpr int kDeleted = kLadder.size();

constexpr double kDeletionError = 3;
constexpr double kBackedDeletionError = 20;
// A window rises only if that gains this many times what the room for it costs.
constexpr double kHysteresis = 4;
// The head's habit counts as this many queries of a window's own record, and
// keeps this share of the forecast however long that record is.
constexpr double kHabitQueries = 32;
constexpr double kHabitShare = 0.1;
// An age with fewer (query, window) pairs borrows from the next younger.
constexpr double kFewestPairs = 64;
// Windows that nobody has looked at still lose bits before they are deleted.
constexpr double kLeastWeight = 1e-30;
// A window that would be recalled at step after step goes hot before any other.
constexpr int kSteadyDemand = 16;
constexpr double kSteadyWeight = 1e12;
constexpr int kAges = 16;

struct HeadHistory {
  std::array<double, kAges> square{};
  std::array<double, kAges> pairs{};
  double query_energy = 0;
  int64_t queries = 0;
};

struct LayerHistory {
  std::vector<HeadHistory> heads;
  double value_energy = 0;
  int64_t filled_windows = 0;
};

// The mean sum of p^2 for one (query, window) pair, by log2 of the age. Bucket
// 0 is never observed, so it borrows from bucket 1.
std::array<double, kAges> Habits(const HeadHistory& head) {
  std::array<double, kAges> habits{};
  habits[0] = habits[1] = head.square[1] / std::max(1.0, head.pairs[1]);
  for (int age = 2; age < kAges; ++age) {
    habits[age] = head.pairs[age] < kFewestPairs
                      ? habits[age - 1]
                      : head.square[age] / head.pairs[age];
  }
  return habits;
}

// A window on its way along the ladder.
struct Candidate {
  double Error(int at) const {
    if (at == kDeleted)
      return scales.deletion * (backed ? kBackedDeletionError : kDeletionError);
    return scales.keys *
               std::min(1.0, logit_variance * kLadder[at].keys.error) +
           scales.values * kLadder[at].values.error;
  }

  int layer;
  int head;
  int slot;
  int rung;
  bool backed;
  double weight;
  double logit_variance;
  ErrorWeights scales;
};

struct Change {
  bool operator>(const Change& other) const {
    return std::tie(error_per_byte, candidate) >
           std::tie(other.error_per_byte, other.candidate);
  }

  double error_per_byte;  // Added by a demotion, or saved by a promotion.
  int candidate;
  int rung;
};

// One routing: it trades error for bytes, cheapest first.
class Market {
 public:
  Market(std::span<const LayerState> layers, std::vector<Candidate> candidates)
      : layers_(layers), candidates_(std::move(candidates)) {
    heap_.reserve(candidates_.size());
    for (int id = 0; id < std::ssize(candidates_); ++id) {
      heap_.push_back(NextDemotion(id));
    }
    std::make_heap(heap_.begin(), heap_.end(), std::greater());
  }

  // Demotes until `bytes` are free in all, at no more than `price` for each.
  bool Free(int64_t bytes, double price = kAnyPrice) {
    while (freed_ < bytes && !heap_.empty() &&
           heap_.front().error_per_byte <= price) {
      std::pop_heap(heap_.begin(), heap_.end(), std::greater());
      const Change cheapest = heap_.back();
      heap_.pop_back();
      if (Rise(candidates_[cheapest.candidate]) > 0) continue;
      Apply(cheapest);
      if (cheapest.rung == kDeleted) continue;
      heap_.push_back(NextDemotion(cheapest.candidate));
      std::push_heap(heap_.begin(), heap_.end(), std::greater());
    }
    return freed_ >= bytes;
  }

  // Raises the windows that gain the most, while `reserve` bytes stay free. It
  // spends about as many again at the most, which bounds a routing's reads.
  void Promote(int64_t reserve) {
    if (heap_.empty()) return;
    const double price = kHysteresis * heap_.front().error_per_byte;
    std::vector<Change> offers;
    for (int id = 0; id < std::ssize(candidates_); ++id) {
      if (const auto offer = BestPromotion(id, price)) offers.push_back(*offer);
    }
    std::sort(offers.begin(), offers.end(), std::greater());
    int64_t spent = 0;
    for (const Change& offer : offers) {
      const Candidate& c = candidates_[offer.candidate];
      if (Rise(c) != 0) continue;
      const int64_t cost = BytesAt(c, offer.rung) - BytesAt(c, c.rung);
      if (!Free(reserve + cost, offer.error_per_byte / kHysteresis)) continue;
      if (Rise(c) != 0) continue;
      Apply(offer);
      if ((spent += cost) >= reserve) break;
    }
  }

  std::vector<Move> Moves() const {
    std::vector<Move> moves;
    for (const Candidate& c : candidates_) {
      if (Rise(c) == 0) continue;
      moves.push_back({c.layer, c.head, c.slot,
                       c.rung == kDeleted ? kCold : static_cast<Rung>(c.rung)});
    }
    return moves;
  }

 private:
  static constexpr double kAnyPrice = std::numeric_limits<double>::infinity();

  int64_t BytesAt(const Candidate& c, int rung) const {
    return rung == kDeleted ? 0 : layers_[c.layer].rung_bytes[rung];
  }

  // The rungs that it has gone up in this routing.
  int Rise(const Candidate& c) const {
    return layers_[c.layer].heads[c.head][c.slot].rung - c.rung;
  }

  void Apply(const Change& change) {
    Candidate& c = candidates_[change.candidate];
    freed_ += BytesAt(c, c.rung) - BytesAt(c, change.rung);
    c.rung = change.rung;
  }

  // The next corner of the candidate's convex hull, which may skip rungs.
  Change NextDemotion(int id) const {
    const Candidate& c = candidates_[id];
    Change best = {kAnyPrice, id, kDeleted};
    const double error = c.Error(c.rung);
    for (int rung = c.rung + 1; rung <= kDeleted; ++rung) {
      const int64_t freed = BytesAt(c, c.rung) - BytesAt(c, rung);
      if (freed <= 0) continue;
      const double slope = (c.Error(rung) - error) / static_cast<double>(freed);
      if (slope < best.error_per_byte) best = {slope, id, rung};
    }
    best.error_per_byte *= c.weight;
    return best;
  }

  // The rung that the candidate would choose if bytes had that price.
  std::optional<Change> BestPromotion(int id, double price) const {
    const Candidate& c = candidates_[id];
    if (!c.backed || Rise(c) != 0) return std::nullopt;
    std::optional<Change> best;
    double best_profit = 0;
    for (int rung = c.rung - 1; rung >= 0; --rung) {
      const auto cost =
          static_cast<double>(BytesAt(c, rung) - BytesAt(c, c.rung));
      const double gain = c.weight * (c.Error(c.rung) - c.Error(rung));
      if (cost <= 0 || gain - price * cost <= best_profit) continue;
      best_profit = gain - price * cost;
      best = {gain / cost, id, rung};
    }
    return best;
  }

  const std::span<const LayerState> layers_;
  std::vector<Candidate> candidates_;
  std::vector<Change> heap_;  // Each candidate's next demotion.
  int64_t freed_ = 0;
};

class Adaptive final : public Policy {
 public:
  explicit Adaptive(const PolicyOptions& options)
      : Policy(options.geometry),
        has_backing_(options.has_backing),
        weights_(options.weights),
        layers_(options.layers.size()) {
    for (size_t l = 0; l < layers_.size(); ++l) {
      layers_[l].heads.resize(options.layers[l].kv_heads);
    }
  }

  std::unique_ptr<Policy> Clone() const override {
    return std::make_unique<Adaptive>(*this);
  }

  std::vector<Coding> WarmRungs(int /*layer*/) const override {
    std::vector<Coding> rungs;
    for (int r = 1; r < kDeleted; ++r) {
      rungs.push_back({kLadder[r].keys.format, kLadder[r].values.format});
    }
    return rungs;
  }

  // Eight bits are as good as exact.
  float RecallShare(Rung rung) const override {
    return rung == 1 ? 1 : Policy::RecallShare(rung);
  }

  void Observe(int layer, int head, const HeadEvidence& evidence) override {
    layers_[layer].value_energy += evidence.value_energy;
    layers_[layer].filled_windows += evidence.filled_windows;
    HeadHistory& history = layers_[layer].heads[head];
    history.query_energy += evidence.query_energy;
    history.queries += evidence.queries;
    for (int age = 0; age < std::ssize(evidence.square_by_age); ++age) {
      history.square[std::min(age, kAges - 1)] += evidence.square_by_age[age];
      history.pairs[std::min(age, kAges - 1)] += evidence.pairs_by_age[age];
    }
  }

  std::vector<Move> Route(std::span<const LayerState> layers,
                          const Step& step) const override {
    Market market(layers, Candidates(layers));
    market.Free(step.shortfall_bytes);
    if (has_backing_) market.Promote(step.shortfall_bytes);
    return market.Moves();
  }

  void VisitState(VisitCount count, VisitSum sum) override {
    for (LayerHistory& layer : layers_) {
      sum(layer.value_energy);
      count(layer.filled_windows);
      for (HeadHistory& head : layer.heads) {
        std::for_each(head.square.begin(), head.square.end(), sum);
        std::for_each(head.pairs.begin(), head.pairs.end(), sum);
        sum(head.query_energy);
        count(head.queries);
      }
    }
  }

  int64_t state_bytes() const override {
    size_t bytes = sizeof(*this);
    for (const LayerHistory& layer : layers_) {
      bytes += sizeof(layer) + layer.heads.size() * sizeof(HeadHistory);
    }
    for (const auto& layer : weights_)
      bytes += sizeof(std::vector<ErrorWeights>) +
               layer.size() * sizeof(ErrorWeights);
    return static_cast<int64_t>(bytes);
  }

 private:
  std::vector<Candidate> Candidates(std::span<const LayerState> layers) const {
    std::vector<Candidate> candidates;
    for (int l = 0; l < std::ssize(layers); ++l) {
      for (int h = 0; h < std::ssize(layers[l].heads); ++h) {
        AddCandidates(layers[l], l, h, candidates);
      }
    }
    return candidates;
  }

  void AddCandidates(const LayerState& state, int layer, int head,
                     std::vector<Candidate>& candidates) const {
    const LayerHistory& totals = layers_[layer];
    const HeadHistory& history = totals.heads[head];
    const std::array<double, kAges> habits = Habits(history);
    const double query_energy =
        history.query_energy /
        std::max(1.0, static_cast<double>(history.queries));
    const double per_mean_energy =
        totals.value_energy > 0
            ? static_cast<double>(totals.filled_windows) / totals.value_energy
            : 0;
    const int32_t next_window = geometry().FullWindows(state.tokens) + 1;
    ForEachMovable(state, head, [&](int slot, const Window& window) {
      const auto age = static_cast<uint32_t>(next_window - window.index);
      const double habit =
          habits[std::min(31 - std::countl_zero(age), kAges - 1)];
      const auto far_queries = static_cast<double>(std::max<int64_t>(
          0, state.tokens - geometry().Start(window.index + 2)));
      const double record = (window.far_square + kHabitQueries * habit) /
                            (far_queries + kHabitQueries);
      const double forecast = (1 - kHabitShare) * record + kHabitShare * habit;
      candidates.push_back(
          {.layer = layer,
           .head = head,
           .slot = slot,
           .rung = window.rung,
           .backed = window.backed,
           .weight =
               window.demand >= kSteadyDemand
                   ? kSteadyWeight
                   : std::max(kLeastWeight,
                              forecast * window.value_energy * per_mean_energy),
           .logit_variance = window.key_variance * query_energy,
           .scales =
               weights_.empty() ? ErrorWeights() : weights_[layer][head]});
    });
  }

  bool has_backing_;
  std::vector<std::vector<ErrorWeights>> weights_;
  std::vector<LayerHistory> layers_;
};

}  // namespace

MadePolicy MakeAdaptive(const PolicyOptions& options) {
  return std::make_unique<Adaptive>(options);
}

}  // namespace kvtide::eviction
