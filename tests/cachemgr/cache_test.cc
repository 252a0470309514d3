// What a cache keeps, and how it behaves over time.

#include "cachemgr/cache.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/caches.h"

namespace kvtide {
namespace {

using absl::StatusCode;
using test::Call;
using test::FailsWith;
using test::Feed;
using test::Fingerprint;
using test::IsOk;
using test::NewCache;
using test::SmallOptions;
using test::SpanAt;

class CacheTest : public ::testing::Test {
 protected:
  // One layer with one head, whose keys say which window they are in: channel w
  // is set in window w.
  static CacheOptions MarkedOptions(const std::string& policy, int tokens,
                                    int query_heads = 1) {
    return {
        .layers = {{.query_heads = query_heads, .kv_heads = 1, .head_dim = 64}},
        .budget = "100%",
        .max_tokens = tokens,
        .policy = policy};
  }

  // Adds tokens one by one. The last query head looks at window `target`.
  void FeedMarked(Cache& cache, int window_tokens, int tokens, int target) {
    const LayerOptions& layer = cache.options().layers[0];
    for (int i = 0; i < tokens; ++i) {
      const int64_t window =
          (cache.tokens_seen() - cache.options().sink_tokens.value_or(0)) /
          window_tokens;
      Call call = Call::Gaussian(layer, 1, random_);
      std::fill(call.keys.data.begin(), call.keys.data.end(), 0);
      std::fill(call.queries.data.begin(), call.queries.data.end(), 0);
      call.keys.data[std::clamp<int64_t>(window, 0, 63)] = 10;
      call.queries.Row(0, layer.query_heads - 1)[target] = 10;
      ASSERT_THAT(call.On(cache, 0), IsOk());
    }
  }

