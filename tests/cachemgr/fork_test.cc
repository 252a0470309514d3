// Forks share pages, and nothing but the pool's memory shows it.

#include <deque>
#include <string>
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

constexpr int64_t kExtentBytes = 16 << 10;

Cache Filled(const Pool& pool, int budget_tokens, int tokens) {
  Cache cache =
      Cache::Create(SmallOptions("adaptive", budget_tokens), pool).value();
  test::Random random(2);
  Feed(cache, tokens, 250, random);
  return cache;
}

TEST(Forks, AreIndependentAndLeakNothing) {
  const Pool pool = NewPool({.extent_bytes = kExtentBytes});
  Cache cache = Filled(pool, 150, 700);
  const std::string before = Fingerprint(cache);
  const int64_t held = pool.held_bytes();
  for (int i = 0; i < 100; ++i) cache = cache.Fork().value();
  {
    Cache twin = cache.Fork().value();
    test::Random random(3);
    Feed(twin, 200, 10, random);
    EXPECT_NE(Fingerprint(twin), before);
  }
  EXPECT_EQ(Fingerprint(cache), before);
  EXPECT_LE(pool.held_bytes(), held);
}

TEST(Forks, HoldOnlyTheirOpenPagesUntilTheyDiverge) {
  const Pool pool = NewPool({.extent_bytes = kExtentBytes});
  const Cache parent = Filled(pool, 700, 1000);
  const int64_t alone = pool.held_bytes();
  std::deque<Cache> forks;
  for (int i = 0; i < 16; ++i) forks.push_back(parent.Fork().value());
  // Two layers of two heads, each with a hot window; and what the last fork
  // reserved to spare, which is a slab for each size of block.
  EXPECT_LE(pool.held_bytes() - alone, (16 * 4 + 16) * (8 << 10));
  EXPECT_EQ(forks.back().stats().used_bytes, parent.stats().used_bytes);
}

TEST(Forks, GiveTheBitsOfACopy) {
  const Pool pool = NewPool({.extent_bytes = kExtentBytes});
  const Cache parent = Filled(pool, 200, 500);
  Cache fork = parent.Fork().value();
  Cache copy = Cache::Load(parent.Save().value(), NewPool()).value();
  test::Random one(3);
  test::Random other(3);
  EXPECT_TRUE(Feed(fork, 80, 1, one) == Feed(copy, 80, 1, other));
  EXPECT_TRUE(fork.Save().value() == copy.Save().value());
}

TEST(Forks, NeverHoldMoreThanTheirBudgetsAndGiveItBack) {
  const Pool pool = NewPool({.extent_bytes = kExtentBytes});
  std::vector<Cache> caches;
  caches.push_back(Filled(pool, 400, 750));
  const int64_t budget = caches[0].stats().budget_bytes;
  test::Random random(3);
  for (int round = 0; round < 24; ++round) {
    if (caches.size() == 3) caches.erase(caches.begin() + round % 3);
    caches.push_back(caches.back().Fork().value());
    for (Cache& cache : caches) Feed(cache, 32, 32, random);
    EXPECT_LE(pool.held_bytes(), std::ssize(caches) * budget) << round;
  }
  caches.erase(caches.begin() + 1, caches.end());
  Feed(caches[0], 32, 32, random);
  EXPECT_LE(pool.held_bytes(), budget);
}

TEST(Forks, AStepThatFindsNoRoomFailsWholeUntilAForkIsReleased) {
  const Pool pool =
      NewPool({.extent_bytes = kExtentBytes, .max_bytes = 640 << 10});
  std::vector<Cache> caches;
  caches.push_back(Filled(pool, 400, 500));
  caches.push_back(caches[0].Fork().value());
  Cache& fork = caches[1];
  test::Random random(3);
  Call call = Call::Gaussian(fork.options().layers[0], 400, random);
  const std::string before = Fingerprint(fork);
  EXPECT_THAT(call.On(fork, 0),
              FailsWith(StatusCode::kResourceExhausted, "raise max_bytes"));
  EXPECT_EQ(Fingerprint(fork), before);
  EXPECT_EQ(Fingerprint(caches[0]), before);
  caches[0].Reset();
  EXPECT_THAT(call.On(fork, 0), IsOk());
}

TEST(Forks, APoolWithRoomForCopiesServesThemToTheEnd) {
  const Pool pool =
      NewPool({.extent_bytes = kExtentBytes, .max_bytes = 800 << 10});
  Cache parent = Filled(pool, 400, 750);
  Cache fork = parent.Fork().value();
  test::Random random(3);
  for (int round = 0; round < 30; ++round) {
    Feed(parent, 50, 50, random);
    Feed(fork, 50, 50, random);
  }
  EXPECT_EQ(fork.stats().whole_tokens, 750 + 30 * 50);
}

}  // namespace
}  // namespace kvtide
