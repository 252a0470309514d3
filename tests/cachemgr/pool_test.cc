// Batches, lent memory, and what must not affect a result.

#include "cachemgr/pool.h"

#include <atomic>
#include <cmath>
#include <latch>
#include <thread>
#include <vector>

#include "cachemgr/internal/pool_state.h"
#include "kernels/cpu/cpu_backend.h"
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
  // A fork needs pages of its own for the windows being filled.
  std::vector<absl::StatusOr<Cache>> forks(3);
  for (absl::StatusOr<Cache>& fork : forks) fork = cache.Fork();
  EXPECT_THAT(forks.back().status(),
              FailsWith(StatusCode::kResourceExhausted, "add extents"));
  forks.clear();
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

TEST(Pool, AForkThatIsLentExtentsStopsSharing) {
  LentMemory lent;
  lent.Lend(60);
  Cache parent =
      Cache::Create(SmallOptions("adaptive", 200), lent.pool()).value();
  test::Random random(1);
  Feed(parent, 300, 300, random);
  const std::string before = Fingerprint(parent);
  Cache fork = parent.Fork().value();
  lent.LendTo(fork, 61);
  const Cache grandchild = fork.Fork().value();
  EXPECT_EQ(Fingerprint(fork), before);
  fork.Reset();
  Feed(fork, 100, 100, random);
  EXPECT_EQ(Fingerprint(parent), before);
  EXPECT_EQ(Fingerprint(grandchild), before);
}

TEST(Pool, AnOutputMayOverlapAnyInputOfTheBatch) {
  const Pool pool = NewPool();
  const CacheOptions options = {.layers = {{2, 2, 64}}, .budget = "1MiB"};
  test::Random random(1);
  const Call given = Call::Gaussian({2, 2, 64, 64}, 200, random);
  Cache apart = Cache::Create(options, pool).value();
  Call expected = given;
  ASSERT_THAT(expected.On(apart, 0), IsOk());
  for (int input = 0; input < 4; ++input) {
    Cache cache = Cache::Create(options, pool).value();
    Cache mate = Cache::Create(options, pool).value();
    Call call = given;
    Call other = given;
    std::vector<AttendRequest> batch = {call.For(cache), other.For(mate)};
    const Tokens inputs[] = {batch[0].queries, batch[0].fresh.keys,
                             batch[0].fresh.values, batch[1].fresh.values};
    batch[0].output.data = const_cast<void*>(inputs[input].data);
    ASSERT_THAT(pool.Attend(0, batch), ::testing::Each(IsOk()));
    EXPECT_EQ(Fingerprint(cache), Fingerprint(apart));
    EXPECT_EQ(Fingerprint(mate), Fingerprint(apart));
    if (!test::OnCpu()) continue;
    const auto* output = static_cast<float*>(batch[0].output.data);
    EXPECT_TRUE(
        std::equal(output, output + 200 * 128, expected.output.data.begin()));
  }
}

// Its first look at a window stops the attending thread, until it is let go.
class StallingBackend final : public kernels::CpuBackend,
                              public kernels::WindowList {
 public:
  StallingBackend() : CpuBackend(kernels::ReferenceIsa(), 2) {}

  void Attend(std::span<const kernels::HeadJob> jobs) override {
    std::vector<kernels::HeadJob> own(jobs.begin(), jobs.end());
    if (first_.exchange(false)) windows_ = std::exchange(own[0].windows, this);
    CpuBackend::Attend(own);
  }

  mutable std::latch stalled{1};
  std::latch released{1};

 private:
  int size() const override { return windows_->size(); }
  void View(int first, std::span<kernels::WindowView> views) const override {
    // Looks at several windows are those of the kernels' own threads.
    if (views.size() > 1 && !looked_.exchange(true)) {
      stalled.count_down();
      released.wait();
    }
    windows_->View(first, views);
  }

  std::atomic<bool> first_ = true;
  mutable std::atomic<bool> looked_ = false;
  const kernels::WindowList* windows_ = nullptr;
};

TEST(Pool, OneCachesAttentionDoesNotStopAnothers) {
  auto owned = std::make_unique<StallingBackend>();
  StallingBackend& backend = *owned;
  const Pool pool(
      std::make_shared<internal::PoolState>(PoolOptions(), std::move(owned)));
  const auto read = [&](int tokens) {
    Cache cache = Cache::Create(SmallOptions("adaptive", 150), pool).value();
    test::Random random(1);
    return Feed(cache, tokens, tokens, random);
  };
  std::vector<float> slow;
  std::jthread prompt([&] { slow = read(200); });
  backend.stalled.wait();
  const std::vector<float> fast = read(200);
  backend.released.count_down();
  prompt.join();
  EXPECT_TRUE(slow == fast);
}

TEST(Pool, CachesOnSeveralThreadsGiveTheBitsOfOneAlone) {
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
