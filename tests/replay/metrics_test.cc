// Each metric on a case small enough to work out by hand.

#include "replay/metrics.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <string>
#include <vector>

#include "replay/statistics.h"

namespace kvtide::replay {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Optional;

// A letter for each window: h, w or c. The last window is the recent one.
TierMap Map(const std::string& tiers, int sinks = 5, int window_tokens = 2) {
  TierMap map = {.tokens = sinks + std::ssize(tiers) * window_tokens,
                 .sink_tokens = sinks,
                 .window_tokens = window_tokens,
                 .older_windows = std::ssize(tiers) - 1};
  for (const char letter : tiers) {
    map.windows.push_back({static_cast<Tier>(std::string("hwc").find(letter))});
  }
  return map;
}

auto Is(double value) { return Optional(DoubleNear(value, 1e-6)); }

TEST(MissedMassTest, IsTheDeletedShareOfWhatExisted) {
  // Five sinks; windows with 3, 7, 1 and 9; then two tokens yet to come.
  const std::vector<float> future = {50, 50, 50, 50, 50, 1,  2, 3,
                                     4,  1,  0,  4,  5,  99, 99};
  EXPECT_THAT(MissedMass(Map("wchh"), future), Is(7.0 / 20));
  EXPECT_THAT(MissedMass(Map("cchh"), future), Is(10.0 / 20));
  EXPECT_THAT(MissedMass(Map("wwwh"), future), Is(0));
  EXPECT_THAT(LeastMissedMass(Map("wchh"), future), Is(1.0 / 20));
  EXPECT_THAT(LeastMissedMass(Map("cchh"), future), Is(4.0 / 20));
}

TEST(MissedMassTest, LeavesOutPositionsZeroToFourWhateverTheSinks) {
  const std::vector<float> future = {9, 9, 9, 9, 9, 1, 1, 2};
  EXPECT_THAT(MissedMass(Map("ch", 4), future), Is(1.0 / 4));
  EXPECT_EQ(MissedMass(Map("ch", 0), future), std::nullopt);
}

TEST(ChurnTest, ComparesTheOlderKeptWindows) {
  // {0, 1, 3} and {0, 3, 4}: two of four are shared. Tiers do not matter.
  EXPECT_DOUBLE_EQ(Churn(Map("hwchh"), Map("wcchhh")), 0.5);
  EXPECT_DOUBLE_EQ(Churn(Map("hwh"), Map("whh")), 0);
  EXPECT_DOUBLE_EQ(Churn(Map("ch"), Map("cch")), 0);
  EXPECT_DOUBLE_EQ(Churn(Map("hh"), Map("chh")), 1);
}

TEST(ScoreAgreementTest, IsTheCosineOverWarmWindows) {
  TierMap map = Map("whwh");
  map.windows[0].score = 3;
  map.windows[1].score = 100;
  map.windows[2].score = 4;
  const std::vector<float> exact = {0, 0, 0, 0, 0, 1, 3, 7, 7, 2, 1, 7, 7};
  EXPECT_THAT(ScoreAgreement(map, exact), Is((3 * 4 + 4 * 3) / 25.0));
  EXPECT_EQ(ScoreAgreement(Map("hch"), exact), std::nullopt);
}

TEST(EpisodesTest, CountsRunsOfFourAndTheirRescues) {
  // Down the columns: rescued, and then eligible again; back too soon, twice;
  // deleted for good; always hot.
  Episodes episodes;
  for (const char* tiers : {"wwwhh", "wwwhh", "wwchh", "whchh", "wwchh",
                            "hwchh", "wwchh", "whchh", "whchh", "whchh"}) {
    episodes.Observe(Map(tiers));
  }
  EXPECT_EQ(episodes.eligible(), 3);
  EXPECT_EQ(episodes.rescued(), 1);
}

TEST(EpisodesTest, ARecallIsARescue) {
  Episodes episodes;
  for (const int recalls : {0, 0, 0, 0, 2, 2, 2, 2, 2}) {
    TierMap map = Map("whh");
    map.windows[0].recalls = recalls;
    episodes.Observe(map);
  }
  EXPECT_EQ(episodes.eligible(), 2);
  EXPECT_EQ(episodes.rescued(), 1);
}

TEST(WarmOnlyTokensTest, CountsOnlyTokensThatOrdinaryEvictionDeleted) {
  // Ours are [5, 9), [9, 13) and [13, 17). It has deleted 7, 8, 11, 12, 13, 14.
  const WarmOnlyTokens warm_only(Map("wwh", 5, 4), Map("hchcch"));
  std::vector<float> weights(17);
  weights[5] = weights[13] = 0.4F;
  weights[7] = weights[11] = 0.02F;
  EXPECT_THAT(warm_only.Hits(weights), IsEmpty());
  weights[12] = 0.011F;
  EXPECT_THAT(warm_only.Hits(weights), ElementsAre(1));
}

TEST(StatisticsTest, QuantilesInterpolate) {
  EXPECT_DOUBLE_EQ(Quantile({4, 1, 3, 2}, 0.5), 2.5);
  EXPECT_DOUBLE_EQ(Quantile({4, 1, 3, 2}, 1), 4);
  EXPECT_DOUBLE_EQ(Quantile({7}, 0.99), 7);
}

TEST(StatisticsTest, TheIntervalIsSeededAndAsWideAsTheoryGives) {
  std::mt19937 random(1);
  std::vector<double> blocks(900);
  for (double& block : blocks) block = std::normal_distribution(5.0)(random);
  const Estimate estimate = Bootstrap(blocks, 0);
  EXPECT_NEAR(estimate.high - estimate.low, 2 * 1.96 / 30, 0.015);
  EXPECT_NEAR(estimate.mean, (estimate.low + estimate.high) / 2, 0.01);
  EXPECT_EQ(Bootstrap(blocks, 0).low, estimate.low);
  EXPECT_NE(Bootstrap(blocks, 1).low, estimate.low);
}

}  // namespace
}  // namespace kvtide::replay
