// Batches, lent memory, and what must not affect a result.

#include "cachemgr/pool.h"

#include <cmath>
#include <thread>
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
using test::NewPool;
using test::SmallOptions;

// The outputs and final state of a prompt and some decoding.
std::pair<std::vector<float>, std::string> Play(const CacheOptions& options,
                                                const Pool& pool) {
  Cache cache = Cache::Create(options, pool).value();
  test::Random random(5);
  Feed(cache, 900, 300, random);
  std::vector<float> outputs = Feed(cache, 80, 1, random);
  return {std::move(outputs), Fingerprint(cache)};
}

// Extents of 16 KiB in which every number is NaN.
class LentMemory {
 public:
  LentMemory()
      : pool_(NewPool({.memory = PoolOptions::Memory::kCaller,
                       .extent_bytes = kExtentBytes})) {}

  void Lend(int count) {
    for (int i = 0; i < count; ++i) {
      extents_.push_back(Buffer::Create(pool_, kExtentBytes).value());
      extents_.back().Write(std::vector(kExtentBytes, std::byte{0xff}));
      std::byte* bytes = extents_.back().data();
      ASSERT_THAT(pool_.AddExtents({&bytes, 1}), IsOk());
    }
  }
  // Tops up what one cache has borrowed to `count` extents.
  void LendTo(Cache& cache, int64_t count) {
    while (std::ssize(extents_) < count) {
      extents_.push_back(Buffer::Create(pool_, kExtentBytes).value());
      std::byte* bytes = extents_.back().data();
      ASSERT_THAT(cache.AddExtents({&bytes, 1}), IsOk());
    }
  }
  const Pool& pool() const { return pool_; }

 private:
  static constexpr int kExtentBytes = 16 << 10;

  std::vector<Buffer> extents_;
  Pool pool_;
};

TEST(Pool, ACacheLivesInTheExtentsThatItAsksFor) {
  for (const char* policy : {"adaptive", "recent", "fixed"}) {
    const CacheOptions options =
        SmallOptions(policy, policy == std::string("fixed") ? 900 : 300);
    LentMemory lent;
    Cache cache = Cache::Create(options, lent.pool()).value();
    test::Random random(5);
    for (const int tokens : {1, 35, 1, 300, 31, 2, 400}) {
      lent.LendTo(cache,
                  cache.ExtentsFor(cache.tokens_seen() + tokens).value());
      Feed(cache, tokens, tokens, random);
    }
    EXPECT_EQ(lent.pool().held_bytes(), 0);
    EXPECT_THAT(cache.Fork().status(),
                FailsWith(StatusCode::kResourceExhausted, "add extents"));

    const std::string snapshot = cache.Save().value();
    const std::string before = Fingerprint(cache);
    EXPECT_THAT(cache.Restore(snapshot),
                FailsWith(StatusCode::kFailedPrecondition, "not empty"));
    cache.Reset();
    ASSERT_THAT(cache.Restore(snapshot), IsOk());
    EXPECT_EQ(Fingerprint(cache), before);
    EXPECT_THAT(test::NewCache(SmallOptions(policy, 2000)).Restore(snapshot),
                FailsWith(StatusCode::kFailedPrecondition, "other options"));
  }
  EXPECT_EQ(
      test::NewCache(SmallOptions("adaptive", 900)).ExtentsFor(1 << 20).value(),
      1);
  EXPECT_THAT(
      test::NewCache(SmallOptions("fixed", 900)).ExtentsFor(1 << 20).status(),
      FailsWith(StatusCode::kResourceExhausted, "never deletes"));
}

TEST(Pool, BitsDependOnNeitherThreadsNorMemory) {
  for (const char* policy :
       {"adaptive", "qevict", "evict", "recent", "fixed"}) {
    const CacheOptions options = SmallOptions(policy, 400);
    const auto expected = Play(options, NewPool({.threads = 1}));
    EXPECT_TRUE(Play(options, NewPool({.threads = 4})) == expected) << policy;
    LentMemory lent;
    lent.Lend(80);
    EXPECT_TRUE(Play(options, lent.pool()) == expected) << policy;
  }
}

TEST(Pool, RunningOutOfExtentsChangesNothingAndMoreCanBeAdded) {
  LentMemory lent;
  lent.Lend(8);
  Cache cache =
      Cache::Create(SmallOptions("adaptive", 400), lent.pool()).value();
  test::Random random(1);
  Feed(cache, 40, 40, random);
  const std::string before = Fingerprint(cache);
  Call call = Call::Gaussian(cache.options().layers[0], 500, random);
  EXPECT_THAT(call.On(cache, 0),
              FailsWith(StatusCode::kResourceExhausted, "add extents"));
  EXPECT_THAT(cache.Fork().status(),
              FailsWith(StatusCode::kResourceExhausted, "add extents"));
  EXPECT_EQ(Fingerprint(cache), before);
  lent.Lend(17);  // 25 extents hold the budget of 400 KiB.
  Feed(cache, 2000, 500, random);
}

