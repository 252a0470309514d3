// What a back end is asked to attend, and what it reports.

#ifndef KVTIDE_KERNELS_ATTENTION_H_
#define KVTIDE_KERNELS_ATTENTION_H_

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "kernels/page.h"
#include "kernels/tokens.h"

namespace kvtide::kernels {

// The constants of one layer.
struct AttentionSpec {
  // The first position that the query at `position` sees.
  constexpr int64_t FirstVisible(int64_t position) const {
    // Positions fit 32 bits, which a GPU divides in fewer registers.
    if (attention_chunk > 0)
      return position - static_cast<uint32_t>(position) % attention_chunk;
    return sliding_window == 0
               ? 0
               : std::max<int64_t>(0, position - sliding_window + 1);
  }
  // The first query after `position` that no longer sees it.
  constexpr int64_t SeenUntil(int64_t position) const {
    if (reach() == 0) return INT32_MAX;
    return (attention_chunk > 0 ? FirstVisible(position) : position) + reach();
  }
  // The most tokens that a query sees; 0 for all.
  constexpr int64_t reach() const {
    return attention_chunk > 0 ? attention_chunk : sliding_window;
  }

  constexpr int dim(Role role) const {
    return role == Role::kKeys ? key_dim : value_dim;
  }
  // The first of a query's channels that meet the keys, or a latent's values.
  constexpr int FirstQueryChannel(Role role) const {
    return latent && role == Role::kKeys ? value_dim : 0;
  }
  constexpr int query_dim() const {
    return FirstQueryChannel(Role::kKeys) + key_dim;
  }

  // Counts pages from the first window; sinks are in page -1.
  constexpr int64_t PageOf(int64_t position) const {
    return position < sink_tokens ? -1 : (position - sink_tokens) / kPageTokens;
  }

  PageShape Shape(Role role, int64_t position, int tokens) const {
    return {role, tokens, dim(role), position, rope, nvm};
  }
  PageShape Shape(Role role, const WindowView& window) const {
    return Shape(role, window.position, window.tokens);
  }

  int key_dim = 0;
  int value_dim = 0;
  float scale = 1;
  float soft_cap = 0;          // 0 for none.
  int64_t sliding_window = 0;  // 0 for none.
  int attention_chunk = 0;     // Likewise.
  bool latent = false;         // Whether values enter the logits too.
  int sink_tokens = 0;         // Windows begin after these.
  int window_tokens = kPageTokens;
  const Rope* rope = nullptr;
  const Nvm* nvm = nullptr;
};

// The maximum of an empty softmax. It is finite, so that two empty states merge
// into an empty state and not into NaN.
inline constexpr float kNoLogit = std::numeric_limits<float>::lowest();

// Sums of exp(logit - max) and of its square, for one window and one query.
struct WindowSums {
  float max;
  float sum;
  float square;
};

// The attention that a window drew, summed over its tokens, the queries and the
// query heads. A query is *far* from a window if it comes two or more pages of
// kPageTokens later; nearer ones favour every window alike.
struct WindowMass {
  float mass = 0;        // Sum of p.
  float far_square = 0;  // Sum of p^2, over far queries.
  float peak = 0;        // The most that any one query head gave it.
};

// Whether each of so many queries gave a window most of a head's attention.
constexpr bool IsMostOfAHead(const WindowMass& drawn, int64_t queries) {
  return drawn.peak > 0.5F && drawn.mass / static_cast<float>(queries) > 0.5F;
}

// The moments of a window that has become full.
struct WindowMoments {
  float key_variance = 0;  // About the window's mean key; mean over channels.
  float value_energy = 0;  // Mean of v^2.
};

inline constexpr int kFarPages = 2;
inline constexpr int kAgeBuckets = 16;

// A token's *look-up* is its sum of p^2, over the query heads of a KV head and
// the windows this many pages or more behind it. The first window draws
// attention as sinks do, and is left out.
inline constexpr int kLookupPages = 8;

constexpr bool IsLookup(int64_t query_page, int64_t page) {
  return page > 0 && query_page - page >= kLookupPages;
}

// floor(log2(age in pages)), up to the last bucket.
constexpr int AgeBucket(int64_t age) {
  int bucket = 0;
  while (bucket + 1 < kAgeBuckets && (age >>= 1) > 0) ++bucket;
  return bucket;
}

inline constexpr int kInputs = 3;  // Queries, keys and values.

// Of two numbers that have no sign. NaN is the largest of all.
constexpr float LargerMagnitude(float a, float b) {
  return std::bit_cast<uint32_t>(a) > std::bit_cast<uint32_t>(b) ? a : b;
}

struct HeadTotals {
  // By AgeBucket: the far squares, and the number of (query, window) pairs that
  // they came from.
  std::array<double, kAgeBuckets> square_by_age{};
  std::array<double, kAgeBuckets> pairs_by_age{};
  // The squared norm of the scaled query: mean over heads, sum over tokens.
  // The part that meets a latent is apart.
  double query_energy = 0;
  double latent_energy = 0;
  double lookup_fourth = 0;  // The sum of the tokens' look-ups, each ^ 4.
};

// What attention saw in one KV head. Sinks enter none of its sums.
struct HeadReport {
  // At least one for each of the job's that was not tallied in place.
  std::vector<WindowMass> windows;
  // Where each of those lies. It may be kUnseen if no query could see it.
  std::vector<int32_t> positions;
  HeadTotals totals;
};

inline constexpr int32_t kUnseen = -1;

// The windows of a job: by position, without overlap, and including the
// queries' own tokens. Kernels look them up as they go, as in a block table, so
// nothing that grows with the context is built for a step. Thread-safe.
class WindowList {
 public:
  virtual ~WindowList() = default;

