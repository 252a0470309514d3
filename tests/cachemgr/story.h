// A head whose keys say which window they are in, for the backing store's
// tests.

#ifndef KVTIDE_TESTS_CACHEMGR_STORY_H_
#define KVTIDE_TESTS_CACHEMGR_STORY_H_

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <string>
#include <vector>

#include "tests/support/caches.h"

namespace kvtide::test {

inline constexpr int kDim = 64;
inline constexpr int kSinks = 4;
inline constexpr int kPageBytes = 32 * kDim * 2 * sizeof(float);

inline int64_t StartOf(int window) { return kSinks + 32 * window; }

inline CacheOptions OneHead(const std::string& budget,
                            const std::string& backing = kMemoryBacking) {
  return {.layers = {{.query_heads = 1, .kv_heads = 1, .head_dim = kDim}},
          .budget = budget,
          .hot_dtype = DType::kF32,
          .backing = backing};
}

inline CacheOptions AllCoarse(const std::string& backing = kMemoryBacking) {
  CacheOptions options = OneHead("1MiB", backing);
  options.policy = "fixed";
  options.kv_types = "tide2";
  return options;
}

// Plays noisy keys that say which window they are in, and remembers them.
class Story {
 public:
  // Adds tokens whose queries look at window `target`. Gives the error of the
  // last output against attention over every token as it was given.
  double Tell(Cache& cache, int tokens, int chunk, int target) {
    const LayerOptions& layer = cache.options().layers[0];
    double error = 0;
    for (; tokens > 0; tokens -= chunk) {
      Call call = Call::Gaussian(layer, std::min(tokens, chunk), random_);
      for (int t = 0; t < call.keys.tokens; ++t) {
        const int64_t position = std::ssize(rows_.positions);
        if (position >= kSinks) {
          call.keys.Row(t, 0)[(position - kSinks) / 32 % kDim] += 16;
        }
        for (float& q : call.queries.Row(t, 0)) q *= 0.5F;
        call.queries.Row(t, 0)[target] = 8;
        rows_.positions.push_back(position);
      }
      std::ranges::copy(call.keys.data, std::back_inserter(rows_.keys));
      std::ranges::copy(call.values.data, std::back_inserter(rows_.values));
      EXPECT_THAT(call.On(cache, 0), IsOk());
      const int64_t last = call.keys.tokens - 1;
      error = RelativeError(call.output.Row(last, 0),
                            DenseAttention(layer, 0, call.queries.Row(last, 0),
                                           rows_.positions.back(), rows_)
                                .output);
    }
    return error;
  }

  // Whether the cache holds the window just as it was given.
  bool IsExact(const Cache& cache, int window) const {
    const KeptRows kept = cache.Read(0, 0).value();
    const auto row = std::ranges::find(kept.positions, StartOf(window));
    const auto same = [&](const auto& ours, const auto& given) {
      return std::equal(given.begin() + StartOf(window) * kDim,
                        given.begin() + StartOf(window + 1) * kDim,
                        ours.begin() + (row - kept.positions.begin()) * kDim);
    };
    return row != kept.positions.end() && same(kept.keys, rows_.keys) &&
           same(kept.values, rows_.values);
  }

  // In rows that lack no token.
  void MakeExact(int window, KeptRows& rows) const {
    const int64_t first = StartOf(window) * kDim;
    std::copy_n(&rows_.keys[first], 32 * kDim, &rows.keys[first]);
    std::copy_n(&rows_.values[first], 32 * kDim, &rows.values[first]);
  }

 private:
  Random random_{1};
  KeptRows rows_;
};

inline void ExpectConsistent(const Cache& cache) {
  const CacheStats stats = cache.stats();
  const std::vector<TierSpan> spans = cache.Tiers(0, 0).value();
  EXPECT_EQ(stats.backing_bytes,
            kPageBytes * std::ranges::count(spans, true, &TierSpan::backed));
  EXPECT_LE(stats.backing_bytes, stats.backing_limit_bytes);
  EXPECT_LE(stats.index_bytes, stats.index_limit_bytes);
  EXPECT_LE(stats.peak_bytes, stats.budget_bytes);
}

}  // namespace kvtide::test

#endif  // KVTIDE_TESTS_CACHEMGR_STORY_H_
