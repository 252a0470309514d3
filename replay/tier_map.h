#ifndef KVTIDE_REPLAY_TIER_MAP_H_
#define KVTIDE_REPLAY_TIER_MAP_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cachemgr/stats.h"

namespace kvtide::replay {

// Every window of one KV head at one moment, the deleted ones too.
struct TierMap {
  struct Window {
    Tier tier = Tier::kCold;
    float score = 0;  // The cache's own.
    int32_t bytes = 0;
    int64_t recalls = 0;  // So far.
  };

  int64_t Start(int64_t window) const {
    return std::min(sink_tokens + window * window_tokens, tokens);
  }
  int64_t End(int64_t window) const { return Start(window + 1); }
  Tier At(int64_t position) const {
    return position < sink_tokens
               ? Tier::kHot
               : windows[(position - sink_tokens) / window_tokens].tier;
  }

  int64_t tokens = 0;
  int sink_tokens = 0;
  int window_tokens = 0;
  int64_t older_windows = 0;  // Those before the recent ones.
  std::vector<Window> windows;
};

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_TIER_MAP_H_
