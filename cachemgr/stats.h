// What a cache tells about itself.

#ifndef KVTIDE_CACHEMGR_STATS_H_
#define KVTIDE_CACHEMGR_STATS_H_

#include <cstdint>
#include <string>
#include <vector>

namespace kvtide {

enum class Tier : uint8_t { kHot, kWarm, kCold };

// Windows are counted for each layer and KV head. Sinks are in no window.
struct CacheStats {
  int64_t tokens_seen = 0;  // By the layer that has seen the most.
  // Truncating to this length or more finds every removed token still hot.
  int64_t sealed_tokens = 0;
  int64_t budget_bytes = 0;
  // All that the cache holds: hot_bytes + warm_bytes + overhead_bytes.
  int64_t used_bytes = 0;
  int64_t peak_bytes = 0;  // Since the budget was last lowered.
  int64_t hot_bytes = 0;   // With the sinks.
  int64_t warm_bytes = 0;
  int64_t overhead_bytes = 0;  // Page tables, statistics and slack.
  // The most working memory that a call may have needed, outside the budget.
  // The caches of a pool share it.
  int64_t scratch_bytes = 0;
  int64_t hot_windows = 0;
  int64_t warm_windows = 0;
  int64_t cold_windows = 0;
  int64_t demotions = 0;  // Moves to a warm rung.
  int64_t promotions = 0;
  int64_t promoted_bytes = 0;  // The warm pages that they replaced.
  // The exact pages in the backing store, which are outside the budget.
  int64_t backing_bytes = 0;
  int64_t backing_limit_bytes = 0;
  int64_t recalls = 0;             // Windows read back to be attended exactly.
  int64_t backing_read_bytes = 0;  // By recalls, promotions and demotions.
  int64_t backing_faults = 0;  // Exact pages lost to a failed write or read.
  // By the layer that has seen the fewest. If it is below tokens_seen between
  // steps, one has stopped half way, and truncating to this undoes it.
  int64_t whole_tokens = 0;
  // The warm windows that are only in the backing store, and the memory of the
  // index that finds them, which is outside the budget. It reaches its limit
  // when the store does.
  int64_t indexed_windows = 0;
  int64_t index_bytes = 0;
  int64_t index_limit_bytes = 0;
  // The budget keeps at least this many tokens hot. A longer sequence may lose
  // bits.
  int64_t lossless_tokens = 0;
};

// The positions [start, end) of one KV head: its sinks, a living window, or a
// run of deleted windows.
struct TierSpan {
  int64_t start = 0;
  int64_t end = 0;
  Tier tier = Tier::kHot;
  // Format names; empty if cold. A window in a backing store's index has "mean"
  // values, and no score or bytes.
  std::string key_type;
  std::string value_type;
  // The attention that a living window has drawn, summed over the queries so
  // far and the query heads of its group.
  float score = 0;
  int64_t bytes = 0;    // Of its pages.
  bool backed = false;  // The backing store has its exact page.
  int64_t recalls = 0;
};

// The kept tokens of one KV head, dequantized.
struct KeptRows {
  std::vector<int64_t> positions;  // Ascending.
  std::vector<float> keys;         // [positions, head_dim]
  std::vector<float> values;       // [positions, value_dim]
};

}  // namespace kvtide

#endif  // KVTIDE_CACHEMGR_STATS_H_
