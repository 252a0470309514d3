#include "cachemgr/snapshot.h"

#include <array>
#include <cstdint>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "base/crc32c.h"
#include "tests/support/caches.h"

namespace kvtide {
namespace {

using absl::StatusCode;
using test::FailsWith;
using test::Feed;
using test::IsOk;
using test::NewCache;
using test::NewPool;
using test::SmallOptions;

void MendChecksum(std::string& snapshot) {
  const uint32_t crc = Crc32c({snapshot.data(), snapshot.size() - 4});
  std::memcpy(&snapshot[snapshot.size() - 4], &crc, 4);
}

TEST(Snapshot, TheChecksumIsCrc32c) {
  EXPECT_EQ(Crc32c("123456789"), 0xe3069283);
  EXPECT_EQ(Crc32c(std::string(32, '\xff')), 0x62a8ab43);
}

TEST(Snapshot, ALoadedCacheGoesOnBitForBit) {
  for (const char* policy :
       {"adaptive", "qevict", "evict", "recent", "fixed"}) {
    Cache cache = NewCache(SmallOptions(policy, 220));
    test::Random random(1);
    ASSERT_THAT(cache.Pin(40, 50), IsOk());
    Feed(cache, 250, 125, random);
    Feed(cache, 21, 1, random);
    const std::string snapshot = cache.Save("a note").value();
    EXPECT_EQ(ReadSnapshotHeader(snapshot)->note, "a note");
    Cache loaded = Cache::Load(snapshot, NewPool()).value();
    EXPECT_TRUE(loaded.Save("a note").value() == snapshot) << policy;
    test::Random again = random;
    EXPECT_TRUE(Feed(cache, 70, 1, random) == Feed(loaded, 70, 1, again))
        << policy;
    EXPECT_TRUE(Cache::Load(snapshot, Pool::Create({}).value()).ok());
  }
}

TEST(Snapshot, HoldsNothingOfWhatWasTruncated) {
  std::vector<std::string> snapshots;
  for (const unsigned seed : {1, 2}) {
    Cache cache = NewCache(SmallOptions("recent", 220));
    test::Random shared(0);
    test::Random own(seed);
    Feed(cache, 2, 2, shared);
    Feed(cache, 9, 9, own);
    ASSERT_THAT(cache.Truncate(2), IsOk());
    snapshots.push_back(cache.Save().value());
  }
  EXPECT_TRUE(snapshots[0] == snapshots[1]);
}

TEST(Snapshot, IsTiedToItsModel) {
  CacheOptions options = SmallOptions("adaptive", 220);
  options.model_id = "a";
  const std::string snapshot = NewCache(options).Save().value();
  const auto load = [&](const ExpectedModel& expected) {
    return Cache::Load(snapshot, NewPool(), expected).status();
  };
  EXPECT_THAT(load({"a", options.layers}), IsOk());
  EXPECT_THAT(load({"b"}),
              FailsWith(StatusCode::kFailedPrecondition, R"("a", not "b")"));
  options.layers[1].scale = 2;
  EXPECT_THAT(load({"a", options.layers}),
              FailsWith(StatusCode::kFailedPrecondition, "shape"));
}

TEST(Snapshot, RestoreComparesOptionsByMeaning) {
  CacheOptions options = SmallOptions("fixed", 1024);
  options.budget = "1MiB";
  options.backing = kMemoryBacking;
  const std::string snapshot = NewCache(options).Save().value();
  const auto restore = [&](auto change) {
    CacheOptions own = options;
    change(own);
    return NewCache(own).Restore(snapshot);
  };
  EXPECT_THAT(restore([](CacheOptions& o) {
                o.budget = "100%";
                o.kv_types = "TIDE4/tide4, tide4";
                o.backing = ::testing::TempDir();
                o.backing_limit = "16384KiB";
                o.sink_tokens = 4;
              }),
              IsOk());
  const auto refused =
      FailsWith(StatusCode::kFailedPrecondition, "other options");
  EXPECT_THAT(restore([](CacheOptions& o) { o.budget = "1MB"; }), refused);
  EXPECT_THAT(restore([](CacheOptions& o) { o.kv_types = "tide4,tide8"; }),
              refused);
  EXPECT_THAT(restore([](CacheOptions& o) { o.hot_dtype = DType::kBF16; }),
              refused);
  EXPECT_THAT(restore([](CacheOptions& o) { o.rewind_tokens = 1; }), refused);
}

// Snapshots as another release might have written them.
class OtherRelease : public ::testing::Test {
 protected:
  OtherRelease() {
    test::Random random(1);
    Feed(cache_, 600, 200, random);
  }

  // With the first `from` replaced.
  absl::StatusOr<Cache> Load(const std::string& from, const std::string& to) {
    std::string snapshot = cache_.Save().value();
    snapshot.replace(snapshot.find(from), from.size(), to);
    MendChecksum(snapshot);
    return Cache::Load(snapshot, cache_.pool());
  }