TEST(Pool, SmallExtentsWasteUnderFivePercent) {
  LentMemory lent;
  lent.Lend(128);
  Cache cache =
      Cache::Create({.layers = {{8, 8, 128}}, .budget = "2MiB"}, lent.pool())
          .value();
  test::Random random(1);
  Feed(cache, 4 + 32 * 48 + 1, 256, random);
  const CacheStats stats = cache.stats();
  EXPECT_GT(stats.warm_windows, 300);
  EXPECT_GT(stats.hot_bytes + stats.warm_bytes,
            0.95 * static_cast<double>(lent.pool().held_bytes()));
}

TEST(Pool, RefusesExtentsThatCannotServe) {
  const LentMemory lent;
  EXPECT_THAT(
      Cache::Create(
          {.layers = {{1, 1, 256}}, .budget = "1GiB", .hot_dtype = DType::kF32},
          lent.pool())
          .status(),
      FailsWith(StatusCode::kInvalidArgument, "raise extent_bytes"));
  std::byte* null = nullptr;
  EXPECT_THAT(lent.pool().AddExtents({&null, 1}),
              FailsWith(StatusCode::kInvalidArgument, "null"));
  EXPECT_THAT(NewPool({}).AddExtents({}),
              FailsWith(StatusCode::kFailedPrecondition, "kCaller"));
}

TEST(Pool, ARaggedBatchEqualsItsSoloRunsAndFailsRequestByRequest) {
  const Pool pool = NewPool({.threads = 3});
  test::Random random(2);
  std::vector<Cache> caches;
  std::vector<Cache> solo;
  std::vector<Call> calls;
  for (const auto& [policy, tokens] : {std::pair{"adaptive", 1},
                                       {"qevict", 77},
                                       {"adaptive", 5},
                                       {"recent", 0}}) {
    caches.push_back(Cache::Create(SmallOptions(policy, 150), pool).value());
    Feed(caches.back(), 200 + tokens, 100, random);
    solo.push_back(caches.back().Fork().value());
    calls.push_back(
        Call::Gaussian(caches.back().options().layers[0], tokens, random));
  }
  calls[2].keys.data[9] = NAN;
  Cache stranger = Cache::Create(SmallOptions("adaptive", 150)).value();
  Call spare = calls[0];
  const std::vector<AttendRequest> requests = {
      calls[0].For(caches[0]), calls[1].For(caches[1]), calls[2].For(caches[2]),
      calls[3].For(caches[3]), spare.For(caches[0]),    spare.For(stranger)};
  std::vector<absl::Status> statuses = pool.Attend(0, requests);
  statuses[2].Update(caches[2].Tiers(0, 0).status());  // A device tells later.
  EXPECT_THAT(
      statuses,
      ::testing::ElementsAre(
          IsOk(), IsOk(), FailsWith(StatusCode::kInvalidArgument, "NaN"),
          IsOk(), FailsWith(StatusCode::kInvalidArgument, "twice"),
          FailsWith(StatusCode::kInvalidArgument, "not in this pool")));
  for (int i = 0; i < 4; ++i) {
    if (i == 2 && !test::OnCpu()) continue;
    Call call = calls[i];
    EXPECT_EQ(call.On(solo[i], 0).ok(), i != 2);
    EXPECT_THAT(calls[i].Fetch(), IsOk());
    EXPECT_EQ(call.output.data, calls[i].output.data);
    EXPECT_EQ(Fingerprint(solo[i]), Fingerprint(caches[i]));
  }
}

TEST(Pool, ForksAreIndependentAndLeakNothing) {
  const Pool pool = NewPool({.extent_bytes = 16 << 10});
  Cache cache = Cache::Create(SmallOptions("adaptive", 150), pool).value();
  test::Random random(2);
  Feed(cache, 700, 100, random);
  const std::string before = Fingerprint(cache);
  const int64_t held = pool.held_bytes();
  for (int i = 0; i < 100; ++i) cache = cache.Fork().value();
  {
    Cache twin = cache.Fork().value();
    Feed(twin, 200, 10, random);
    EXPECT_NE(Fingerprint(twin), before);
  }
  EXPECT_EQ(Fingerprint(cache), before);
  EXPECT_LE(pool.held_bytes(), held);
}

TEST(Pool, CachesOnSeveralThreadsTakeTurns) {
  const Pool pool = NewPool({.threads = 2});
  const CacheOptions options = SmallOptions("adaptive", 200);
  const auto expected = Play(options, pool);
  std::vector<std::jthread> threads(3);
  for (std::jthread& thread : threads) {
    thread =
        std::jthread([&] { EXPECT_TRUE(Play(options, pool) == expected); });
  }
}

}  // namespace
}  // namespace kvtide
