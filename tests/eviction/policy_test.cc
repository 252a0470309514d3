// The policies on made-up statistics, with no pages behind them.

#include "eviction/policy.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <vector>

namespace kvtide::eviction {
namespace {

using ::testing::AnyOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Ne;

// One layer whose heads each have `windows` full windows.
class Table {
 public:
  Table(const char* policy, const LayerShape& shape, int64_t budget_tokens,
        int windows, const std::vector<std::vector<float>>& lookups = {})
      : heads_(shape.kv_heads) {
    const PolicyKind& kind = *PolicyNamed(policy).value();
    const Geometry geometry = {kind.window_tokens, kind.default_sink_tokens,
                               32};
    policy_ =
        kind.make({.layers = {shape}, .geometry = geometry, .lookups = lookups})
            .value();
    policy_->SetBudget(budget_tokens * DenseTokenBytes(shape));
    tokens_ = geometry.Start(windows);
    for (auto& head : heads_) {
      for (int i = 0; i < windows; ++i)
        head.push_back({.index = i, .key_variance = 1, .value_energy = 1});
    }
    for (int h = 0; h < shape.kv_heads; ++h) {
      policy_->Observe(0, h,
                       {.queries = 1,
                        .query_energy = 1,
                        .filled_windows = 1,
                        .value_energy = 1});
    }
  }

  Policy& policy() { return *policy_; }
  Window& window(int head, int index) { return heads_[head][index]; }

  // Routes, and gives the bytes freed. Deleted windows stay listed.
  int64_t Route(int64_t shortfall = 0) {
    const LayerState layer = {tokens_, {heads_.begin(), heads_.end()}, kBytes};
    int64_t freed = 0;
    for (const Move& move :
         policy_->Route({&layer, 1}, {0, tokens_ - 1, tokens_, shortfall})) {
      Rung& rung = heads_[move.head][move.slot].rung;
      freed += kBytes[rung] - (move.rung == kCold ? 0 : kBytes[move.rung]);
      rung = move.rung;
    }
    return freed;
  }

  std::vector<int> Rungs(int head) const {
    std::vector<int> rungs;
    for (const Window& window : heads_[head]) rungs.push_back(window.rung);
    return rungs;
  }
  int64_t Count(Rung rung) const {
    const std::vector<int> rungs = Rungs(0);
    return std::count(rungs.begin(), rungs.end(), rung);
  }

 private:
  static constexpr int64_t kBytes[] = {320, 170, 130, 90, 70, 50};