  Cache cache_ = NewCache(SmallOptions("adaptive", 220));
};

TEST_F(OtherRelease, AStatisticMayBeUnknownOrMissing) {
  for (const std::string name : {"key_variance", "pairs_by_age"}) {
    Cache loaded = Load(name, "X" + name.substr(1)).value();
    EXPECT_EQ(test::Fingerprint(loaded), test::Fingerprint(cache_));
    test::Random random(1);
    Feed(loaded, 100, 50, random);
  }
}

TEST_F(OtherRelease, AnUnknownRungMattersOnlyIfAWindowIsOnIt) {
  // In the first layer, no window has 8 bits, and some have 2.
  const std::string eight_bits("\5\0\0\0tide8\5\0\0\0tide8", 18);
  const std::string unknown("\5\0\0\0tide3\5\0\0\0tide3", 18);
  const std::string two_bits("\5\0\0\0tide2\5\0\0\0tide2", 18);
  EXPECT_EQ(test::Fingerprint(Load(eight_bits, unknown).value()),
            test::Fingerprint(cache_));
  EXPECT_THAT(Load(two_bits, unknown).status(),
              FailsWith(StatusCode::kUnimplemented,
                        "tide3, which this kvtide does not"));
}

TEST_F(OtherRelease, AnUnknownOptionIsRefused) {
  EXPECT_THAT(Load("nvm_noise", "xyz_noise").status(),
              FailsWith(StatusCode::kUnimplemented, "the option xyz_noise"));
}

TEST_F(OtherRelease, ACacheThatIsChargedMoreNowMakesRoom) {
  const CacheStats stats = cache_.stats();
  ASSERT_THAT(cache_.SetBudget("999999"), IsOk());
  const int64_t budget = stats.hot_bytes + stats.warm_bytes;
  const Cache loaded = Load("999999", std::to_string(budget)).value();
  EXPECT_LE(loaded.stats().peak_bytes, budget);
  EXPECT_EQ(loaded.tokens_seen(), 600);
}

TEST(Damage, IsDataLossAndALaterVersionIsToldApart) {
  Cache cache = NewCache(SmallOptions("adaptive", 150));
  test::Random random(1);
  Feed(cache, 300, 300, random);
  const std::string snapshot = cache.Save().value();
  for (size_t at = 0; at < snapshot.size(); at += at < 40 ? 1 : 997) {
    std::string flipped = snapshot;
    flipped[at] ^= 4;
    for (const std::string& bytes : {flipped, snapshot.substr(0, at)}) {
      EXPECT_THAT(Cache::Load(bytes, cache.pool()).status(),
                  FailsWith(StatusCode::kDataLoss, "snapshot"));
    }
  }
  std::string later = snapshot;
  later[8] = 99;
  MendChecksum(later);
  EXPECT_THAT(Cache::Load(later, cache.pool()).status(),
              FailsWith(StatusCode::kUnimplemented, "version 99"));
}

// Under the sanitizers, this is the test that a forger cannot corrupt memory.
TEST(Damage, ForgedSnapshotsAreRefusedOrKeepTheirBudget) {
  test::Random random(2);
  int loaded = 0;
  for (const auto& [policy, backing] :
       {std::pair("adaptive", ""), {"qevict", ""}, {"fixed", kMemoryBacking}}) {
    Cache cache = NewCache({.layers = {{2, 2, 8}, {1, 1, 8}},
                            .budget = "20KiB",
                            .policy = policy,
                            .backing = backing});
    ASSERT_THAT(cache.Pin(40, 41), IsOk());
    Feed(cache, 230, 23, random);
    const std::string snapshot = cache.Save().value();
    for (int trial = 0; trial < 1500; ++trial) {
      std::string forged = snapshot;
      // Mostly in the tables, which come first.
      char& byte =
          forged[12 + random() % (trial % 4 == 0 ? forged.size() - 16 : 2000)];
      byte = static_cast<char>(
          std::array<int, 4>{byte + 1, byte - 1, 0, -1}[random() % 4]);
      MendChecksum(forged);
      auto forgery = Cache::Load(forged, cache.pool());
      if (!forgery.ok()) continue;
      ++loaded;
      forgery->Truncate(forgery->stats().sealed_tokens >> trial % 2)
          .IgnoreError();
      for (const int tokens : {1, 40}) {
        for (int l = 0; l < 2; ++l) {
          test::Call::Gaussian(forgery->options().layers[l], tokens, random)
              .On(*forgery, l)
              .IgnoreError();
        }
      }
      const CacheStats stats = forgery->stats();
      EXPECT_TRUE(policy == std::string("qevict") ||
                  stats.used_bytes <= stats.budget_bytes);
    }
  }
  EXPECT_GT(loaded, 1000);
  EXPECT_LT(loaded, 4000);
}

}  // namespace
}  // namespace kvtide
