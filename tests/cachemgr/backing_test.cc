// Recovery from a backing store, and what its faults leave.

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <iterator>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "cachemgr/internal/backing/store.h"
#include "cachemgr/internal/pool_state.h"
#include "tests/support/caches.h"

namespace kvtide {
namespace {

using absl::StatusCode;
using internal::BackingStore;
using test::Call;
using test::FailsWith;
using test::Feed;
using test::Fingerprint;
using test::IsOk;
using test::NewCache;
using test::RelativeError;
using test::SpanAt;

constexpr int kDim = 64;
constexpr int kSinks = 4;
constexpr int kPageBytes = 32 * kDim * 2 * sizeof(float);

int64_t StartOf(int window) { return kSinks + 32 * window; }

CacheOptions OneHead(const std::string& budget,
                     const std::string& backing = kMemoryBacking) {
  return {.layers = {{.query_heads = 1, .kv_heads = 1, .head_dim = kDim}},
          .budget = budget,
          .hot_dtype = DType::kF32,
          .backing = backing};
}

CacheOptions AllCoarse(const std::string& backing = kMemoryBacking) {
  CacheOptions options = OneHead("1MiB", backing);
  options.policy = "fixed";
  options.kv_types = "tide2";
  return options;
}

// Plays noisy keys that say which window they are in, and remembers them.
class Story {
 public:
  // Adds tokens whose queries look at window `target`. Gives the error of the
  // last output against attention over every token as it was given.
  double Tell(Cache& cache, int tokens, int chunk, int target) {
    const LayerOptions& layer = cache.options().layers[0];
    double error = 0;
    for (; tokens > 0; tokens -= chunk) {
      Call call = Call::Gaussian(layer, std::min(tokens, chunk), random_);
      for (int t = 0; t < call.keys.tokens; ++t) {
        const int64_t position = std::ssize(rows_.positions);
        if (position >= kSinks) {
          call.keys.Row(t, 0)[(position - kSinks) / 32 % kDim] += 16;
        }
        for (float& q : call.queries.Row(t, 0)) q *= 0.5F;
        call.queries.Row(t, 0)[target] = 8;
        rows_.positions.push_back(position);
      }
      std::ranges::copy(call.keys.data, std::back_inserter(rows_.keys));
      std::ranges::copy(call.values.data, std::back_inserter(rows_.values));
      EXPECT_THAT(call.On(cache, 0), IsOk());
      const int64_t last = call.keys.tokens - 1;
      error = RelativeError(
          call.output.Row(last, 0),
          test::DenseAttention(layer, 0, call.queries.Row(last, 0),
                               rows_.positions.back(), rows_)
              .output);
    }
    return error;
  }

  // Whether the cache holds the window just as it was given.
  bool IsExact(const Cache& cache, int window) const {
    const KeptRows kept = cache.Read(0, 0).value();
    const auto row = std::ranges::find(kept.positions, StartOf(window));
    const auto same = [&](const auto& ours, const auto& given) {
      return std::equal(given.begin() + StartOf(window) * kDim,
                        given.begin() + StartOf(window + 1) * kDim,
                        ours.begin() + (row - kept.positions.begin()) * kDim);
    };
    return row != kept.positions.end() && same(kept.keys, rows_.keys) &&
           same(kept.values, rows_.values);
  }

