// Seeded random operations on a cache and its forks, each on a thread of its
// own and beside a naive model.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <list>
#include <optional>
#include <string>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "cachemgr/size.h"
#include "tests/cachemgr/naive_model.h"
#include "tests/support/caches.h"

namespace kvtide {
namespace {

using test::Call;
using test::Fingerprint;
using test::IsOk;
using test::NaiveModel;

// "backed" is adaptive with a backing store, and "fixedbacked" is fixed with
// one. Odd seeds have chunks for the sliding window, and on the CPU a latent.
CacheOptions OptionsFor(const std::string& kind, int seed) {
  const bool fixed = kind.starts_with("fixed");
  CacheOptions options = {
      .layers = {{.query_heads = 4,
                  .kv_heads = 2,
                  .head_dim = 16,
                  .rope_frequencies = {1, 0.1}},
                 {.query_heads = 1,
                  .kv_heads = 1,
                  .head_dim = 24,
                  .value_dim = 12,
                  .soft_cap = 5,
                  .sliding_window = 70,
                  .sink_logits = {1}}},
      .budget = fixed ? "200KiB" : "128KiB",
      .policy = fixed              ? "fixed"
                : kind == "backed" ? "adaptive"
                                   : kind,
      .hot_dtype = DType::kF32,
      .sink_tokens = std::array{4, 0, 37, 5}[seed % 4],
      .recent_tokens = std::array{32, 0, 40}[seed % 3],
      .kv_types = fixed ? "tide4/tide8,int2/tide2" : "",
      .rewind_tokens = std::array{1000, 1000, 0, 100, 0}[seed % 5]};
  if (kind == "qevict" || kind == "evict") options.budget = "40KiB";
  if (kind.ends_with("backed")) {
    options.backing = seed % 2 == 0 ? kMemoryBacking : ::testing::TempDir();
    if (seed % 4 == 1) options.backing_limit = "100KiB";
  }
  if (seed % 2 == 1) {
    options.layers[0].latent = test::OnCpu();
    options.layers[1].attention_chunk =
        std::exchange(options.layers[1].sliding_window, 0);
  }
  if (test::OnCpu()) return options;
  // The least head size that a GPU takes is about four times those.
  for (LayerOptions& layer : options.layers) {
    layer.head_dim = layer.value_dim = 64;
  }
  options.budget = std::to_string(4 * ParseBytes("", options.budget).value());
  return options;
}

// A cache and its model. On the CPU it also has a *copy*, which shares nothing,
// is given the same calls, and must give the same bits.
class Branch {
 public:
  Branch(Cache cache, NaiveModel model, int64_t usual_budget, unsigned seed)
      : cache_(std::move(cache)),
        model_(std::move(model)),
        usual_budget_(usual_budget),
        random_(seed) {
    if (test::OnCpu()) copy_ = Loaded(test::NewPool({.threads = 1}));
  }

  Branch Fork() {
    return {cache_.Fork().value(), model_, usual_budget_,
            static_cast<unsigned>(random_())};
  }
  // The most windows that have been warm or cold at once.
  int64_t compressed() const { return compressed_; }

  void PlayOne() {
    const int choice = Between(0, 99);
    if (choice < 40) {
      Step(1);
    } else if (choice < 65) {
      Step(Between(2, 40));
    } else if (choice < 72) {
      Step(Between(100, 300));
    } else if (choice < 77) {
      HalfStep(Between(0, 1) == 0 ? Between(1, 40) : Between(100, 200));
    } else if (choice < 83) {
      Truncate(std::max<int64_t>(0, length() - Between(0, 45)));
    } else if (choice < 88) {
      Truncate(length() * Between(0, 100) / 100);
    } else if (choice < 93) {
      SetPinned(choice < 91);
    } else if (choice < 96) {
      Try([budget = std::to_string(usual_budget_ * Between(60, 140) / 100)](
              Cache& cache) {
        return cache.SetBudget(budget);
      }).IgnoreError();
    } else {
      Cache twin = choice < 98 ? cache_.Fork().value() : Loaded(cache_.pool());
      cache_.Reset();  // The twin must not depend on it.
      cache_ = std::move(twin);
    }
    model_.Follow(cache_);
    const CacheStats stats = cache_.stats();
    compressed_ =
        std::max(compressed_, stats.warm_windows + stats.cold_windows);
    if (copy_.has_value()) {
      EXPECT_TRUE(cache_.Save().value() == copy_->Save().value());
      // Every state that can be reached can be loaded.
      EXPECT_THAT(Cache::Load(cache_.Save().value(), copy_->pool()).status(),
                  IsOk());
    }
  }

 private:
  int Between(int least, int most) {
    return std::uniform_int_distribution(least, most)(random_);
  }
  int64_t length() const { return model_.length(0); }
  bool is_fixed() const { return cache_.options().policy == "fixed"; }

  Cache Loaded(const Pool& pool) const {
    return Cache::Load(cache_.Save().value(), pool, {},
                       cache_.options().backing)
        .value();
  }

  // Gives `call(cache)`, which must change nothing if it fails.
  template <typename Work>
  absl::Status Try(const Work& call) {
    const std::string before = Fingerprint(cache_);
    absl::Status status = call(cache_);
    if (copy_.has_value()) {
      EXPECT_EQ(call(*copy_), status);
    }
    if (!status.ok()) {
      EXPECT_EQ(Fingerprint(cache_), before);
    }
    return status;
  }

