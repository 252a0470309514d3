// What a cache on a device asks of it, and what its failures become.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <deque>
#include <string>
#include <thread>
#include <vector>

#include "base/status_macros.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/work_queue.h"
#include "tests/cuda/comparisons.h"
#include "tests/cuda/emulation.h"
#include "tests/support/caches.h"

namespace kvtide::test {
namespace {

using absl::StatusCode;

absl::StatusOr<Pool> PoolOn(Emulation& emulation,
                            const PoolOptions& options = {}) {
  KVTIDE_ASSIGN_OR_RETURN(
      auto backend, kernels::cuda::MakeBackend(NewEmulatedDevice(emulation)));
  return Rig(std::move(backend), options).pool();
}

class DeviceTest : public testing::Test {
 protected:
  Cache NewCache(const std::string& policy, int tokens) {
    return Cache::Create(SmallOptions(policy, tokens), pool_).value();
  }
  Call Gaussian(const Cache& cache, int tokens) {
    Call call = Call::Gaussian(cache.options().layers[0], tokens, random_);
    call.dtype = DType::kF16;
    return call;
  }

  Emulation emulation_;
  Pool pool_ = PoolOn(emulation_).value();
  Random random_{4};
};

TEST_F(DeviceTest, APlainStepNeitherWaitsNorAllocatesNorGrowsWithTheContext) {
  std::vector<Cache> caches;
  std::deque<Call> calls;
  for (const int tokens : {4 + 32 * 3, 4 + 32 * 20}) {
    caches.push_back(NewCache("adaptive", 300));
    Feed(caches.back(), tokens, 200, random_);
    Feed(caches.back(), 2, 1, random_);  // These open a window, and may route.
    calls.push_back(Gaussian(caches.back(), 1));
  }
  ASSERT_GT(caches[1].stats().warm_windows, 0);
  const std::vector<AttendRequest> batch = {calls[0].For(caches[0]),
                                            calls[1].For(caches[1])};
  for (int step = 0; step < 29; ++step) {
    for (int layer = 0; layer < 2; ++layer) {
      const Emulation before = emulation_;
      EXPECT_THAT(pool_.Attend(layer, batch), testing::Each(IsOk()));
      EXPECT_EQ(emulation_.waits, before.waits);
      EXPECT_EQ(emulation_.allocations, before.allocations);
      // Attend, merge and tally, each for the whole batch.
      EXPECT_EQ(emulation_.launches - before.launches, 3);
      EXPECT_LT(emulation_.copied_bytes - before.copied_bytes, 4 << 10);
    }
  }
  EXPECT_THAT(pool_.Synchronize(), IsOk());
}

TEST_F(DeviceTest, TheMovesOfARoutingGoInAFewLaunches) {
  Cache cache = NewCache("adaptive", 600);
  Feed(cache, 500, 500, random_);
  ASSERT_EQ(cache.stats().demotions, 0);
  const int64_t before = emulation_.launches;
  ASSERT_THAT(Gaussian(cache, 500).On(cache, 0), IsOk());
  EXPECT_GT(cache.stats().demotions, 40);
  // Edit, attend, merge, tally, measure and collect; recode, compact and copy
  // back; and store.
  EXPECT_LE(emulation_.launches - before, 10);
}

TEST_F(DeviceTest, ARoutingSendsOnlyWhatItChanges) {
  Cache cache =
      Cache::Create({.layers = {{1, 1, 64}}, .budget = "300KiB"}, pool_)
          .value();
  ASSERT_THAT(Gaussian(cache, 4 + 32 * 130).On(cache, 0), IsOk());
  ASSERT_THAT(Gaussian(cache, 32).On(cache, 0), IsOk());
  const CacheStats before = cache.stats();
  std::vector<Call> calls = {Gaussian(cache, 1), Gaussian(cache, 1)};
  const std::vector<AttendRequest> steps = {calls[0].For(cache),
                                            calls[1].For(cache)};
  const int64_t copied_before = emulation_.copied_bytes;
  for (const AttendRequest& step : steps) {
    ASSERT_THAT(pool_.Attend(0, {&step, 1}), testing::Each(IsOk()));
  }
  ASSERT_GT(cache.stats().demotions, before.demotions);
  EXPECT_LT(emulation_.copied_bytes - copied_before,
            before.warm_windows * sizeof(kernels::TableEntry));
}

TEST_F(DeviceTest, RecallFromMemoryNeitherWaitsNorAllocates) {
  CacheOptions options = SmallOptions("fixed", 600);
  options.backing = kMemoryBacking;
  Cache cache = Cache::Create(options, pool_).value();
  Feed(cache, 4 + 32 * 5, 200, random_);
  Feed(cache, 2, 1, random_);
  const int64_t recalls = cache.stats().recalls;
  Call call = Gaussian(cache, 1);
  const AttendRequest request = call.For(cache);
  const Emulation before = emulation_;
  ASSERT_THAT(pool_.Attend(0, {&request, 1}), testing::Each(IsOk()));
  EXPECT_EQ(emulation_.waits, before.waits);
  EXPECT_EQ(emulation_.allocations, before.allocations);
  EXPECT_GT(cache.stats().recalls, recalls);
}

class LentExtentsTest : public DeviceTest {
 protected:
  static constexpr int64_t kExtentBytes = 32 << 10;

