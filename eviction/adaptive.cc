// The default policy: gives each window of every layer and head the rung that
// minimises the expected error of the attention output, under the one budget.
//
// Noise in a token reaches the output in proportion to the square of its
// attention weight, and so does its loss. A window's weight is therefore a
// forecast of its sum of p^2, from its own past and from what its head does
// with windows of that age. Nothing foretells which window a question will
// want, but the heads that will want one can be known, so all their windows
// weigh more.
//
// A routing prices only so many windows for each that it must make room for:
// the youngest of every head, and a share of the others, which take turns. So
// its cost follows what has changed, and not the length of the context.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "eviction/ladder.h"
#include "eviction/policy.h"
#include "eviction/rung_chooser.h"

namespace kvtide::eviction {
namespace {

// The head's habit counts as this many queries of a window's own record, and
// keeps this share of the forecast however long that record is.
constexpr double kHabitQueries = 32;
constexpr double kHabitShare = 0.1;
// An age with fewer (query, window) pairs borrows from the next younger.
constexpr double kFewestPairs = 64;
// Windows that nobody has looked at still lose bits before they are deleted.
constexpr double kLeastWeight = 1e-30;
// A window in steady demand goes hot before any other.
constexpr double kSteadyWeight = 1e12;
constexpr int kAges = 16;

// A routing prices this many windows for each hot one's worth that it frees.
constexpr int64_t kPricedForFreed = 32;
constexpr int64_t kFewestPriced = 2048;
// A window's forecast changes fastest while it is young.
constexpr int kYoungWindows = 4;
// Places in a head's list of windows, as shares of this.
constexpr int64_t kWholeList = int64_t{1} << 32;
// The golden ratio of that spreads the heads' turns evenly over the ages.
constexpr int64_t kHeadOffset = 0x9e3779b9;

// The queries that have windows far enough behind them to look up.
constexpr int kFirstLookupWindow = 9;
// How much look-ups count beside the forecast from prose, and the probe's part
// in them.
constexpr double kLookupWeight = 0.3;
constexpr double kProbeShare = 0.85;

// Bucket 0 of the ages is never observed, so these begin with bucket 1.
using ByAge = std::array<double, kAges - 1>;

struct HeadHistory {
  ByAge square{};
  ByAge pairs{};
  double query_energy = 0;
  int64_t queries = 0;
  double lookup_fourth = 0;
  double probed_lookup = 0;
};

struct LayerHistory {
  std::vector<HeadHistory> heads;
  double value_energy = 0;
  int64_t filled_windows = 0;
};

// The mean sum of p^2 for one (query, window) pair, by log2 of the age, over
// all the layers that read the head.
std::array<double, kAges> Habits(const HeadHistory& head, int readers) {
  std::array<double, kAges> habits{};
  habits[0] = habits[1] =
      readers * head.square[0] / std::max(1.0, head.pairs[0]);
  for (int age = 2; age < kAges; ++age) {
    habits[age] = head.pairs[age - 1] < kFewestPairs
                      ? habits[age - 1]
                      : readers * head.square[age - 1] / head.pairs[age - 1];
  }
  return habits;
}

double FourthRoot(double x) { return std::sqrt(std::sqrt(x)); }

// What a head will give to distant windows, once a question wakes it. The
// fourth power lets rare, sharp look-ups count, which a mean would hide.
double Lookup(const HeadHistory& head, const Geometry& geometry, int readers) {
  const auto queries = static_cast<double>(std::max<int64_t>(
      1, head.queries - readers * geometry.Start(kFirstLookupWindow)));
  const double learnt = readers * FourthRoot(head.lookup_fourth / queries);
  return head.probed_lookup > 0
             ? std::lerp(learnt, head.probed_lookup, kProbeShare)
             : learnt;
}

double DeletionError(const LayerState& layer, bool backed) {
  if (!backed) return kDeletionError;
  return layer.indexed ? kIndexedError : kBackedDeletionError;
}

// The variance of a window's logits, by the page that it comes from.
struct LogitVariance {
  double keys;
  double values;  // 0 but for a latent.
};

std::array<float, kDeleted + 1> Errors(const LogitVariance& variance,
                                       const ErrorWeights& scales,
                                       double deletion) {
  std::array<float, kDeleted + 1> errors{};
  double keys = 0;
  for (int rung = 1; rung < kDeleted; ++rung) {
    const RungWidths& widths = kLadder[rung];
    if (variance.values > 0 ||
        widths.keys.error != kLadder[rung - 1].keys.error)
      keys = LogitError(variance.keys * widths.keys.error +
                        variance.values * widths.values.error);
    errors[rung] = static_cast<float>(scales.keys * keys +
                                      scales.values * widths.values.error);
  }
  errors[kDeleted] = static_cast<float>(scales.deletion * deletion);
  return errors;
}

// The share of all windows that a routing prices, out of kWholeList.
int64_t ShareToPrice(std::span<const LayerState> layers, const Step& step) {
  int64_t windows = 1;
  for (const LayerState& layer : layers) {
    for (const auto& head : layer.heads) windows += std::ssize(head);
  }
  const int64_t priced =
      std::max(kFewestPriced, kPricedForFreed * step.shortfall_bytes /
                                  layers[step.layer].rung_bytes[kHot]);
  return kWholeList * std::min(priced, windows) / windows;
}

// About as many as a routing lists, if it adds `new_windows` to each head of
// its layer.
size_t CandidateCount(std::span<const LayerState> layers, const Step& step,
                      int64_t share, int64_t new_windows) {
  int64_t count = 0;
  for (const LayerState& layer : layers) {
    for (const auto& head : layer.heads) {
      count += std::ssize(head) * share / kWholeList + kYoungWindows + 1;
    }
  }
  return count + std::ssize(layers[step.layer].heads) * new_windows;
}

class Adaptive final : public Policy {
 public:
  explicit Adaptive(const PolicyOptions& options)
      : Policy(options.geometry),
        weights_(options.weights),
        layers_(options.layers.size()) {
    for (size_t l = 0; l < layers_.size(); ++l) {
      layers_[l].heads.resize(options.layers[l].kv_heads);
      if (options.lookups.empty()) continue;
      for (size_t h = 0; h < layers_[l].heads.size(); ++h) {
        layers_[l].heads[h].probed_lookup = options.lookups[l][h];
      }
    }
    for (const int l : options.latent_layers) {
      latent_energies_.resize(layers_.size());
      latent_energies_[l].resize(options.layers[l].kv_heads);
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
    if (IsLatent(layer))
      latent_energies_[layer][head] += evidence.latent_energy;
    history.queries += evidence.queries;
    history.lookup_fourth += evidence.lookup_fourth;
    for (int age = 1; age < std::ssize(evidence.square_by_age); ++age) {
      const int bucket = std::min(age, kAges - 1) - 1;
      history.square[bucket] += evidence.square_by_age[age];
      history.pairs[bucket] += evidence.pairs_by_age[age];
    }
  }

  std::vector<Move> Route(std::span<const LayerState> layers,
                          const Step& step) override {
    for (int64_t share = ShareToPrice(layers, step);; share = kWholeList) {
      RungChooser chooser(layers, Candidates(layers, step, share));
      if (!chooser.Free(step.shortfall_bytes) && share < kWholeList) continue;
      if (layers.front().backed) chooser.Promote(step.shortfall_bytes);
      next_turn_ = (next_turn_ + share) % kWholeList;
      return chooser.Moves();
    }
  }

  void VisitState(VisitCount count, VisitSum sum) override {
    const auto by_age = [&](absl::string_view name, ByAge& sums) {
      double unobserved = 0;
      sum(name, unobserved);
      for (double& bucket : sums) sum(name, bucket);
    };
    count("next_turn", next_turn_);
    for (LayerHistory& layer : layers_) {
      sum("value_energy", layer.value_energy);
      count("filled_windows", layer.filled_windows);
      for (HeadHistory& head : layer.heads) {
        by_age("square_by_age", head.square);
        by_age("pairs_by_age", head.pairs);
        sum("lookup_fourth", head.lookup_fourth);
        sum("query_energy", head.query_energy);
        count("queries", head.queries);
      }
    }
    for (std::vector<double>& heads : latent_energies_) {
      for (double& energy : heads) sum("latent_energy", energy);
    }
  }

  int64_t state_bytes() const override {
    size_t bytes = 72;
    for (const LayerHistory& layer : layers_) {
      bytes += sizeof(layer) + layer.heads.size() * sizeof(HeadHistory);
    }
    for (const auto& layer : weights_)
      bytes += sizeof(std::vector<ErrorWeights>) +
               layer.size() * sizeof(ErrorWeights);
    for (const std::vector<double>& heads : latent_energies_)
      bytes += sizeof(std::vector<double>) + heads.size() * sizeof(double);
    return static_cast<int64_t>(bytes);
  }

 private:
  bool IsLatent(int layer) const {
    return !latent_energies_.empty() && !latent_energies_[layer].empty();
  }

  std::vector<Candidate> Candidates(std::span<const LayerState> layers,
                                    const Step& step, int64_t share) const {
    std::vector<Candidate> candidates;
    candidates.reserve(
        CandidateCount(layers, step, share,
                       geometry().Windows(step.tokens) -
                           geometry().FullWindows(step.tokens_before)));
    std::vector<int> slots;
    int64_t turn = next_turn_;
    for (int l = 0; l < std::ssize(layers); ++l) {
      const int32_t first_young =
          FirstRecent(l == step.layer && step.tokens > 0 ? step.tokens_before
                                                         : layers[l].tokens) -
          kYoungWindows;
      for (int h = 0; h < std::ssize(layers[l].heads); ++h) {
        turn = (turn + kHeadOffset) % kWholeList;
        ListSlots(layers[l], h, {first_young, turn, share}, slots);
        AddCandidates(layers[l], l, h, slots, candidates);
      }
    }
    return candidates;
  }

  // The young windows, and of the others `share` from `turn` on.
  struct Sample {
    int32_t first_young;
    int64_t turn;
    int64_t share;
  };

  void ListSlots(const LayerState& state, int head, const Sample& sample,
                 std::vector<int>& slots) const {
    const std::span<const Window> windows = Older(state, head);
    int64_t old = std::ssize(windows);
    while (old > 0 && windows[old - 1].index >= sample.first_young) --old;
    const int64_t first = old * sample.turn / kWholeList;
    const int64_t end = old * (sample.turn + sample.share) / kWholeList;
    slots.clear();
    const auto add = [&](int64_t from, int64_t to, int least_demand) {
      for (auto slot = static_cast<int>(from); slot < to; ++slot) {
        if (!windows[slot].pinned && windows[slot].demand >= least_demand)
          slots.push_back(slot);
      }
    };
    // A window in steady demand does not wait for its turn to be promoted.
    const int64_t wrapped = std::max<int64_t>(0, end - old);
    add(0, wrapped, 0);
    if (state.backed) add(wrapped, first, kSteadyDemand);
    add(first, end - wrapped, 0);
    if (state.backed) add(end - wrapped, old, kSteadyDemand);
    add(old, std::ssize(windows), 0);
  }

  void AddCandidates(const LayerState& state, int layer, int head,
                     std::span<const int> slots,
                     std::vector<Candidate>& candidates) const {
    const LayerHistory& totals = layers_[layer];
    const HeadHistory& history = totals.heads[head];
    const std::array<double, kAges> habits = Habits(history, state.readers);
    const double queries = std::max(1.0, static_cast<double>(history.queries));
    const double query_energy = history.query_energy / queries;
    const double latent_energy =
        IsLatent(layer) ? latent_energies_[layer][head] / queries : 0;
    const double per_mean_energy =
        totals.value_energy > 0
            ? static_cast<double>(totals.filled_windows) / totals.value_energy
            : 0;
    const int32_t next_window = geometry().FullWindows(state.tokens) + 1;
    const double lookup = kLookupWeight *
                          Lookup(history, geometry(), state.readers) /
                          next_window;
    const ErrorWeights scales =
        weights_.empty() ? ErrorWeights() : weights_[layer][head];
    for (const int slot : slots) {
      const Window& window = state.heads[head][slot];
      const auto age = static_cast<uint32_t>(next_window - window.index);
      const double habit =
          habits[std::min(31 - std::countl_zero(age), kAges - 1)];
      const auto far_queries = static_cast<double>(std::max<int64_t>(
          0, state.tokens - geometry().Start(window.index + 2)));
      const double record = (window.far_square + kHabitQueries * habit) /
                            (far_queries + kHabitQueries);
      // What has stood out from its head's habit is a little likelier to be
      // looked up.
      const double salience = habit > 0 ? FourthRoot(record / habit) : 1;
      const double forecast =
          (1 - kHabitShare) * record + kHabitShare * habit + lookup * salience;
      const bool backed = state.backed && state.backed(head, window);
      candidates.push_back(
          {.layer = layer,
           .head = head,
           .slot = slot,
           .first_rung = window.rung,
           .rung = window.rung,
           .backed = backed,
           .weight =
               window.demand >= kSteadyDemand
                   ? kSteadyWeight
                   : std::max(kLeastWeight,
                              forecast * window.value_energy * per_mean_energy),
           .errors = Errors({window.key_variance * query_energy,
                             window.value_energy * latent_energy},
                            scales, DeletionError(state, backed))});
    }
  }

  std::vector<std::vector<ErrorWeights>> weights_;
  std::vector<LayerHistory> layers_;
  // By layer and head, where there is a latent. Other caches do not pay for it.
  std::vector<std::vector<double>> latent_energies_;
  int64_t next_turn_ = 0;  // Below kWholeList.
};

}  // namespace

MadePolicy MakeAdaptive(const PolicyOptions& options) {
  return std::make_unique<Adaptive>(options);
}

}  // namespace kvtide::eviction
