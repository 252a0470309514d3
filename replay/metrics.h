// The metrics of one KV head, as docs/replay.md defines them. Those that can be
// undefined give nothing then.

#ifndef KVTIDE_REPLAY_METRICS_H_
#define KVTIDE_REPLAY_METRICS_H_

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "replay/tier_map.h"

namespace kvtide::replay {

// Tiers are compared once in this many steps, and judged on as many.
inline constexpr int kBlockSteps = 32;
// The positions before this are some policy's sinks, and count for none.
inline constexpr int64_t kFirstCounted = 5;

// The counted mass on [start, end); `mass` has an entry for each position.
double MassOn(std::span<const float> mass, int64_t start, int64_t end);

// Whether the query at `position` gives most of its `weights` to tokens far
// behind it, apart from the first ones.
bool IsLookup(std::span<const float> weights, int64_t position);

// Of the `future` mass on the map's positions, the share on deleted windows.
std::optional<double> MissedMass(const TierMap& map,
                                 std::span<const float> future);

// The same, had the deleted windows been those with the least future mass.
std::optional<double> LeastMissedMass(const TierMap& map,
                                      std::span<const float> future);

// 1 - |A and B| / |A or B|, for the older windows that each map keeps.
double Churn(const TierMap& before, const TierMap& after);

// The cosine between the warm windows' own scores and their `exact` mass.
std::optional<double> ScoreAgreement(const TierMap& map,
                                     std::span<const float> exact);

// Counts the runs of maps in which an older window is not hot, for Global LIR.
// One that was recalled since the last map counts as hot.
class Episodes {
 public:
  void Observe(const TierMap& map);

  int64_t eligible() const { return eligible_; }
  int64_t rescued() const { return rescued_; }

 private:
  std::vector<uint8_t> lengths_;  // For each window, as far as it matters.
  std::vector<int64_t> recalls_;  // For each window, in the last map.
  int64_t eligible_ = 0;
  int64_t rescued_ = 0;
};

// The tokens in warm windows that ordinary eviction has deleted.
class WarmOnlyTokens {
 public:
  WarmOnlyTokens(const TierMap& map, const TierMap& ordinary);

  // The windows in which they draw over 3% of one query head's `weights`.
  std::vector<int64_t> Hits(std::span<const float> weights) const;

 private:
  struct InWindow {
    int64_t window;
    std::vector<int64_t> positions;
  };

  std::vector<InWindow> windows_;
};

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_METRICS_H_