 private:
  test::Random random_{1};
  KeptRows rows_;
};

void ExpectConsistent(const Cache& cache) {
  const CacheStats stats = cache.stats();
  const std::vector<TierSpan> spans = cache.Tiers(0, 0).value();
  EXPECT_EQ(stats.backing_bytes,
            kPageBytes * std::ranges::count(spans, true, &TierSpan::backed));
  EXPECT_LE(stats.backing_bytes, stats.backing_limit_bytes);
  EXPECT_LE(stats.peak_bytes, stats.budget_bytes);
}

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

TEST(Backing, AShortStepAttendsAWarmWindowExactly) {
  for (const auto& [backing, chunk, exact] :
       {std::tuple(kMemoryBacking, 1, true),
        {kMemoryBacking, 32, true},
        {kMemoryBacking, 33, false},
        {"", 1, false}}) {
    Cache cache = NewCache(AllCoarse(backing));
    Story story;
    story.Tell(cache, 300, 150, 0);
    const double error = story.Tell(cache, chunk, chunk, 2);
    EXPECT_TRUE(exact ? error < 1e-3 : error > 0.1) << error;
    EXPECT_EQ(cache.stats().recalls, exact ? 1 : 0);
    EXPECT_EQ(cache.stats().backing_read_bytes, exact ? kPageBytes : 0);
    EXPECT_EQ(SpanAt(cache, 0, 0, StartOf(2)).recalls, exact ? 1 : 0);
    EXPECT_EQ(SpanAt(cache, 0, 0, StartOf(2)).tier, Tier::kWarm);
  }
}

TEST(Backing, RecallsAreCappedAndMayTakeSeveralRounds) {
  CacheOptions options = AllCoarse();
  options.layers = {
      {.query_heads = 6, .kv_heads = 6, .head_dim = kDim, .value_dim = kDim}};
  options.budget = "4MiB";
  Cache cache = NewCache(options);
  test::Random random(1);
  Call prompt = Call::Gaussian(options.layers[0], 32 * 42, random);
  ASSERT_THAT(prompt.On(cache, 0), IsOk());
  Call question = Call::Gaussian(options.layers[0], 32, random);
  for (float& q : question.queries.data) q *= 3;
  Cache alone = cache.Fork().value();
  ASSERT_THAT(question.On(cache, 0), IsOk());
  EXPECT_EQ(cache.stats().recalls, 6 * 32);
  Call single = Call::Gaussian(options.layers[0], 1, random);
  ASSERT_THAT(single.On(alone, 0), IsOk());
  EXPECT_LE(alone.stats().recalls, 6 * 8);
}

TEST(Backing, DemotionsCodeFromTheExactPageAndDoNotFlap) {
  Cache cache = NewCache(OneHead("152KiB"));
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

TEST(Backing, ColdWindowsGiveTheirSpaceBackAndPinsRestoreBits) {
  Cache cache = NewCache(OneHead("128KiB"));
  Story story;
  story.Tell(cache, 32 * 60, 64, 3);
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
    CacheOptions options = test::SmallOptions("adaptive", 220);
    options.backing = where;
    Cache cache = NewCache(options);
    test::Random random(1);
    Feed(cache, 400, 200, random);
    Feed(cache, 20, 10, random);
    EXPECT_THAT(cache.Truncate(405), IsOk());
    return cache;
  };
  const auto finish = [](Cache& cache) {
    test::Random random(2);
    std::vector<float> outputs = Feed(cache, 70, 7, random);
    return std::pair(std::move(outputs), cache.Save().value());
  };
  Cache cache = begin(::testing::TempDir());
  const std::string snapshot = cache.Save().value();
  EXPECT_EQ(ReadSnapshotHeader(snapshot)->options.backing, kMemoryBacking);
  std::vector<Cache> others;
  others.push_back(cache.Fork().value());
  others.push_back(begin(kMemoryBacking));
  others.push_back(Cache::Load(snapshot, test::NewPool()).value());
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

struct Faults {
  int64_t first = -1;  // The call that fails.
  enum Kind : uint8_t { kOnce, kSilently, kFromThenOn } kind = kOnce;
  bool slow = false;
  std::atomic<int64_t> calls = 0;
  std::mutex stall;  // Holding it holds up every write.
  std::function<void()> before_read = [] {};
};

class FaultyMedium final : public internal::Medium {
 public:
  explicit FaultyMedium(Faults& faults)
      : faults_(faults),
        file_(internal::NewFileMedium(::testing::TempDir()).value()) {}

  bool is_file() const override { return faults_.slow; }
  void Clear() override { file_->Clear(); }

  absl::Status Write(int64_t offset,
                     std::span<const std::byte> bytes) override {
    const std::lock_guard lock(faults_.stall);
    if (!Fails()) return file_->Write(offset, bytes);
    if (faults_.kind != Faults::kSilently) return absl::DataLossError("full");
    return file_->Write(offset, std::vector(bytes.size(), std::byte{0xff}));
  }

  absl::StatusOr<std::span<const std::byte>> Read(
      int64_t offset, std::span<std::byte> room) override {
    faults_.before_read();
    if (!Fails()) return file_->Read(offset, room);
    if (faults_.kind != Faults::kSilently) return absl::DataLossError("bad");
    std::ranges::fill(room, std::byte{0xff});
    return room;
  }

 private:
  bool Fails() {
    const int64_t call = faults_.calls++;
    return faults_.kind == Faults::kFromThenOn ? call >= faults_.first
                                               : call == faults_.first;
  }

  Faults& faults_;
  std::unique_ptr<Medium> file_;
};

Cache FaultyCache(CacheOptions options, Faults& faults) {
  const auto state =
      std::make_shared<internal::PoolState>(PoolOptions(), test::NewBackend());
  const auto store =
      std::make_shared<BackingStore>(std::make_unique<FaultyMedium>(faults));
  options.backing = "/faulty";
  state->Mount(options.backing, store);
  return Cache::Create(options, Pool(state)).value();
}

// Demotes, recalls, promotes, pins and saves.
void PlayShortRun(Faults& faults, int64_t& counted) {
  Cache cache = FaultyCache(OneHead("144KiB"), faults);
  Story story;
  story.Tell(cache, 32 * 14, 112, 1);
  // Never NaN, which is what a damaged page holds.
  EXPECT_LT(story.Tell(cache, 128, 16, 6), 3);
  ASSERT_THAT(cache.Pin(StartOf(4), StartOf(5)), IsOk());
  EXPECT_LT(story.Tell(cache, 2, 1, 4), 3);
  const Cache loaded = Cache::Load(cache.Save().value(), cache.pool()).value();
  EXPECT_EQ(Fingerprint(loaded), Fingerprint(cache));
  ExpectConsistent(cache);
  for (int w = 0; w < 14; ++w) {
    const bool hot = SpanAt(cache, 0, 0, StartOf(w)).tier == Tier::kHot;
    EXPECT_TRUE(!hot || w == 4 || story.IsExact(cache, w)) << w;
  }
  counted = cache.stats().backing_faults;
  if (faults.first < 0) {
    EXPECT_GT(cache.stats().promotions, 1);
  }
}

TEST(BackingFaults, FailingAnyCallLeavesAConsistentCache) {
  Faults none;
  int64_t counted = 0;
  PlayShortRun(none, counted);
  ASSERT_EQ(counted, 0);
  ASSERT_GT(none.calls, 30);
  for (int64_t n = 0; n < none.calls && !HasFailure(); ++n) {
    for (const auto kind :
         {Faults::kOnce, Faults::kSilently, Faults::kFromThenOn}) {
      SCOPED_TRACE(::testing::Message() << "call " << n << ", kind " << +kind);
      Faults faults = {.first = n, .kind = kind};
      ::testing::internal::CaptureStderr();
      PlayShortRun(faults, counted);
      const std::string said = ::testing::internal::GetCapturedStderr();
      EXPECT_EQ(std::ranges::count(said, '\n'), std::min<int64_t>(counted, 1));
      // A page that was damaged may be deleted before anything reads it.
      EXPECT_TRUE(counted == 1 ||
                  (kind == Faults::kSilently
                       ? counted == 0
                       : kind == Faults::kFromThenOn && counted > 1));
    }
    Faults behind = {.first = n, .kind = Faults::kFromThenOn, .slow = true};
    ::testing::internal::CaptureStderr();
    PlayShortRun(behind, counted);
    EXPECT_LE(
        std::ranges::count(::testing::internal::GetCapturedStderr(), '\n'), 1);
  }
}

TEST(BackingFaults, OneCachesSlowReadDoesNotStopAnothersSteps) {
  Faults faults;
  Cache cache = FaultyCache(AllCoarse(), faults);
  Story story;
  story.Tell(cache, 300, 150, 0);
  Cache fork = cache.Fork().value();
  Story forks_story = story;
  double forks_error = 1;
  std::atomic<bool> first = true;
  faults.before_read = [&] {
    if (!first.exchange(false)) return;
    std::jthread([&] {
      forks_error = forks_story.Tell(fork, 64, 32, 3);
    }).join();
  };
  EXPECT_LT(story.Tell(cache, 1, 1, 2), 1e-3);
  EXPECT_LT(forks_error, 1e-3);
}

TEST(BackingFaults, StepsDoNotWaitForWrites) {
  Faults faults = {.slow = true};
  Cache cache = FaultyCache(AllCoarse(), faults);
  const std::lock_guard stalled(faults.stall);
  Story story;
  story.Tell(cache, 300, 10, 0);
  EXPECT_LT(story.Tell(cache, 1, 1, 5), 1e-3);
  EXPECT_EQ(faults.calls, 0);
}

}  // namespace
}  // namespace kvtide