  std::unique_ptr<Policy> policy_;
  int64_t tokens_ = 0;
  std::vector<std::vector<Window>> heads_;
};

constexpr LayerShape kLlama = {32, 8, 128, 128};
constexpr LayerShape kTwoHeads = {2, 2, 64, 64};

TEST(QEvict, HasThePapersSlotCounts) {
  Table table("qevict", kLlama, 204, 100);
  table.Route();
  EXPECT_EQ(table.Count(kHot), 6 + 4);  // With the recent windows.
  EXPECT_EQ(table.Count(1), 56);
}

TEST(Evict, SpendsEverythingOnHotSlots) {
  Table table("evict", kLlama, 204, 100);
  table.Route();
  EXPECT_EQ(table.Count(kHot), (204 - 37) / 8 + 4);
  EXPECT_EQ(table.Count(1), 0);
}

TEST(QEvict, RanksAcrossHeadsWithTheOlderFirstOnATie) {
  Table table("qevict", kLlama, 37 + 27, 16);  // 1 hot slot and 9 warm ones.
  table.window(0, 11).mass = 2;
  table.window(3, 10).mass = table.window(7, 10).mass = 1.5;
  table.Route();
  EXPECT_THAT(table.Rungs(5), ElementsAre(1, 1, 1, 1, 1, 1, 1, 1, kCold, kCold,
                                          kHot, 1, 0, 0, 0, 0));
}

TEST(QEvict, PromotesAWarmWindowThatOvertakes) {
  Table table("qevict", kLlama, 37 + 27, 8);
  table.Route();
  table.window(0, 2).mass = 1;
  table.Route();
  EXPECT_THAT(table.Rungs(0), ElementsAre(1, 1, kHot, 1, 0, 0, 0, 0));
}

TEST(QEvict, RoutesAfterEachChunkAndThenEveryEightTokens) {
  Table table("qevict", kLlama, 204, 1);
  EXPECT_TRUE(table.policy().Due({0, 0, 100}));
  EXPECT_TRUE(table.policy().Due({0, 100, 103}));
  for (int step = 1; step <= 24; ++step) {
    EXPECT_EQ(table.policy().Due({0, 102 + step, 103 + step}), step % 8 == 0);
  }
  // A partly filled window is one of the four recent ones.
  EXPECT_EQ(table.policy().FirstRecent(5 + 80), 6);
  EXPECT_EQ(table.policy().FirstRecent(5 + 81), 7);
}

TEST(Adaptive, FreesWhatIsAskedAndLittleMore) {
  for (const int64_t shortfall : {1, 500, 5000, 12000}) {
    Table table("adaptive", kTwoHeads, 1, 21);
    for (int i = 0; i < 21; ++i)
      table.window(i % 2, i).far_square = static_cast<float>(i * i);
    const int64_t freed = table.Route(shortfall);
    EXPECT_GE(freed, shortfall);
    EXPECT_LT(freed, shortfall + 320);
  }
}

TEST(Adaptive, GivesTheBitsToSquaredAttentionAndNotToMass) {
  Table table("adaptive", kTwoHeads, 1, 3);
  table.window(0, 0).far_square = 1e-3;
  table.window(0, 0).mass = 100;
  table.window(1, 0).far_square = 10;
  table.Route(4 * 320 - 90);
  EXPECT_THAT(table.Rungs(0), ElementsAre(kCold, kCold, kHot));
  EXPECT_THAT(table.Rungs(1), ElementsAre(3, kCold, kHot));
}

TEST(Adaptive, KeepsUnseenWindowsForAHeadThatLooksFarBack) {
  Table table("adaptive", kTwoHeads, 1, 9);
  const std::vector<double> pairs = {0, 100, 100, 100};
  table.policy().Observe(0, 0,
                         {.square_by_age = std::vector{0.0, 1.0, 1e-6, 1e-6},
                          .pairs_by_age = pairs});
  table.policy().Observe(0, 1,
                         {.square_by_age = std::vector{0.0, 1.0, 1.0, 1.0},
                          .pairs_by_age = pairs});
  table.Route(16 * 320 - 9 * 90);
  EXPECT_THAT(table.Rungs(0), ElementsAre(kCold, kCold, kCold, kCold, kCold,
                                          kCold, kCold, 3, kHot));
  EXPECT_THAT(table.Rungs(1), ElementsAre(3, 3, 3, 3, 3, 3, 3, 3, kHot));
}

TEST(Adaptive, KeepsEveryWindowOfAHeadThatHasLookedUpOnceOrWasProbedTo) {
  for (const bool probed : {false, true}) {
    Table table("adaptive", kTwoHeads, 1, 9, {{0, probed ? 0.2F : 0}});
    // On average, head 0 gives far more to its old windows.
    for (int i = 0; i < 9; ++i) table.window(0, i).far_square = 0.01F;
    table.policy().Observe(
        0, 1, {.queries = 2000, .lookup_fourth = probed ? 0.0 : 1.0});
    table.Route(16 * 320 - 8 * 50);
    EXPECT_EQ(table.Count(kCold), 8);
    EXPECT_THAT(table.Rungs(1), Each(Ne(kCold)));
  }
}

TEST(Adaptive, DeletesAWindowBeforeItsNoisyKeysStealAttention) {
  Table table("adaptive", kTwoHeads, 1, 5);
  for (int i = 0; i < 5; ++i)
    table.window(0, i).key_variance = table.window(1, i).key_variance = 1000;
  table.Route(8 * (320 - 50));
  for (const int head : {0, 1})
    EXPECT_THAT(table.Rungs(head), Each(AnyOf(kHot, 1, 2, kCold)));
}

TEST(Adaptive, TakesBitsFromAllBeforeDeletingAnyWhenItKnowsNothing) {
  Table table("adaptive", kTwoHeads, 1, 5);
  table.Route(8 * (320 - 50));
  EXPECT_THAT(table.Rungs(0), ElementsAre(5, 5, 5, 5, kHot));
}

TEST(Adaptive, PricesOnlyAShareOfALongContextAndEveryWindowInTurn) {
  Table table("adaptive", kTwoHeads, 1, 10'001);
  for (int i = 0; i < 10'000; ++i) {
    table.window(0, i).far_square = table.window(1, i).far_square = 1e4;
    table.window(0, i).rung = table.window(1, i).rung = 3;
  }
  // Ten windows are idle. A routing that saw all would delete them at once.
  for (int i = 500; i < 10'000; i += 1000) table.window(0, i).far_square = 0;
  const auto route = [&] {
    table.Route(10 * 90);
    int idle_deleted = 0;
    for (int i = 0; i < 10'000; ++i) {
      Window& window = table.window(0, i);
      window.pinned = window.rung == kCold;  // Sets it aside.
      table.window(1, i).pinned = table.window(1, i).rung == kCold;
      idle_deleted += window.pinned && window.far_square == 0 ? 1 : 0;
    }
    return idle_deleted;
  };
  EXPECT_LE(route(), 2);
  for (int routing = 0; routing < 8; ++routing) route();
  EXPECT_EQ(route(), 10);
}

TEST(Recent, DeletesTheOldestButNoPin) {
  Table table("recent", kTwoHeads, 1, 6);
  table.window(0, 0).pinned = table.window(1, 0).pinned = true;
  table.Route(3 * 320);
  EXPECT_THAT(table.Rungs(0),
              ElementsAre(kHot, kCold, kCold, kHot, kHot, kHot));
  EXPECT_THAT(table.Rungs(1), ElementsAre(kHot, kCold, kHot, kHot, kHot, kHot));
}

TEST(Fixed, ReadsAListOfTypes) {
  const auto policy = PolicyNamed("fixed").value()->make(
      {{kLlama, kLlama, kLlama}, {32, 4, 32}, " F16 , tide8 / Tide2"});
  EXPECT_EQ((*policy)->WarmRungs(0)[0].values, "f16");
  EXPECT_EQ((*policy)->WarmRungs(2)[0].keys, "tide8");
  EXPECT_EQ((*policy)->WarmRungs(2)[0].values, "tide2");
}

}  // namespace
}  // namespace kvtide::eviction
