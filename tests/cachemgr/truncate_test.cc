// Going back: to any length, and out of a step that stopped half way.

#include <algorithm>
#include <string>
#include <vector>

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

// The outputs of a few more steps, which are the same tokens every time.
std::vector<float> GoOn(Cache& cache) {
  test::Random random(7);
  std::vector<float> outputs = Feed(cache, 2, 1, random);
  std::ranges::copy(Feed(cache, 40, 40, random), std::back_inserter(outputs));
  return outputs;
}

// The first `tokens` of one text, in one chunk.
Cache Reading(const CacheOptions& options, int64_t tokens) {
  Cache cache = NewCache(options);
  test::Random random(1);
  for (int l = 0; l < 2; ++l) {
    Call call = Call::Gaussian(cache.options().layers[l], 300, random);
    for (test::Rows* rows :
         {&call.queries, &call.keys, &call.values, &call.output})
      rows->tokens = tokens;
    EXPECT_THAT(call.On(cache, l), IsOk());
  }
  return cache;
}

TEST(Truncation, WithAnAmpleBudgetGivesTheBitsOfARunThatNeverWentFurther) {
  for (const std::string policy :
       {"adaptive", "qevict", "evict", "recent", "fixed"}) {
    CacheOptions options = SmallOptions(policy, 10'000);
    options.layers[1].sliding_window = 50;
    options.rewind_tokens = 300;
    // It codes whatever the budget, so only a backing store has the bits.
    if (policy == "fixed") options.backing = kMemoryBacking;
    const Cache whole = Reading(options, 300);
    for (const int tokens : {0, 2, 4, 5, 36, 37, 67, 68, 150, 299}) {
      Cache rewound = whole.Fork().value();
      ASSERT_THAT(rewound.Truncate(tokens), IsOk());
      Cache direct = Reading(options, tokens);
      EXPECT_TRUE(GoOn(rewound) == GoOn(direct)) << policy << " " << tokens;
    }
  }
}

TEST(Truncation, WhatWasDisplacedStaysDisplaced) {
  Cache cache = NewCache(SmallOptions("recent", 128));
  test::Random random(1);
  Feed(cache, 600, 100, random);
  ASSERT_THAT(cache.Truncate(110), IsOk());
  EXPECT_EQ(cache.stats().tokens_seen, 110);
  EXPECT_THAT(cache.Read(0, 0)->positions, ::testing::ElementsAre(0, 1, 2, 3));
  Feed(cache, 2, 1, random);
  EXPECT_THAT(cache.Read(0, 0)->positions,
              ::testing::ElementsAre(0, 1, 2, 3, 110, 111));
  EXPECT_EQ(SpanAt(cache, 0, 0, 109).tier, Tier::kCold);
}

TEST(Truncation, AWindowThatLacksItsFirstTokensCanBeCoded) {
  Cache cache = NewCache(SmallOptions("adaptive", 100));
  test::Random random(1);
  Feed(cache, 1500, 500, random);
  const std::vector<TierSpan> spans = cache.Tiers(0, 0).value();
  const int64_t cut =
      std::ranges::find(spans, Tier::kCold, &TierSpan::tier)->start + 9;
  ASSERT_THAT(cache.Truncate(cut), IsOk());
  Feed(cache, 30, 30, random);
  const KeptRows before = cache.Read(0, 0).value();
  while (SpanAt(cache, 0, 0, cut).tier == Tier::kHot) Feed(cache, 8, 8, random);
  const TierSpan span = SpanAt(cache, 0, 0, cut);
  EXPECT_EQ(span.tier, Tier::kWarm);
  EXPECT_EQ(std::pair(span.start, span.end), std::pair(cut, cut + 23));
  const auto keys = [&](const KeptRows& rows) {
    const auto row =
        std::ranges::find(rows.positions, cut) - rows.positions.begin();
    return std::span(rows.keys).subspan(row * 64, 23 * 64);
  };
  EXPECT_LT(test::RelativeError(keys(*cache.Read(0, 0)), keys(before)), 0.4);
}

TEST(Truncation, AHalfStepIsNoticedInASnapshotAndCanBeUndone) {
  CacheOptions options = SmallOptions("adaptive", 10'000);
  options.layers[0].sliding_window = 50;
  Cache cache = Reading(options, 300);
  Cache expected = cache.Fork().value();
  test::Random random(2);
  ASSERT_THAT(
      Call::Gaussian(cache.options().layers[0], 200, random).On(cache, 0),
      IsOk());
  EXPECT_EQ(cache.stats().tokens_seen, 500);
  EXPECT_EQ(cache.stats().whole_tokens, 300);
  ::testing::internal::CaptureStderr();
  cache = Cache::Load(cache.Save().value(), cache.pool()).value();
  EXPECT_THAT(::testing::internal::GetCapturedStderr(),
              ::testing::HasSubstr("500 tokens, and others 300"));
  ASSERT_THAT(cache.Truncate(300), IsOk());
  EXPECT_TRUE(GoOn(cache) == GoOn(expected));
}

TEST(Truncation, ASlidingLayerRefusesToGoBackToWhatItHasDropped) {
  CacheOptions options = SmallOptions("adaptive", 10'000);
  options.layers[1].sliding_window = 50;
  Cache cache = Reading(options, 300);
  const std::string before = Fingerprint(cache);
  EXPECT_THAT(cache.Truncate(244),
              FailsWith(StatusCode::kOutOfRange, "reaches back to 245"));
  EXPECT_EQ(Fingerprint(cache), before);
  ASSERT_THAT(cache.Truncate(245), IsOk());
  Cache direct = Reading(options, 245);
  EXPECT_LT(test::RelativeError(GoOn(cache), GoOn(direct)), 1e-6);
  EXPECT_THAT(cache.Truncate(0), IsOk());
}

TEST(Truncation, ALayerThatRanFarAheadCannotGoBackToWhatItDropped) {
  for (const char* policy : {"adaptive", "fixed"}) {
    CacheOptions options = SmallOptions(policy, 10'000);
    options.layers[0].sliding_window = options.layers[1].sliding_window = 64;
    Cache cache = Reading(options, 100);
    test::Random random(1);
    const auto grow = [&](int layer, int tokens) {
      return Call::Gaussian(cache.options().layers[layer], tokens, random)
          .On(cache, layer);
    };
    ASSERT_THAT(grow(0, 900), IsOk());
    ASSERT_THAT(grow(1, 400), IsOk());
    EXPECT_THAT(cache.Truncate(500),
                FailsWith(StatusCode::kOutOfRange, "layer 0"));
    ASSERT_THAT(grow(1, 2000), IsOk());  // It overtakes.
    EXPECT_LE(cache.stats().hot_windows + cache.stats().warm_windows,
              2 * 2 * 4);
  }
}

TEST(Truncation, IsRefusedIfPinsWouldComeAgainThatCannotFit) {
  Cache cache = NewCache(SmallOptions("recent", 128));
  test::Random random(1);
  Feed(cache, 600, 100, random);
  ASSERT_THAT(cache.Pin(100, 400), IsOk());  // All of it is cold.
  EXPECT_THAT(cache.Truncate(50),
              FailsWith(StatusCode::kResourceExhausted, "unpin"));
  ASSERT_THAT(cache.Unpin(100, 400), IsOk());
  EXPECT_THAT(cache.Truncate(50), IsOk());
}

}  // namespace
}  // namespace kvtide
