// Batches, lent memory, and what must not affect a result.

#include "cachemgr/pool.h"

#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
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

Pool PoolOf(const PoolOptions& options) {
  return Pool::Create(options).value();
}

// Extents of 16 KiB in which every number is NaN.
class LentMemory {
 public:
  LentMemory()
      : pool_(PoolOf({.memory = PoolOptions::Memory::kCaller,
                      .extent_bytes = sizeof(Extent)})) {}

  void Lend(int count) {
    for (int i = 0; i < count; ++i) {
      extents_.push_back(std::make_unique<Extent>());
      std::byte* bytes = extents_.back()->bytes;
      std::memset(bytes, 0xff, sizeof(Extent));
      ASSERT_THAT(pool_.AddExtents({&bytes, 1}), IsOk());
    }
  }
  const Pool& pool() const { return pool_; }

 private:
  struct alignas(64) Extent {
    std::byte bytes[16 << 10];
  };

  std::vector<std::unique_ptr<Extent>> extents_;
  Pool pool_;
};

// Withholds each report for as long as the interface allows.
class LateBackend : public kernels::CpuBackend {
 public:
  LateBackend() : CpuBackend(*kernels::SupportedIsas().front(), 1) {}

  int report_lag() const override { return 5; }

  void Attend(std::span<const kernels::HeadJob> jobs) override {
    CpuBackend::Attend(jobs);
    withheld_.emplace_back();
    for (const kernels::HeadJob& job : jobs) Withhold(job.report);
    Deliver(report_lag());
  }
  void Measure(std::span<const kernels::Measurement> measurements) override {
    CpuBackend::Measure(measurements);
    for (const kernels::Measurement& measurement : measurements)
      Withhold(measurement.result);
  }
  void Synchronize() override { Deliver(0); }

 private:
  template <typename T>
  void Withhold(T* result) {
    withheld_.back().emplace_back(
        [result, value = std::exchange(*result, {})] { *result = value; });
  }
  void Deliver(size_t but) {
    for (; withheld_.size() > but; withheld_.pop_front()) {
      for (const auto& deliver : withheld_.front()) deliver();
    }
  }

  std::deque<std::vector<std::function<void()>>> withheld_;
};

// Pitfall 22, for the free pages.
TEST(Pool, BitsDependOnNeitherThreadsNorMemoryNorLateStatistics) {
  for (const char* policy :
       {"adaptive", "qevict", "evict", "recent", "fixed"}) {
    const CacheOptions options = SmallOptions(policy, 400);
    const auto expected = Play(options, PoolOf({.threads = 1}));
    EXPECT_TRUE(Play(options, PoolOf({.threads = 4})) == expected) << policy;
    LentMemory lent;
    lent.Lend(40);
    EXPECT_TRUE(Play(options, lent.pool()) == expected) << policy;
    const Pool late(std::make_shared<internal::PoolState>(
        PoolOptions{}, std::make_unique<LateBackend>()));
    EXPECT_TRUE(Play(options, late) == expected) << policy;
  }
}

TEST(Pool, RunningOutOfExtentsChangesNothingAndMoreCanBeAdded) {
  LentMemory lent;
  lent.Lend(4);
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
  lent.Lend(9);  // 13 extents hold the budget of 200 KiB.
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
  EXPECT_THAT(PoolOf({}).AddExtents({}),
              FailsWith(StatusCode::kFailedPrecondition, "kCaller"));
}

// Pitfall 22, for a NaN input.
TEST(Pool, ARaggedBatchEqualsItsSoloRunsAndFailsRequestByRequest) {
  const Pool pool = PoolOf({.threads = 3});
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
  const std::vector<AttendRequest> requests = {
      calls[0].For(caches[0]), calls[1].For(caches[1]), calls[2].For(caches[2]),
      calls[3].For(caches[3]), calls[0].For(caches[0]), calls[0].For(stranger)};
  EXPECT_THAT(
      pool.Attend(0, requests),
      ::testing::ElementsAre(
          IsOk(), IsOk(), FailsWith(StatusCode::kInvalidArgument, "NaN"),
          IsOk(), FailsWith(StatusCode::kInvalidArgument, "twice"),
          FailsWith(StatusCode::kInvalidArgument, "not in this pool")));
  for (int i = 0; i < 4; ++i) {
    Call call = calls[i];
    EXPECT_EQ(call.On(solo[i], 0).ok(), i != 2);
    EXPECT_EQ(call.output.data, calls[i].output.data);
    EXPECT_EQ(Fingerprint(solo[i]), Fingerprint(caches[i]));
  }
}

// Pitfall 10.
TEST(Pool, ForksAreIndependentAndLeakNothing) {
  const Pool pool = PoolOf({.extent_bytes = 16 << 10});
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
  const Pool pool = PoolOf({.threads = 2});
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
