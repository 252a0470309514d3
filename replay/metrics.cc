#include "replay/metrics.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace kvtide::replay {
namespace {

constexpr int kEligibleLength = 4;
constexpr double kHitShare = 0.03;
// The sinks and the first window, and the least age of a distant token.
constexpr int64_t kFirstTokens = 36;
constexpr int64_t kDistantAge = 256;

std::optional<double> Share(double part, const TierMap& map,
                            std::span<const float> future) {
  const double all = MassOn(future, 0, map.tokens);
  return all > 0 ? std::optional(part / all) : std::nullopt;
}

bool KeepsOlder(const TierMap& map, int64_t window) {
  return window < map.older_windows && map.windows[window].tier != Tier::kCold;
}

}  // namespace

double MassOn(std::span<const float> mass, int64_t start, int64_t end) {
  start = std::min(std::max(start, kFirstCounted), end);
  return std::accumulate(mass.begin() + start, mass.begin() + end, 0.0);
}

bool IsLookup(std::span<const float> weights, int64_t position) {
  return MassOn(weights, kFirstTokens,
                std::max<int64_t>(0, position - kDistantAge + 1)) > 0.5;
}

std::optional<double> MissedMass(const TierMap& map,
                                 std::span<const float> future) {
  double missed = 0;
  for (int64_t w = 0; w < std::ssize(map.windows); ++w) {
    if (map.windows[w].tier == Tier::kCold) {
      missed += MassOn(future, map.Start(w), map.End(w));
    }
  }
  return Share(missed, map, future);
}

std::optional<double> LeastMissedMass(const TierMap& map,
                                      std::span<const float> future) {
  std::vector<double> masses;
  int64_t deleted = 0;
  for (int64_t w = 0; w < std::ssize(map.windows); ++w) {
    masses.push_back(MassOn(future, map.Start(w), map.End(w)));
    deleted += map.windows[w].tier == Tier::kCold ? 1 : 0;
  }
  std::sort(masses.begin(), masses.end());
  return Share(std::accumulate(masses.begin(), masses.begin() + deleted, 0.0),
               map, future);
}

double Churn(const TierMap& before, const TierMap& after) {
  double both = 0;
  double either = 0;
  for (int64_t w = 0; w < std::max(before.older_windows, after.older_windows);
       ++w) {
    both += KeepsOlder(before, w) && KeepsOlder(after, w) ? 1 : 0;
    either += KeepsOlder(before, w) || KeepsOlder(after, w) ? 1 : 0;
  }
  return either > 0 ? 1 - both / either : 0;
}

std::optional<double> ScoreAgreement(const TierMap& map,
                                     std::span<const float> exact) {
  double product = 0;
  double own_energy = 0;
  double exact_energy = 0;
  for (int64_t w = 0; w < std::ssize(map.windows); ++w) {
    if (map.windows[w].tier != Tier::kWarm) continue;
    const double own = map.windows[w].score;
    // The cache's score covers the whole window, and so must this.
    const double mass = std::accumulate(exact.begin() + map.Start(w),
                                        exact.begin() + map.End(w), 0.0);
    product += own * mass;
    own_energy += own * own;
    exact_energy += mass * mass;
  }
  if (own_energy == 0 || exact_energy == 0) return std::nullopt;
  return product / std::sqrt(own_energy * exact_energy);
}

void Episodes::Observe(const TierMap& map) {
  lengths_.resize(map.older_windows);
  recalls_.resize(map.older_windows);
  for (int64_t w = 0; w < map.older_windows; ++w) {
    uint8_t& length = lengths_[w];
    const TierMap::Window& window = map.windows[w];
    const bool recalled =
        window.recalls > std::exchange(recalls_[w], window.recalls);
    if (window.tier == Tier::kHot || recalled) {
      if (std::exchange(length, 0) == kEligibleLength) ++rescued_;
    } else if (length < kEligibleLength && ++length == kEligibleLength) {
      ++eligible_;
    }
  }
}

WarmOnlyTokens::WarmOnlyTokens(const TierMap& map, const TierMap& ordinary) {
  for (int64_t w = 0; w < std::ssize(map.windows); ++w) {
    if (map.windows[w].tier != Tier::kWarm) continue;
    InWindow tokens = {w};
    for (int64_t p = std::max(map.Start(w), kFirstCounted); p < map.End(w);
         ++p) {
      if (ordinary.At(p) == Tier::kCold) tokens.positions.push_back(p);
    }
    if (!tokens.positions.empty()) windows_.push_back(std::move(tokens));
  }
}

std::vector<int64_t> WarmOnlyTokens::Hits(
    std::span<const float> weights) const {
  std::vector<int64_t> hits;
  for (const auto& [window, positions] : windows_) {
    float mass = 0;
    for (const int64_t position : positions) mass += weights[position];
    if (mass > kHitShare) hits.push_back(window);
  }
  return hits;
}

}  // namespace kvtide::replay
