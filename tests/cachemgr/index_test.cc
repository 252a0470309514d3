// Windows that have left memory for a backing store and its index.

#include <cstdint>
#include <string>
#include <vector>

#include "tests/cachemgr/story.h"

namespace kvtide::test {
namespace {

constexpr int kWindows = 60;

class Index : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!OnCpu()) GTEST_SKIP() << "a GPU keeps no index";
    story_.Tell(cache_, 32 * kWindows, 100, 3);
    ASSERT_TRUE(IsIndexed(20));
  }

  bool IsIndexed(int window) const {
    return SpanAt(cache_, 0, 0, StartOf(window)).value_type == "mean";
  }

  Cache cache_ = NewCache(OneHead("104KiB"));
  Story story_;
};

TEST_F(Index, NothingIsDeletedAndItsBytesAreTold) {
  const CacheStats stats = cache_.stats();
  EXPECT_EQ(stats.cold_windows, 0);
  EXPECT_GT(stats.indexed_windows, kWindows / 2);
  EXPECT_EQ(stats.hot_windows + stats.warm_windows, kWindows);
  // Keys of 2 bits with their scales and mean, a mean value, and an entry.
  EXPECT_EQ(stats.index_bytes, stats.indexed_windows * (512 + 132 + 128 + 96));
  ExpectConsistent(cache_);
}

TEST_F(Index, EveryWindowIsFoundAndAttendedExactlyInAStepOfAnyLength) {
  for (int window = 0; window < kWindows - 4; window += 5) {
    for (const int tokens : {1, 7, 100}) {
      Cache fork = cache_.Fork().value();
      EXPECT_LT(Story(story_).Tell(fork, tokens, tokens, window), 1e-3);
    }
  }
}

TEST_F(Index, AWindowInSteadyDemandComesBackHot) {
  story_.Tell(cache_, 100, 4, 20);
  EXPECT_EQ(SpanAt(cache_, 0, 0, StartOf(20)).tier, Tier::kHot);
  EXPECT_TRUE(story_.IsExact(cache_, 20));
  ExpectConsistent(cache_);
}

TEST_F(Index, APinBringsItBackOrIsRefusedWhole) {
  const std::string before = Fingerprint(cache_);
  EXPECT_THAT(cache_.Pin(StartOf(20), StartOf(30)),
              FailsWith(absl::StatusCode::kResourceExhausted, "this pin"));
  EXPECT_EQ(Fingerprint(cache_), before);
  ASSERT_THAT(cache_.Pin(StartOf(20), StartOf(21)), IsOk());
  EXPECT_TRUE(story_.IsExact(cache_, 20));
  ExpectConsistent(cache_);
}

TEST_F(Index, TruncationBringsBackTheRecentTokensAndDropsTheRest) {
  ASSERT_THAT(cache_.Truncate(StartOf(21) + 5), IsOk());
  EXPECT_TRUE(story_.IsExact(cache_, 20));
  EXPECT_EQ(cache_.Read(0, 0)->positions.size(), StartOf(21) + 5);
  EXPECT_LE(cache_.stats().backing_bytes, 21 * kPageBytes);
  ExpectConsistent(cache_);
}

// Only the recalled windows are attended again, and their coarse part is taken
// out of the sum.
TEST_F(Index, RecallingAFewOfManyGivesWhatAttendingThemAllWould) {
  const LayerOptions& layer = cache_.options().layers[0];
  for (const int tokens : {1, 4}) {
    Cache fork = cache_.Fork().value();
    Random random(5);
    Call call = Call::Gaussian(layer, 1, random);
    for (float& q : call.queries.data) q *= 0.05F;
    for (int i = 0; i < tokens; ++i) call.queries.data[20 + 7 * i] = 1.5F;
    ASSERT_THAT(call.On(fork, 0), IsOk());
    KeptRows rows = cache_.Read(0, 0).value();
    int recalled = 0;
    for (int w = 0; w < kWindows; ++w) {
      if (SpanAt(fork, 0, 0, StartOf(w)).recalls ==
          SpanAt(cache_, 0, 0, StartOf(w)).recalls)
        continue;
      story_.MakeExact(w, rows);
      ++recalled;
    }
    EXPECT_GE(recalled, tokens);
    const auto attend = [&](const KeptRows& over) {
      return DenseAttention(layer, 0, call.queries.data, 32 * kWindows, over)
          .output;
    };
    EXPECT_LT(RelativeError(call.output.data, attend(rows)),
              RelativeError(call.output.data, attend(*cache_.Read(0, 0))) / 3);
  }
}

}  // namespace
}  // namespace kvtide::test
