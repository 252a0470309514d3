// What a back end is asked to attend, and what it reports.

#ifndef KVTIDE_KERNELS_ATTENTION_H_
#define KVTIDE_KERNELS_ATTENTION_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/page.h"
#include "kernels/tokens.h"

namespace kvtide::kernels {

// The constants of one layer.
struct AttentionSpec {
  // The first position that the query at `position` sees.
  int64_t FirstVisible(int64_t position) const {
    return sliding_window == 0
               ? 0
               : std::max<int64_t>(0, position - sliding_window + 1);
  }

  PageShape Shape(Role role, int64_t position, int tokens) const {
    return {role, tokens, role == Role::kKeys ? key_dim : value_dim, position,
            rope};
  }
  PageShape Shape(Role role, const WindowView& window) const {
    return Shape(role, window.position, window.tokens);
  }

  int key_dim = 0;
  int value_dim = 0;
  float scale = 1;
  float soft_cap = 0;          // 0 for none.
  int64_t sliding_window = 0;  // 0 for none.
  int sink_tokens = 0;         // Windows begin after these.
  int window_tokens = kPageTokens;
  const Rope* rope = nullptr;
};

// The attention that a window drew, summed over its tokens, the queries and the
// query heads. A query is *far* from a window if it comes two or more pages of
// kPageTokens later; nearer ones favour every window alike.
struct WindowMass {
  float mass = 0;        // Sum of p.
  float far_square = 0;  // Sum of p^2, over far queries.
};

inline constexpr int kFarPages = 2;
inline constexpr int kAgeBuckets = 16;

// What one call saw in one KV head. Sinks enter none of it.
struct HeadReport {
  std::vector<WindowMass> windows;  // One for each of HeadJob::windows.
  // By floor(log2(age in pages)): the far squares, and the number of
  // (query, window) pairs that they came from.
  std::array<double, kAgeBuckets> square_by_age{};
  std::array<double, kAgeBuckets> pairs_by_age{};
  // The squared norm of the scaled query: mean over heads, sum over tokens.
  double query_energy = 0;
};

// Causal attention of the query heads that share one KV head.
struct HeadJob {
  const AttentionSpec* spec = nullptr;
  Tokens queries;                      // [tokens, group, key_dim]
  MutableTokens output;                // [tokens, group, value_dim]
  std::span<const float> sink_logits;  // [group], or empty.
  int64_t position = 0;                // Of the first query.
  // By position, without overlap, and including the queries' own tokens.
  std::span<const WindowView> windows;
  HeadReport* report = nullptr;
};

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_ATTENTION_H_
