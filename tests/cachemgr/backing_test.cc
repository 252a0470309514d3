// Recovery from a backing store.

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "tests/cachemgr/story.h"

namespace kvtide::test {
namespace {

using absl::StatusCode;

TEST(Backing, AWantedWindowIsHotAgainAndBitIdentical) {
  for (const std::string& where :
       {std::string(kMemoryBacking), ::testing::TempDir()}) {
    Cache cache = NewCache(OneHead("168KiB", where));
    Story story;
    story.Tell(cache, 32 * 50, 100, 3);
    ASSERT_EQ(SpanAt(cache, 0, 0, StartOf(20)).key_type, "tide2");
    EXPECT_FALSE(story.IsExact(cache, 20));
    story.Tell(cache, 100, 4, 20);
    EXPECT_EQ(SpanAt(cache, 0, 0, StartOf(20)).tier, Tier::kHot);
    EXPECT_TRUE(story.IsExact(cache, 20));
    ExpectConsistent(cache);
  }
}

TEST(Backing, AStepAttendsAWarmWindowExactly) {
  for (const auto& [backing, chunk, exact] :
       {std::tuple(kMemoryBacking, 1, true),
        {kMemoryBacking, 32, true},
        {kMemoryBacking, 70, true},
        {"", 1, false}}) {
    Cache cache = NewCache(AllCoarse(backing));
    Story story;
    story.Tell(cache, 300, 150, 0);
    const CacheStats before = cache.stats();
    const double error = story.Tell(cache, chunk, chunk, 2);
    EXPECT_TRUE(exact ? error < 1e-3 : error > 0.1) << error;
    // On the CPU, the queries in each window recall for themselves; on a GPU,
    // each 256 rows.
    const int recalls = !exact ? 0 : OnCpu() ? (8 + chunk + 31) / 32 : 1;
    EXPECT_EQ(cache.stats().recalls - before.recalls, recalls);
    EXPECT_EQ(cache.stats().backing_read_bytes - before.backing_read_bytes,
              recalls * kPageBytes);
    EXPECT_EQ(SpanAt(cache, 0, 0, StartOf(2)).recalls, recalls);
    EXPECT_EQ(SpanAt(cache, 0, 0, StartOf(2)).tier, Tier::kWarm);
  }
}

TEST(Backing, RecallsAreCappedAndMayTakeSeveralRounds) {
  CacheOptions options = AllCoarse();
  options.layers = {
      {.query_heads = 6, .kv_heads = 6, .head_dim = kDim, .value_dim = kDim}};
  options.budget = "4MiB";
  Cache cache = NewCache(options);
  Random random(1);
  Call prompt = Call::Gaussian(options.layers[0], StartOf(130), random);
  ASSERT_THAT(prompt.On(cache, 0), IsOk());
  Call question = Call::Gaussian(options.layers[0], 32, random);
  for (float& q : question.queries.data) q *= 3;
  Cache alone = cache.Fork().value();
  const int64_t before = cache.stats().recalls;
  ASSERT_THAT(question.On(cache, 0), IsOk());
  EXPECT_EQ(cache.stats().recalls - before, 6 * 64);
  Call single = Call::Gaussian(options.layers[0], 1, random);
  ASSERT_THAT(single.On(alone, 0), IsOk());
  EXPECT_LE(alone.stats().recalls - before, 6 * 16);
}

TEST(Backing, DemotionsCodeFromTheExactPageAndDoNotFlap) {
  Cache cache = NewCache(OneHead("148KiB"));
  CacheOptions direct = AllCoarse("");
  direct.recent_tokens = 0;
  Cache coded = NewCache(direct);
  Story().Tell(coded, 32 * 40, 32, 3);
  Story story;
  story.Tell(cache, 32 * 40, 32, 3);
  const KeptRows expected = coded.Read(0, 0).value();
  const KeptRows rows = cache.Read(0, 0).value();
  int coarse = 0;
  for (int w = 0; w < 38; ++w) {
    if (SpanAt(cache, 0, 0, StartOf(w)).key_type != "tide2") continue;
    ++coarse;
    const auto keys = [&](const KeptRows& of) {
      const auto row =
          std::ranges::find(of.positions, StartOf(w)) - of.positions.begin();
      return std::span(of.keys).subspan(row * kDim, 32 * kDim);
    };
    EXPECT_TRUE(std::ranges::equal(keys(rows), keys(expected))) << w;
  }
  EXPECT_GT(coarse, 5);
  EXPECT_GT(cache.stats().demotions, 30);
  EXPECT_LT(cache.stats().promotions, cache.stats().demotions / 10);
}

TEST(Backing, AFullStoreLeavesWindowsWithNoExactPage) {
  CacheOptions options = AllCoarse();
  options.backing_limit = std::to_string(3 * kPageBytes + 1);
  Cache cache = NewCache(options);
  Story story;
  story.Tell(cache, 300, 50, 0);
  EXPECT_EQ(cache.stats().backing_bytes, 3 * kPageBytes);
  EXPECT_LT(story.Tell(cache, 1, 1, 2), 1e-3);
  EXPECT_GT(story.Tell(cache, 1, 1, 3), 0.1);
  EXPECT_EQ(cache.stats().backing_faults, 0);
}

TEST(Backing, ThePoolsLimitIsSharedAndCountsWhatForksShareOnce) {
  Cache first = NewCache(AllCoarse());
  const Pool& pool = first.pool();
  pool.LimitBacking(12 * kPageBytes);
  Story().Tell(first, 300, 150, 0);
  const int64_t bytes = first.stats().backing_bytes;
  ASSERT_GT(bytes, 6 * kPageBytes);
  Cache fork = first.Fork().value();
  EXPECT_EQ(pool.backing_bytes(), bytes);

  Cache second = Cache::Create(AllCoarse(), pool).value();
  const std::string snapshot = first.Save().value();
  EXPECT_EQ(second.Restore(snapshot).code(), StatusCode::kResourceExhausted);
  Story().Tell(second, 300, 150, 0);
  EXPECT_EQ(second.stats().backing_bytes, 12 * kPageBytes - bytes);

  for (Cache* cache : {&first, &fork, &second}) cache->Reset();
  EXPECT_EQ(pool.backing_bytes(), 0);
  EXPECT_THAT(second.Restore(snapshot), IsOk());
}

TEST(Backing, AFullStoreDeletesAndPinsRestoreBits) {
  CacheOptions options = OneHead("128KiB");
  options.backing_limit = std::to_string(40 * kPageBytes);
  Cache cache = NewCache(options);
  Story story;
  story.Tell(cache, 32 * 120, 64, 3);
  ASSERT_GT(cache.stats().cold_windows, 0);
  ExpectConsistent(cache);
  const std::vector<TierSpan> spans = cache.Tiers(0, 0).value();
  const auto warm = std::ranges::find(spans, "tide2", &TierSpan::key_type);
  ASSERT_NE(warm, spans.end());
  ASSERT_THAT(cache.Pin(warm->start, warm->end), IsOk());
  EXPECT_TRUE(story.IsExact(cache, static_cast<int>(warm->start) / 32));
  cache.Reset();
  EXPECT_EQ(cache.stats().backing_bytes, 0);
}

TEST(Backing, ForksTruncationAndSnapshotsGoOnBitForBit) {
  const auto begin = [](const std::string& where) {
    CacheOptions options = SmallOptions("adaptive", 220);
    options.backing = where;
    Cache cache = NewCache(options);
    Random random(1);
    Feed(cache, 400, 200, random);
    Feed(cache, 20, 10, random);
    EXPECT_THAT(cache.Truncate(405), IsOk());
    return cache;
  };
  const auto finish = [](Cache& cache) {
    Random random(2);
    std::vector<float> outputs = Feed(cache, 70, 7, random);
    return std::pair(std::move(outputs), cache.Save().value());
  };
  Cache cache = begin(::testing::TempDir());
  const std::string snapshot = cache.Save().value();
  EXPECT_EQ(ReadSnapshotHeader(snapshot)->options.backing, kMemoryBacking);
  std::vector<Cache> others;
  others.push_back(cache.Fork().value());
  others.push_back(begin(kMemoryBacking));
  others.push_back(Cache::Load(snapshot, NewPool()).value());
  others.push_back(
      Cache::Load(snapshot, cache.pool(), {}, ::testing::TempDir()).value());
  const int64_t recalls = cache.stats().recalls;
  const auto expected = finish(cache);
  EXPECT_GT(cache.stats().recalls, recalls);
  cache.Reset();
  for (Cache& other : others) EXPECT_TRUE(finish(other) == expected);
}

TEST(Backing, BadOptionsAreRefusedAndNoFileIsLeft) {
  const auto refusal = [](const CacheOptions& options) {
    return Cache::Create(options).status();
  };
  for (const char* where : {"/no/such/folder", "/proc", "/dev/null"}) {
    EXPECT_THAT(refusal(OneHead("1MiB", where)),
                FailsWith(StatusCode::kInvalidArgument, where));
  }
  CacheOptions options = OneHead("1MiB");
  options.backing_limit = "lots";
  EXPECT_THAT(refusal(options), FailsWith(StatusCode::kInvalidArgument,
                                          "backing_limit is \"lots\""));
  options.backing = "";
  EXPECT_THAT(refusal(options),
              FailsWith(StatusCode::kInvalidArgument, "backing is not"));
  options = OneHead("1MiB");
  options.policy = "qevict";
  EXPECT_THAT(refusal(options),
              FailsWith(StatusCode::kInvalidArgument, "adaptive or fixed"));

  std::string folder = ::testing::TempDir() + "/kvtide-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  Cache cache = NewCache(AllCoarse(folder));
  Story().Tell(cache, 200, 200, 0);
  EXPECT_GT(cache.stats().backing_bytes, 0);
  EXPECT_TRUE(std::filesystem::remove(folder));  // Only an empty one can be.
}

}  // namespace
}  // namespace kvtide::test