  void StepAndExpectNoTableAllocated() {
    Call call = Gaussian(cache_, 50);
    const AttendRequest request = call.For(cache_);
    const int64_t before = emulation_.allocations;
    ASSERT_THAT(lent_.Attend(0, {&request, 1}), testing::Each(IsOk()));
    // The pool's staging buffer is made once.
    EXPECT_EQ(emulation_.allocations - before, cache_.tokens_seen() == 50);
    ASSERT_THAT(call.Fetch(), IsOk());
  }

  Pool lent_ = PoolOn(emulation_, {.memory = PoolOptions::Memory::kCaller,
                                   .extent_bytes = kExtentBytes})
                   .value();
  Buffer memory_ = Buffer::Create(lent_, 100 * kExtentBytes).value();
  Cache cache_ = Cache::Create(SmallOptions("adaptive", 150), lent_).value();
};

TEST_F(LentExtentsTest, ACacheInLentExtentsAllocatesNoTables) {
  for (int64_t lent = 0; cache_.tokens_seen() < 600;) {
    for (; lent < cache_.ExtentsFor(cache_.tokens_seen() + 50).value();
         ++lent) {
      std::byte* extent = memory_.data() + lent * kExtentBytes;
      ASSERT_THAT(cache_.AddExtents({&extent, 1}), IsOk());
    }
    ASSERT_NO_FATAL_FAILURE(StepAndExpectNoTableAllocated());
  }
  EXPECT_GT(cache_.stats().demotions, 0);
}

TEST_F(LentExtentsTest, ACacheInAPoolOfLentExtentsKeepsItsTablesThere) {
  for (int64_t i = 0; i < cache_.ExtentsFor(600).value(); ++i) {
    std::byte* extent = memory_.data() + i * kExtentBytes;
    ASSERT_THAT(lent_.AddExtents({&extent, 1}), IsOk());
  }
  while (cache_.tokens_seen() < 600) {
    ASSERT_NO_FATAL_FAILURE(StepAndExpectNoTableAllocated());
  }
  cache_.Reset();
  EXPECT_EQ(lent_.held_bytes(), 0);
}

TEST_F(DeviceTest, AStreamThatIsBeingCapturedIsRefusedAndNothingChanges) {
  Cache cache = NewCache("adaptive", 150);
  Call call = Gaussian(cache, 3);
  const AttendRequest request = call.For(cache);
  char stream = 0;
  emulation_.capturing = &stream;
  EXPECT_THAT(pool_.Attend(0, {&request, 1}, {&stream}).front(),
              FailsWith(StatusCode::kFailedPrecondition, "outside the graph"));
  EXPECT_EQ(emulation_.launches, 0);
  EXPECT_EQ(cache.tokens_seen(), 0);
  EXPECT_THAT(call.On(cache, 0), IsOk());
}

TEST_F(DeviceTest, StepsOnEachThreadsOwnStreamStayInOrder) {
  const Stream per_thread = {std::bit_cast<void*>(uintptr_t{2})};
  Cache cache = NewCache("adaptive", 150);
  Cache expected = NewCache("adaptive", 150);
  std::vector<Call> calls = {Gaussian(cache, 9), Gaussian(cache, 1)};
  for (Call call : calls) ASSERT_THAT(call.On(expected, 0), IsOk());
  const std::vector<AttendRequest> steps = {calls[0].For(cache),
                                            calls[1].For(cache)};
  const auto take = [&](const AttendRequest& step) {
    EXPECT_THAT(pool_.Attend(0, {&step, 1}, per_thread), testing::Each(IsOk()));
  };
  std::thread(take, steps[0]).join();
  take(steps[1]);
  EXPECT_EQ(Fingerprint(cache), Fingerprint(expected));
}

// The outputs and the final state, with nothing waited for until the end.
std::pair<std::vector<float>, std::string> Play(Emulation emulation,
                                                int streams) {
  const Pool pool = PoolOn(emulation).value();
  Cache cache = Cache::Create(SmallOptions("adaptive", 150), pool).value();
  Random random(1);
  std::deque<Call> calls;
  std::vector<char> handles(streams);
  for (int step = 0; step < 200; ++step) {
    const AttendRequest request =
        calls
            .emplace_back(Call::Gaussian(cache.options().layers[0],
                                         step < 4 ? 60 : 1, random))
            .For(cache);
    EXPECT_THAT(cache.Attend(step % 2, request.queries, request.fresh,
                             request.output, {&handles[step % streams]}),
                IsOk());
  }
  std::vector<float> outputs;
  for (Call& call : calls) {
    EXPECT_THAT(call.Fetch(), IsOk());
    outputs.insert(outputs.end(), call.output.data.begin(),
                   call.output.data.end());
  }
  EXPECT_GT(cache.stats().demotions, 0);
  return {outputs, Fingerprint(cache)};
}

TEST(Device, BitsDependOnNeitherLatenessNorStreamsNorLaneOrder) {
  const auto expected = Play({.order = LaneOrder::kForward, .eager = true}, 1);
  EXPECT_TRUE(Play({.order = LaneOrder::kReverse}, 1) == expected);
  EXPECT_TRUE(Play({}, 3) == expected);
}

TEST_F(DeviceTest, ANaNIsReportedLaterAndUntilAReset) {
  Cache cache = NewCache("adaptive", 150);
  Feed(cache, 200, 100, random_);
  Call call = Gaussian(cache, 1);
  call.dtype = DType::kF32;
  call.values.data[70] = NAN;
  ASSERT_THAT(call.On(cache, 1), IsOk());
  absl::Status status;
  for (int step = 0; step <= 32 && status.ok(); ++step) {
    status = Gaussian(cache, 1).On(cache, 1);
  }
  EXPECT_THAT(status, FailsWith(StatusCode::kInvalidArgument,
                                "values of layer 1 hold NaN"));
  EXPECT_EQ(Gaussian(cache, 1).On(cache, 0), status);
  EXPECT_EQ(cache.Fork().status(), status);
  EXPECT_LE(cache.stats().peak_bytes, cache.stats().budget_bytes);
  cache.Reset();
  for (const float x : Feed(cache, 200, 50, random_)) {
    ASSERT_TRUE(std::isfinite(x));
  }
}

TEST_F(DeviceTest, OtherHeadSizesAreRefused) {
  for (const LayerOptions& layer : {LayerOptions{1, 1, 80}, {1, 1, 128, 64}}) {
    EXPECT_THAT(
        Cache::Create({.layers = {layer}, .budget = "1GiB"}, pool_).status(),
        FailsWith(StatusCode::kInvalidArgument,
                  "one of 64, 96, 128, 256, 512"));
  }
  const LayerOptions latent = {.query_heads = 1,
                               .kv_heads = 1,
                               .head_dim = 32,
                               .value_dim = 256,
                               .latent = true};
  EXPECT_THAT(
      Cache::Create({.layers = {latent}, .budget = "1GiB"}, pool_).status(),
      FailsWith(StatusCode::kInvalidArgument, "must be 64 and 512"));
}

TEST_F(DeviceTest, FormatsOfTheCpuAreRefused) {
  EXPECT_THAT(Cache::Create({.layers = {{1, 1, 64}},
                             .budget = "1GiB",
                             .policy = "fixed",
                             .kv_types = "tide4/q8_0"},
                            pool_)
                  .status(),
              FailsWith(StatusCode::kInvalidArgument,
                        "q8_0, which only the CPU takes"));
}

TEST_F(DeviceTest, RunningOutOfRoomForPagesChangesNothing) {
  Cache cache = NewCache("adaptive", 150);
  Call call = Gaussian(cache, 100);
  const AttendRequest request = call.For(cache);
  emulation_.memory_bytes = 0;
  EXPECT_THAT(pool_.Attend(0, {&request, 1}).front(),
              FailsWith(StatusCode::kResourceExhausted, "out of memory"));
  EXPECT_EQ(cache.tokens_seen(), 0);
  emulation_.memory_bytes = INT64_MAX;
  EXPECT_THAT(call.On(cache, 0), IsOk());
}

absl::Status UseEverything(Emulation& emulation) {
  KVTIDE_ASSIGN_OR_RETURN(const Pool pool, PoolOn(emulation));
  KVTIDE_ASSIGN_OR_RETURN(
      Cache cache,
      Cache::Create({.layers = {{1, 1, 64}}, .budget = "56KiB"}, pool));
  const std::vector<std::byte> zeros(200 * 64 * sizeof(float));
  KVTIDE_ASSIGN_OR_RETURN(const Buffer in, Buffer::Create(pool, zeros.size()));
  KVTIDE_ASSIGN_OR_RETURN(const Buffer out, Buffer::Create(pool, zeros.size()));
  in.Write(zeros);
  char handles[2] = {};
  for (const int tokens : {90, 1, 1, 120}) {
    const Tokens rows = Tokens::Dense(in.data(), DType::kF32, tokens, 1, 64);
    KVTIDE_RETURN_IF_ERROR(cache.Attend(
        0, rows, {rows, rows},
        MutableTokens::Dense(out.data(), DType::kF32, tokens, 1, 64),
        {&handles[tokens % 2]}));
  }
  KVTIDE_RETURN_IF_ERROR(cache.Pin(140, 141));
  KVTIDE_RETURN_IF_ERROR(cache.Truncate(210));
  KVTIDE_ASSIGN_OR_RETURN(const Cache twin, cache.Fork());
  KVTIDE_RETURN_IF_ERROR(twin.Read(0, 0).status());
  emulation.failing_call = -1;  // Destructors have nobody to tell.
  return pool.Synchronize();
}

TEST(Device, AFailureOfAnyCallBecomesAStatus) {
  Emulation sound;
  ASSERT_THAT(UseEverything(sound), IsOk());
  int64_t call = 0;
  for (;; ++call) {
    Emulation failing = {.failing_call = call};
    const absl::Status status = UseEverything(failing);
    if (status.ok()) break;
    EXPECT_THAT(status, FailsWith(StatusCode::kInternal, "made to fail"));
  }
  // What remains is to wait, and to free what was allocated.
  EXPECT_LE(sound.calls - call, sound.allocations + 8);
}

TEST_F(DeviceTest, CopiesLargerThanTheRingArriveWhole) {
  std::vector<uint32_t> sent(kernels::cuda::WorkQueue::kRingBytes * 5 / 8 + 3);
  for (uint32_t& word : sent) word = random_();
  std::vector<uint32_t> received(sent.size());
  const Buffer buffer = Buffer::Create(pool_, 4 * std::ssize(sent)).value();
  buffer.Write(std::as_bytes(std::span(sent)));
  ASSERT_THAT(buffer.Read(std::as_writable_bytes(std::span(received))), IsOk());
  EXPECT_TRUE(sent == received);
}

TEST_F(DeviceTest, AJobLargerThanTheScratchTakesSeveralLaunchesAndNoMore) {
  const CacheOptions options = {.layers = {{.query_heads = 1,
                                            .kv_heads = 1,
                                            .head_dim = 64,
                                            .sliding_window = 2}},
                                .budget = "1MiB"};
  Cache cache = Cache::Create(options, pool_).value();
  Cache on_cpu = Cache::Create(options).value();
  Call here = Gaussian(cache, 256 * 32);  // With 17 MB of logs.
  Call there = here;
  const int64_t scratch_bytes = cache.stats().scratch_bytes;
  ASSERT_THAT(here.On(cache, 0), IsOk());
  ASSERT_THAT(there.On(on_cpu, 0), IsOk());
  EXPECT_LT(RelativeError(here.output.data, there.output.data), 0x1p-11);
  // The staging buffer and the tables are new.
  EXPECT_LT(cache.stats().scratch_bytes - scratch_bytes, 1 << 20);
}

}  // namespace
}  // namespace kvtide::test