  test::Random random_{3};
};

TEST_F(CacheTest, CountsEveryTokenAndNeverPassesTheBudget) {
  for (const char* policy : {"adaptive", "recent"}) {
    Cache cache = NewCache(SmallOptions(policy, 128));
    Feed(cache, 300, 1, random_);
    EXPECT_EQ(cache.stats().tokens_seen, 300);
    EXPECT_EQ(cache.Read(1, 0)->positions.back(), 299);
    Feed(cache, 1000, 5, random_);
    Feed(cache, 500, 500, random_);
    const CacheStats stats = cache.stats();
    EXPECT_EQ(stats.budget_bytes, 128 * 2 * 2 * 256);
    EXPECT_LE(stats.peak_bytes, stats.budget_bytes);
    EXPECT_GT(stats.cold_windows, 0);
  }
}

TEST_F(CacheTest, SinksAndPinnedTokensStayExact) {
  for (const char* policy : {"adaptive", "qevict", "evict", "recent"}) {
    Cache cache = NewCache(SmallOptions(policy, 200));
    ASSERT_THAT(cache.Pin(0, 48), IsOk());
    Feed(cache, 48, 48, random_);
    const KeptRows before = cache.Read(0, 1).value();
    Feed(cache, 2000, 1, random_);
    const KeptRows after = cache.Read(0, 1).value();
    EXPECT_TRUE(
        std::equal(before.keys.begin(), before.keys.end(), after.keys.begin()));
    EXPECT_TRUE(std::equal(before.values.begin(), before.values.end(),
                           after.values.begin()));

    // What is listed as deleted is exactly what cannot be read.
    int64_t deleted = 0;
    const std::vector<TierSpan> spans = cache.Tiers(0, 1).value();
    for (const TierSpan& span : spans) {
      if (span.tier != Tier::kCold) continue;
      deleted += span.end - span.start;
      EXPECT_FALSE(std::binary_search(after.positions.begin(),
                                      after.positions.end(), span.start));
    }
    EXPECT_GT(deleted, 1000);
    EXPECT_EQ(deleted + std::ssize(after.positions), 2048);
  }
}

TEST_F(CacheTest, APinPromotesWhatIsWarmWithinTheBudget) {
  Cache cache = NewCache(SmallOptions("adaptive", 300));
  Feed(cache, 800, 100, random_);
  ASSERT_EQ(SpanAt(cache, 0, 0, 700).tier, Tier::kWarm);
  ASSERT_THAT(cache.Pin(690, 720), IsOk());
  EXPECT_EQ(SpanAt(cache, 0, 0, 700).tier, Tier::kHot);
  EXPECT_EQ(cache.stats().promotions, 2 * 4);
  EXPECT_LE(cache.stats().peak_bytes, cache.stats().budget_bytes);

  const std::string before = Fingerprint(cache);
  EXPECT_THAT(cache.Pin(800, 2000),
              FailsWith(StatusCode::kResourceExhausted, "pin fewer tokens"));
  EXPECT_EQ(Fingerprint(cache), before);
}

TEST_F(CacheTest, WithNoDeletionRunningOutIsAnErrorAtTheFirstLayer) {
  Cache cache = NewCache(SmallOptions("fixed", 200));
  absl::Status status;
  std::string before;
  while (status.ok()) {
    before = Fingerprint(cache);
    Call call = Call::Gaussian(cache.options().layers[0], 7, random_);
    status = call.On(cache, 0);
    ASSERT_TRUE(!status.ok() || call.On(cache, 1).ok());
  }
  EXPECT_THAT(status,
              FailsWith(StatusCode::kResourceExhausted, "never deletes"));
  EXPECT_EQ(Fingerprint(cache), before);
  EXPECT_GT(cache.stats().tokens_seen, 350);
  EXPECT_EQ(cache.stats().cold_windows, 0);
  EXPECT_LE(cache.stats().peak_bytes, cache.stats().budget_bytes);
}

TEST_F(CacheTest, BytesFollowKvHeadsAndOneQueryHeadIsEnoughToScore) {
  for (const auto [query_heads, kv_heads] :
       {std::array{8, 2}, {8, 1}, {14, 2}, {4, 4}}) {
    Cache cache =
        NewCache({.layers = {{query_heads, kv_heads, 64}}, .budget = "1GiB"});
    Feed(cache, 100, 100, random_);
    EXPECT_EQ(cache.stats().hot_bytes, 100 * kv_heads * 64 * 4);

    Cache marked =
        NewCache(MarkedOptions("adaptive", 1000, query_heads / kv_heads));
    FeedMarked(marked, 32, 200, 2);
    EXPECT_GT(SpanAt(marked, 0, 0, 4 + 64).score,
              SpanAt(marked, 0, 0, 4 + 96).score + 100);
  }
}

TEST_F(CacheTest, AWarmWindowIsFoundAgainAndPromotedByQEvict) {
  for (const std::string policy : {"qevict", "evict"}) {
    CacheOptions options = MarkedOptions(policy, 37 + 160);
    Cache cache = NewCache(options);
    FeedMarked(cache, 8, 5 + 8 * 30, 3);
    const int64_t position = 5 + 8 * 20;
    EXPECT_EQ(SpanAt(cache, 0, 0, 5 + 8 * 3).tier, Tier::kHot);
    EXPECT_EQ(SpanAt(cache, 0, 0, position).tier,
              policy == "qevict" ? Tier::kWarm : Tier::kCold);
    FeedMarked(cache, 8, 100, 20);
    const TierSpan span = SpanAt(cache, 0, 0, position);
    EXPECT_EQ(span.tier, policy == "qevict" ? Tier::kHot : Tier::kCold);
    EXPECT_NEAR(span.score, policy == "qevict" ? 100 : 0, 1);
    EXPECT_EQ(cache.stats().promotions > 0, policy == "qevict");
  }
}

TEST_F(CacheTest, AdaptiveFindsAWarmWindowAndThenKeepsIt) {
  Cache cache = NewCache(MarkedOptions("adaptive", 300));
  FeedMarked(cache, 32, 4 + 32 * 23, 3);
  const int64_t position = 4 + 32 * 20;
  ASSERT_EQ(SpanAt(cache, 0, 0, position).tier, Tier::kWarm);
  FeedMarked(cache, 32, 1000, 20);
  EXPECT_GT(cache.stats().cold_windows, 10);
  EXPECT_NEAR(SpanAt(cache, 0, 0, position).score, 1000, 10);
}

TEST_F(CacheTest, AThousandPromotionsAndDemotionsAddNoError) {
  CacheOptions options = MarkedOptions("qevict", 5 + 27);  // One hot slot.
  options.recent_tokens = 0;
  options.layers[0].rope_frequencies = {0.5, 0.01};
  Cache cache = NewCache(options);
  Call prompt = Call::Gaussian(cache.options().layers[0], 5 + 16, random_);
  for (int t = 5; t < 21; ++t) prompt.keys.Row(t, 0)[t < 13 ? 60 : 61] += 30;
  ASSERT_THAT(prompt.On(cache, 0), IsOk());

  std::vector<float> coded;  // The first window's keys, while it is warm.
  while (cache.stats().promotions < 1000) {
    const bool first_is_warm = SpanAt(cache, 0, 0, 5).tier == Tier::kWarm;
    if (first_is_warm) {
      const std::vector<float> keys = cache.Read(0, 0)->keys;
      if (coded.empty()) coded.assign(keys.begin(), keys.begin() + 13 * 64);
      ASSERT_TRUE(std::equal(coded.begin(), coded.end(), keys.begin()));
    }
    Call call = Call::Gaussian(cache.options().layers[0], 8, random_);
    for (int t = 0; t < 8; ++t)
      call.queries.Row(t, 0)[first_is_warm ? 60 : 61] = 10;
    ASSERT_THAT(call.On(cache, 0), IsOk());
    ASSERT_LT(cache.tokens_seen(), 30'000);
  }
  EXPECT_FALSE(coded.empty());
}

TEST_F(CacheTest, ResetLeavesNoTrace) {
  for (const char* policy :
       {"adaptive", "qevict", "evict", "recent", "fixed"}) {
    Cache cache = NewCache(SmallOptions(policy, 250));
    std::vector<std::vector<float>> outputs;
    for (const unsigned prompt : {1, 2, 1}) {
      test::Random random(prompt);
      outputs.push_back(Feed(cache, 400, 50, random));
      EXPECT_GT(cache.stats().warm_windows + cache.stats().cold_windows, 0);
      cache.Reset();
    }
    EXPECT_TRUE(outputs[0] == outputs[2]);
    EXPECT_EQ(cache.pool().held_bytes(), 0);
  }
}

TEST_F(CacheTest, RejectedDraftsAreGone) {
  Cache cache = NewCache(SmallOptions("adaptive", 128));
  Feed(cache, 4 + 32 * 9 - 2, 30, random_);
  Feed(cache, 5, 5, random_);
  ASSERT_THAT(cache.Truncate(4 + 32 * 9 - 1), IsOk());
  EXPECT_EQ(cache.Read(1, 1)->positions.back(), 4 + 32 * 9 - 2);

  const std::string before = Fingerprint(cache);
  EXPECT_THAT(cache.Truncate(400),
              FailsWith(StatusCode::kInvalidArgument, "from 0 to 291"));
  EXPECT_EQ(Fingerprint(cache), before);
}

TEST_F(CacheTest, NothingIsLostUntilTheNextWindowWouldPassTheBudget) {
  CacheOptions options = SmallOptions("adaptive", 2000);
  Cache cache = NewCache(options);
  while (cache.stats().warm_windows + cache.stats().cold_windows == 0)
    Feed(cache, 1, 1, random_);
  // The sinks and 61 windows fit: 62 would be 1,988 tokens before bookkeeping.
  EXPECT_EQ(cache.stats().tokens_seen, 4 + 61 * 32 + 1);
}

TEST_F(CacheTest, AnUnpinnedSpanMayBeDemotedAgain) {
  for (const char* policy : {"adaptive", "recent", "fixed"}) {
    Cache cache = NewCache(SmallOptions(policy, 400));
    ASSERT_THAT(cache.Pin(4, 100), IsOk());
    Feed(cache, 300, 100, random_);
    ASSERT_THAT(cache.Unpin(40, 41), IsOk());
    Feed(cache, 400, 100, random_);
    EXPECT_EQ(SpanAt(cache, 0, 0, 10).tier, Tier::kHot);
    EXPECT_NE(SpanAt(cache, 0, 0, 60).tier, Tier::kHot) << policy;
    EXPECT_EQ(SpanAt(cache, 0, 0, 70).tier, Tier::kHot);
  }
}

TEST_F(CacheTest, ALowerBudgetHoldsAtOnceAndAHigherOneIsUsed) {
  for (const std::string policy : {"adaptive", "recent", "qevict", "evict"}) {
    const Pool pool = test::NewPool({.extent_bytes = 16 << 10});
    Cache cache = Cache::Create(SmallOptions(policy, 800), pool).value();
    Feed(cache, 700, 350, random_);
    const int64_t limit = (policy.ends_with("evict") ? 250 : 200) << 10;
    ASSERT_THAT(cache.SetBudget("25%"), IsOk());
    EXPECT_EQ(cache.stats().budget_bytes, 200 << 10);
    EXPECT_LE(cache.stats().peak_bytes, limit) << policy;
    EXPECT_LE(pool.held_bytes(), limit + (16 << 10)) << policy;
    EXPECT_EQ(ReadSnapshotHeader(cache.Save().value())->options.budget, "25%");

    ASSERT_THAT(cache.SetBudget("8MiB"), IsOk());
    const int64_t cold = cache.stats().cold_windows;
    Feed(cache, 500, 250, random_);
    EXPECT_EQ(cache.stats().cold_windows, cold);
    EXPECT_GT(cache.stats().used_bytes, 500 << 10);
  }
}

TEST_F(CacheTest, ABudgetThatCannotHoldIsRefused) {
  Cache cache = NewCache(SmallOptions("fixed", 800));
  Feed(cache, 700, 350, random_);
  const std::string before = Fingerprint(cache);
  EXPECT_THAT(cache.SetBudget("lots"),
              FailsWith(StatusCode::kInvalidArgument, "budget is \"lots\""));
  EXPECT_THAT(cache.SetBudget("1KiB"),
              FailsWith(StatusCode::kOutOfRange, "minimum"));
  EXPECT_THAT(
      cache.SetBudget("150KiB"),
      FailsWith(StatusCode::kResourceExhausted, "give a larger budget"));
  EXPECT_EQ(Fingerprint(cache), before);
  EXPECT_EQ(cache.options().budget, "100%");
}

TEST_F(CacheTest, DecodingRoutesOnceAWindowAndWastesLittle) {
  CacheOptions options = {.budget = "10%", .max_tokens = 4096};
  options.layers.assign(6, {.query_heads = 2, .kv_heads = 2, .head_dim = 64});
  Cache cache = NewCache(options);
  Feed(cache, 1500, 500, random_);
  Feed(cache, 64, 1, random_);
  int routings = 0;
  for (int token = 0; token < 320; ++token) {
    for (int l = 0; l < 6; ++l) {
      const CacheStats before = cache.stats();
      ASSERT_THAT(
          Call::Gaussian(cache.options().layers[l], 1, random_).On(cache, l),
          IsOk());
      routings += cache.stats().demotions > before.demotions ? 1 : 0;
    }
  }
  EXPECT_EQ(routings, 10);
  const CacheStats stats = cache.stats();
  EXPECT_GT(stats.hot_bytes + stats.warm_bytes,
            0.93 * static_cast<double>(stats.budget_bytes));
}

TEST_F(CacheTest, ASlidingLayerStopsGrowing) {
  Cache cache = NewCache({.layers = {{.query_heads = 1,
                                      .kv_heads = 1,
                                      .head_dim = 64,
                                      .sliding_window = 50}},
                          .budget = "1GiB"});
  Feed(cache, 3000, 1000, random_);
  EXPECT_LE(cache.stats().hot_windows, 4);
  EXPECT_LT(cache.stats().peak_bytes, 64 << 10);
}

TEST_F(CacheTest, ALearnedSinkIsCountedOnce) {
  Cache cache = NewCache({.layers = {{.query_heads = 1,
                                      .kv_heads = 1,
                                      .head_dim = 64,
                                      .sink_logits = {0}}},
                          .budget = "1MiB",
                          .sink_tokens = 1});
  // One key is a sink token, one is stored in a window, and one is fresh.
  Call call = {{1, 1, 64}, {1, 1, 64}, {1, 1, 64}, {1, 1, 64}};
  for (int t = 0; t < 3; ++t) {
    for (int c = 0; c < 64; ++c) call.values.data[c] = c % 3 == t ? 1 : 0;
    ASSERT_THAT(call.On(cache, 0), IsOk());
  }
  EXPECT_THAT(call.output.data, ::testing::Each(::testing::FloatEq(0.25)));
}

TEST_F(CacheTest, AHugeValueStaysFiniteInBf16AndIsRefusedInF16) {
  for (const char* policy : {"adaptive", "qevict", "fixed"}) {
    CacheOptions options = SmallOptions(policy, 200);
    Cache f16 = NewCache(options);
    options.hot_dtype = DType::kBF16;
    Cache cache = NewCache(options);
    Call call = Call::Gaussian(cache.options().layers[0], 300, random_);
    call.keys.Row(40, 0)[3] = call.values.Row(90, 1)[5] = -131072;
    absl::Status refusal = call.On(f16, 0);
    refusal.Update(f16.Tiers(0, 0).status());  // A device tells later.
    EXPECT_THAT(refusal, FailsWith(StatusCode::kInvalidArgument,
                                   "set hot_dtype to bf16"));
    ASSERT_THAT(call.On(cache, 0), IsOk());
    for (const float x : Feed(cache, 60, 1, random_))
      ASSERT_TRUE(std::isfinite(x));
    EXPECT_GT(cache.stats().warm_windows, 0);
  }
}

TEST_F(CacheTest, ALongerPromptHasTheSamePeakAndScratch) {
  Cache cache =
      NewCache({.layers = {{.query_heads = 1, .kv_heads = 1, .head_dim = 64}},
                .budget = "96KiB"});
  Feed(cache, 8 << 10, 512, random_);
  const CacheStats shorter = cache.stats();
  Feed(cache, 24 << 10, 512, random_);
  const CacheStats longer = cache.stats();
  EXPECT_LE(longer.peak_bytes, longer.budget_bytes);
  EXPECT_NEAR(longer.peak_bytes, shorter.peak_bytes, 0.05 * shorter.peak_bytes);
  EXPECT_NEAR(longer.scratch_bytes, shorter.scratch_bytes,
              0.05 * shorter.scratch_bytes);
}

}  // namespace
}  // namespace kvtide
