// The default policy: gives each window of every layer and head the rung that
// minimises the expected error of the attention output, under the one budget.
//
// Noise in a token reaches the output in proportion to the square of its
// attention weight, and so does its loss. A window's weight is therefore a
// forecast of its sum of p^2, from its own past and from what its head does
// with windows of that age.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "eviction/policies.h"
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
// The head's habit counts as this many queries of a window's own record, and
// keeps this share of the forecast however long that record is.
constexpr double kHabitQueries = 32;
constexpr double kHabitShare = 0.1;
// An age with fewer (query, window) pairs borrows from the next younger.
constexpr double kFewestPairs = 64;
// Windows that nobody has looked at still lose bits before they are deleted.
constexpr double kLeastWeight = 1e-30;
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

// A window on its way down the ladder.
struct Candidate {
  double Error(int at) const {
    if (at == kDeleted) return kDeletionError;
    return std::min(1.0, logit_variance * kLadder[at].keys.error) +
           kLadder[at].values.error;
  }

  int layer;
  int head;
  int slot;
  int rung;
  double weight;
  double logit_variance;
};

struct Demotion {
  bool operator>(const Demotion& other) const {
    return std::tie(error_per_byte, candidate) >
           std::tie(other.error_per_byte, other.candidate);
  }

  double error_per_byte;
  int candidate;
  int rung;
};

int64_t BytesAt(const LayerState& layer, int rung) {
  return rung == kDeleted ? 0 : layer.rung_bytes[rung];
}

// The next corner of the candidate's convex hull, which may skip rungs.
Demotion NextDemotion(const Candidate& candidate, int id,
                      const LayerState& layer) {
  Demotion best = {std::numeric_limits<double>::infinity(), id, kDeleted};
  const double error = candidate.Error(candidate.rung);
  for (int rung = candidate.rung + 1; rung <= kDeleted; ++rung) {
    const int64_t freed = BytesAt(layer, candidate.rung) - BytesAt(layer, rung);
    if (freed <= 0) continue;
    const double slope =
        (candidate.Error(rung) - error) / static_cast<double>(freed);
    if (slope < best.error_per_byte) best = {slope, id, rung};
  }
  best.error_per_byte *= candidate.weight;
  return best;
}

class Adaptive final : public Policy {
 public:
  explicit Adaptive(const PolicyOptions& options)
      : Policy(options.geometry), layers_(options.layers.size()) {
    for (size_t l = 0; l < layers_.size(); ++l) {
      layers_[l].heads.resize(options.layers[l].kv_heads);
    }
  }

  std::unique_ptr<Policy> Clone() const override {
    return std::make_unique<Adaptive>(*this);
  }

  std::vector<Coding> WarmRungs(int /*layer*/) const override {
    std::vector<Coding> rungs;
    for (const auto& [keys, values] : std::span(kLadder).subspan(1)) {
      rungs.push_back({keys.format, values.format});
    }
    return rungs;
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
    std::vector<Candidate> candidates = Candidates(layers);
    std::vector<Demotion> heap;
    heap.reserve(candidates.size());
    for (int id = 0; id < std::ssize(candidates); ++id) {
      heap.push_back(
          NextDemotion(candidates[id], id, layers[candidates[id].layer]));
    }
    std::make_heap(heap.begin(), heap.end(), std::greater());
    for (int64_t freed = 0; freed < step.shortfall_bytes && !heap.empty();) {
      std::pop_heap(heap.begin(), heap.end(), std::greater());
      const Demotion cheapest = heap.back();
      heap.pop_back();
      Candidate& candidate = candidates[cheapest.candidate];
      const LayerState& layer = layers[candidate.layer];
      freed += BytesAt(layer, candidate.rung) - BytesAt(layer, cheapest.rung);
      candidate.rung = cheapest.rung;
      if (candidate.rung == kDeleted) continue;
      heap.push_back(NextDemotion(candidate, cheapest.candidate, layer));
      std::push_heap(heap.begin(), heap.end(), std::greater());
    }

    std::vector<Move> moves;
    for (const Candidate& c : candidates) {
      if (c.rung == layers[c.layer].heads[c.head][c.slot].rung) continue;
      moves.push_back({c.layer, c.head, c.slot,
                       c.rung == kDeleted ? kCold : static_cast<Rung>(c.rung)});
    }
    return moves;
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
           .weight = std::max(kLeastWeight,
                              forecast * window.value_energy * per_mean_energy),
           .logit_variance = window.key_variance * query_energy});
    });
  }

  std::vector<LayerHistory> layers_;
};

}  // namespace

MadePolicy MakeAdaptive(const PolicyOptions& options) {
  return std::make_unique<Adaptive>(options);
}

}  // namespace kvtide::eviction