  absl::Status Attend(int layer, int tokens) {
    Call call = Call::Gaussian(cache_.options().layers[layer], tokens, random_);
    for (float& q : call.queries.data) q *= 1.5F;
    Call for_copy = call;
    absl::Status status = Try([&](Cache& cache) {
      return (&cache == &cache_ ? call : for_copy).On(cache, layer);
    });
    if (!status.ok()) return status;
    EXPECT_TRUE(!copy_.has_value() || call.output.data == for_copy.output.data);
    model_.Attend(layer, call, cache_);
    model_.Follow(cache_);
    return status;
  }

  // Only the fixed policy can run out, and then at the first layer.
  bool Begin(int layer, int tokens) {
    const absl::Status status = Attend(layer, tokens);
    EXPECT_TRUE(status.ok() ||
                (is_fixed() && absl::IsResourceExhausted(status)))
        << status;
    return status.ok();
  }

  void Step(int tokens) {
    if (!Begin(0, tokens)) return;
    EXPECT_THAT(Attend(1, tokens), IsOk());
  }

  void HalfStep(int tokens) {
    const int layer = Between(0, 1);
    if (!Begin(layer, tokens)) return;
    if (Between(0, 9) == 0) cache_ = Loaded(cache_.pool());  // With a warning.
    const Cache bystander = cache_.Fork().value();
    if (Truncate(cache_.stats().whole_tokens)) return;
    EXPECT_TRUE(is_fixed());  // With no room to keep what has slid out.
    EXPECT_THAT(Attend(1 - layer, tokens), IsOk());
  }

  bool Truncate(int64_t tokens) {
    const bool lacks = model_.SlidingLayerLacksTokens(tokens);
    const absl::Status status =
        Try([&](Cache& cache) { return cache.Truncate(tokens); });
    if (status.ok()) {
      // Other policies delete what a sliding layer could see, too.
      EXPECT_FALSE(lacks && is_fixed());
      model_.Truncate(tokens);
    } else {
      EXPECT_TRUE(absl::IsOutOfRange(status)
                      ? lacks
                      : absl::IsResourceExhausted(status))
          << status;
    }
    return status.ok();
  }

  void SetPinned(bool pinned) {
    const int start = Between(0, static_cast<int>(length()) + 40);
    const int end = start + Between(1, pinned ? 40 : 400);
    const absl::Status status = Try([&](Cache& cache) {
      return pinned ? cache.Pin(start, end) : cache.Unpin(start, end);
    });
    if (status.ok()) model_.SetPinned(start, end, pinned);
  }

  Cache cache_;
  std::optional<Cache> copy_;
  NaiveModel model_;
  int64_t usual_budget_;
  test::Random random_;
  int64_t compressed_ = 0;
};

class ModelTest
    : public ::testing::TestWithParam<std::tuple<std::string, int>> {};

// KVTIDE_TEST_SEEDS asks for a longer search.
int Seeds() {
  const char* asked = std::getenv("KVTIDE_TEST_SEEDS");
  return asked == nullptr ? 2 : std::stoi(asked);
}

INSTANTIATE_TEST_SUITE_P(
    Policies, ModelTest,
    ::testing::Combine(::testing::Values("adaptive", "backed", "qevict",
                                         "evict", "recent", "fixed",
                                         "fixedbacked"),
                       ::testing::Range(0, Seeds())),
    [](const auto& info) {
      return std::get<0>(info.param) + std::to_string(std::get<1>(info.param));
    });

TEST_P(ModelTest, RandomOperationsAgree) {
  const auto& [kind, seed] = GetParam();
  // Extents of a few pages, so that blocks land in many of them.
  const Pool pool = test::NewPool(
      {.threads = 2, .extent_bytes = test::OnCpu() ? 12 << 10 : 48 << 10});
  Cache first = Cache::Create(OptionsFor(kind, seed), pool).value();
  const NaiveModel blank(first.options());
  const int64_t budget = first.stats().budget_bytes;
  std::list<Branch> branches;
  branches.emplace_back(std::move(first), blank, budget, seed);
  test::Random random(seed);
  int64_t compressed = 0;
  for (int round = 0; round < (test::OnCpu() ? 12 : 6) && !HasFailure();
       ++round) {
    std::vector<std::jthread> threads;
    for (Branch& branch : branches) {
      threads.emplace_back([&branch] {
        for (int i = 0; i < 10 && !HasFailure(); ++i) branch.PlayOne();
      });
      if (!test::OnCpu()) threads.clear();  // The emulator has one thread.
    }
    threads.clear();
    const auto any = [&] {
      return std::next(branches.begin(), random() % branches.size());
    };
    for (const Branch& branch : branches)
      compressed = std::max(compressed, branch.compressed());
    branches.push_back(any()->Fork());
    while (branches.size() > 2 + random() % 2) branches.erase(any());
  }
  EXPECT_GT(compressed, 30);
  branches.clear();
  EXPECT_EQ(pool.held_bytes(), 0);
}

}  // namespace
}  // namespace kvtide