  virtual int size() const = 0;
  // Fills `views` with the windows from `first` on.
  virtual void View(int first, std::span<WindowView> views) const = 0;

  // So many of the first windows can take a single token's masses in place. The
  // report may then leave those out.
  virtual int tallied() const { return 0; }
  virtual void Tally(int /*first*/,
                     std::span<const WindowMass> /*masses*/) const {}

  WindowView operator[](int index) const {
    WindowView view;
    View(index, {&view, 1});
    return view;
  }

  // The first window that fails `test`, which holds for all before it.
  template <typename Test>
  int PartitionPoint(Test test) const {
    int low = 0;
    int high = size();
    // The ends are the usual answers.
    if (!test((*this)[low])) return low;
    if (test((*this)[high - 1])) return high;
    while (low < high) {
      const int middle = (low + high) / 2;
      test((*this)[middle]) ? low = middle + 1 : high = middle;
    }
    return low;
  }
};

// Consecutive windows of a WindowList.
struct WindowRun {
  int first = 0;
  int count = 0;
};

class Recaller;

// Causal attention of the query heads that share one KV head.
struct HeadJob {
  // The queries from `first_token` to the end of its page, which are all
  // equally far from any window.
  int64_t TokensInPage(int64_t first_token) const {
    const int64_t first = position + first_token;
    const int64_t end =
        spec->sink_tokens + (spec->PageOf(first) + 1) * kPageTokens;
    return std::min(queries.tokens - first_token, end - first);
  }

  // The windows that any of those queries can see.
  WindowRun Visible(int64_t first_token, int64_t tokens) const {
    const int64_t oldest = spec->FirstVisible(position + first_token);
    const int64_t end = position + first_token + tokens;
    const int first = windows->PartitionPoint(
        [&](const WindowView& w) { return w.position + w.tokens <= oldest; });
    const int last = windows->PartitionPoint(
        [&](const WindowView& w) { return w.position < end; });
    return {first, last - first};
  }

  const AttentionSpec* spec = nullptr;
  Tokens queries;                      // [tokens, group, query_dim]
  MutableTokens output;                // [tokens, group, value_dim]
  std::span<const float> sink_logits;  // [group], or empty.
  int64_t position = 0;                // Of the first query.
  const WindowList* windows = nullptr;
  HeadReport* report = nullptr;
  Recaller* recaller = nullptr;
};

// How a back end attends if the pages are in the host's memory. Thread-safe.
class HostAttention {
 public:
  virtual ~HostAttention() = default;

  // The outputs and the reports are whole when it returns.
  virtual void Attend(std::span<const HeadJob> jobs) = 0;
};

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_ATTENTION_H_
