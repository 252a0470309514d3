// A backing store whose medium fails, stalls or is watched.

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "cachemgr/internal/backing/store.h"
#include "cachemgr/internal/pool_state.h"
#include "tests/cachemgr/story.h"

namespace kvtide::test {
namespace {

using internal::BackingStore;

struct Faults {
  int64_t first = -1;  // The call that fails.
  enum Kind : uint8_t { kOnce, kSilently, kFromThenOn } kind = kOnce;
  bool slow = false;
  std::atomic<int64_t> calls = 0;
  std::mutex stall;  // Holding it holds up every write.
  std::function<void()> before_read = [] {};
  std::mutex noting;            // The kernels' threads add to what follows.
  std::set<int64_t> announced;  // By ReadAhead.
  int64_t reads = 0;
  int64_t unannounced_reads = 0;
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
    const std::lock_guard lock(faults_.noting);
    ++faults_.reads;
    faults_.unannounced_reads += faults_.announced.contains(offset) ? 0 : 1;
    if (!Fails()) return file_->Read(offset, room);
    if (faults_.kind != Faults::kSilently) return absl::DataLossError("bad");
    std::ranges::fill(room, std::byte{0xff});
    return room;
  }

  void ReadAhead(int64_t offset, int /*bytes*/) override {
    const std::lock_guard lock(faults_.noting);
    faults_.announced.insert(offset);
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
      std::make_shared<internal::PoolState>(PoolOptions(), NewBackend());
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

TEST(BackingFaults, AFileIsReadAheadAndWhatWasFetchedIsKept) {
  if (!OnCpu()) GTEST_SKIP() << "a GPU does neither";
  Faults faults = {.slow = true};
  Cache cache = FaultyCache(AllCoarse(), faults);
  Story story;
  story.Tell(cache, 300, 150, 0);
  // The writer goes in order, so all but its last page are then in the file.
  while (faults.calls < cache.stats().backing_bytes / kPageBytes)
    std::this_thread::yield();
  faults.announced.clear();
  faults.reads = faults.unannounced_reads = 0;
  EXPECT_LT(story.Tell(cache, 10, 1, 3), 1e-3);
  EXPECT_EQ(faults.reads, 1);
  EXPECT_EQ(faults.unannounced_reads, 0);
  EXPECT_EQ(faults.announced.size(), 2);  // With the window after it.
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
}  // namespace kvtide::test
