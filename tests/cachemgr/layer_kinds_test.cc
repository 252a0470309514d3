// Latent, wide, chunked and sharing layers, and what a budget means for them.

#include <algorithm>
#include <iterator>
#include <string>
#include <vector>

#include "tests/support/caches.h"

namespace kvtide {
namespace {

using absl::StatusCode;
using test::Call;
using test::FailsWith;
using test::Fingerprint;
using test::IsOk;
using test::NewCache;
using test::Random;

LayerOptions Plain() {
  return {.query_heads = 2, .kv_heads = 1, .head_dim = 64};
}
LayerOptions Latent() {
  return {.query_heads = 3,
          .kv_heads = 1,
          .head_dim = 64,
          .value_dim = 512,
          .latent = true};
}
LayerOptions Wide() {
  return {.query_heads = 2, .kv_heads = 1, .head_dim = 512};
}
LayerOptions Chunked() {
  return {
      .query_heads = 2, .kv_heads = 1, .head_dim = 64, .attention_chunk = 200};
}
LayerOptions Sliding() {
  return {
      .query_heads = 4, .kv_heads = 2, .head_dim = 64, .sliding_window = 40};
}
LayerOptions Sharing(LayerOptions layer, int shared) {
  layer.shares_layer = shared;
  return layer;
}

// As Gemma has them, but for a layer of its own between.
std::vector<LayerOptions> SharingLayers() {
  std::vector layers = {Sliding(),
                        Plain(),
                        Sharing(Sliding(), 0),
                        Plain(),
                        Sharing(Plain(), 1),
                        Sharing(Sliding(), 0)};
  layers[4].sink_logits = {1, 3};
  return layers;
}

// A step of every layer. Those that share are given the same rows.
std::vector<Call> Step(Cache& cache, int tokens, Random& random) {
  std::vector<Call> calls;
  for (const LayerOptions& layer : cache.options().layers) {
    Call call = Call::Gaussian(layer, tokens, random);
    if (layer.shares_layer.has_value()) {
      call.keys = calls[*layer.shares_layer].keys;
      call.values = calls[*layer.shares_layer].values;
    }
    EXPECT_THAT(call.On(cache, std::ssize(calls)), IsOk());
    calls.push_back(std::move(call));
  }
  return calls;
}

std::vector<float> Outputs(Cache& cache, int tokens, Random random) {
  std::vector<float> outputs;
  for (const Call& call : Step(cache, tokens, random))
    std::ranges::copy(call.output.data, std::back_inserter(outputs));
  return outputs;
}

void ExpectDense(const std::vector<LayerOptions>& layers,
                 const std::vector<int>& steps) {
  Cache cache =
      NewCache({.layers = layers, .budget = "1GiB", .hot_dtype = DType::kF32});
  Random random(1);
  std::vector<KeptRows> rows(layers.size());  // Of the first KV head.
  for (const int tokens : steps) {
    std::vector<Call> calls = Step(cache, tokens, random);
    for (size_t l = 0; l < layers.size(); ++l) {
      for (int t = 0; t < tokens; ++t) {
        rows[l].positions.push_back(std::ssize(rows[l].positions));
        std::ranges::copy(calls[l].keys.Row(t, 0),
                          std::back_inserter(rows[l].keys));
        std::ranges::copy(calls[l].values.Row(t, 0),
                          std::back_inserter(rows[l].values));
        const test::DenseResult dense = test::DenseAttention(
            cache.options().layers[l], 1, calls[l].queries.Row(t, 1),
            rows[l].positions.back(), rows[l]);
        ASSERT_LT(test::RelativeError(calls[l].output.Row(t, 1), dense.output),
                  1e-4)
            << "layer " << l << " at " << rows[l].positions.back();
      }
    }
  }
  EXPECT_EQ(cache.stats().whole_tokens, std::ssize(rows[0].positions));
}

void ExpectAWholeLife(const std::vector<LayerOptions>& layers,
                      const std::string& budget,
                      const std::string& backing = "") {
  Cache cache = NewCache({.layers = layers,
                          .budget = budget,
                          .backing = backing,
                          .rewind_tokens = 200});
  Random random(2);
  for (const int tokens : {3, 150, 1, 240, 1, 1}) Step(cache, tokens, random);
  EXPECT_GT(cache.stats().warm_windows, 0);

  Cache fork = cache.Fork().value();
  Cache loaded =
      Cache::Load(cache.Save().value(), test::NewPool(), {.layers = layers})
          .value();
  std::vector<std::vector<float>> outputs;
  for (Cache* each : {&cache, &fork, &loaded}) {
    ASSERT_THAT(each->Truncate(230), IsOk());
    outputs.push_back(Outputs(*each, 9, random));
    EXPECT_EQ(outputs.back(), outputs.front());
    EXPECT_EQ(each->stats().whole_tokens, 239);
    EXPECT_LE(each->stats().peak_bytes, each->stats().budget_bytes);
  }
}

TEST(LayerKinds, LatentWideAndChunkedLayersAttendAsDenseAttentionDoes) {
  ExpectDense({Latent(), Wide(), Chunked()}, {2, 1, 190, 1, 30, 1});
}

TEST(LayerKinds, SharingLayersSeeAllThatALongStepSlidesPast) {
  ExpectDense(SharingLayers(), {2, 1, 150, 1, 9});
}

TEST(LayerKinds, SharingLayersHoldABudgetForkTruncateAndLoad) {
  ExpectAWholeLife(SharingLayers(), "220KiB");
}

TEST(LayerKinds, OthersHoldABudgetForkTruncateAndLoad) {
  ExpectAWholeLife({Latent()}, "380KiB");
  ExpectAWholeLife({Latent(), Sharing(Latent(), 0)}, "340KiB", kMemoryBacking);
  ExpectAWholeLife({Wide()}, "560KiB");
  ExpectAWholeLife({Chunked()}, "56KiB");
}

TEST(LayerKinds, SharingLayersHoldNothingAndAddToTheScoresOfWhatTheyShare) {
  Cache alone = NewCache({.layers = {Plain()}, .budget = "1GiB"});
  Cache shared =
      NewCache({.layers = {Plain(), Sharing(Plain(), 0)}, .budget = "1GiB"});
  Random random(3);
  float before = 0;
  for (const int tokens : {100, 1}) {
    before = tokens == 1 ? test::SpanAt(alone, 0, 0, 50).score : 0;
    Call call = Call::Gaussian(alone.options().layers[0], tokens, random);
    ASSERT_THAT(call.On(alone, 0), IsOk());
    ASSERT_THAT(call.On(shared, 0), IsOk());
    EXPECT_EQ(shared.tokens_seen(), alone.tokens_seen() - tokens);
    ASSERT_THAT(call.On(shared, 1), IsOk());
  }
  EXPECT_EQ(shared.stats().hot_bytes, alone.stats().hot_bytes);
  EXPECT_EQ(shared.Read(1, 0)->keys, alone.Read(0, 0)->keys);
  const float drawn = test::SpanAt(alone, 0, 0, 50).score - before;
  EXPECT_NEAR(test::SpanAt(shared, 1, 0, 50).score - before, 2 * drawn, 1e-3);
}

TEST(LayerKinds, SharingLayersUndoAStepThatStoppedAnywhere) {
  Cache cache = NewCache({.layers = SharingLayers(), .budget = "1GiB"});
  Random random(4);
  Step(cache, 70, random);
  Cache unbroken = cache.Fork().value();
  const std::vector<float> expected = Outputs(unbroken, 3, random);
  for (const int stop : {1, 4, 5}) {
    Cache broken = cache.Fork().value();
    for (int l = 0; l < stop; ++l) {
      Random other(l);
      ASSERT_THAT(
          Call::Gaussian(cache.options().layers[l], 40, other).On(broken, l),
          IsOk());
    }
    ASSERT_THAT(broken.Truncate(broken.stats().whole_tokens), IsOk());
    EXPECT_EQ(Outputs(broken, 3, random), expected) << stop;
  }
}

TEST(LayerKinds, AChunkedLayerDropsOldChunksAndSaysHowFarTruncationReaches) {
  Cache cache = NewCache({.layers = {Chunked()}, .budget = "1GiB"});
  Random random(5);
  test::Feed(cache, 500, 100, random);
  EXPECT_EQ(test::SpanAt(cache, 0, 0, 387).tier, Tier::kCold);
  EXPECT_THAT(cache.Truncate(399),
              FailsWith(StatusCode::kOutOfRange, "chunks of 200"));
  EXPECT_THAT(cache.Truncate(399),
              FailsWith(StatusCode::kOutOfRange, "back to 400"));
  EXPECT_THAT(cache.Truncate(400), IsOk());
}

// A latent's noise is in the logits too, which can make coarse codes worse than
// none.
TEST(LayerKinds, ALatentWithLargeLogitsIsNotGivenTwoBits) {
  for (const float size : {1.0F, 12.0F}) {
    Cache cache = NewCache({.layers = {Latent()}, .budget = "380KiB"});
    Random random(6);
    for (int step = 0; step < 8; ++step) {
      Call call = Call::Gaussian(cache.options().layers[0], 100, random);
      for (size_t i = 0; i < call.queries.data.size(); ++i)
        call.queries.data[i] *= i % 576 < 512 ? size : 1;
      ASSERT_THAT(call.On(cache, 0), IsOk());
    }
    const int64_t coarse = std::ranges::count(cache.Tiers(0, 0).value(),
                                              "tide2", &TierSpan::value_type);
    EXPECT_EQ(coarse == 0, size > 1) << coarse;
  }
}

TEST(LayerKinds, APercentageIsOfWhatASixteenBitCacheWouldHold) {
  const auto dense = [](const std::vector<LayerOptions>& layers) {
    return NewCache({.layers = layers, .budget = "100%", .max_tokens = 10'000})
        .stats()
        .budget_bytes;
  };
  EXPECT_EQ(dense({Latent()}), 10'000 * 576 * 2);
  EXPECT_EQ(dense({Chunked(), Plain()}), 10'200 * 256);
  EXPECT_EQ(dense(SharingLayers()), (2 * 40 + 20'000) * 256);
  EXPECT_EQ(dense({Sliding(), Wide()}), 40 * 512 + 10'000 * 2048);
  // Programs and snapshots rely on this.
  EXPECT_EQ(dense({Sliding(), Plain()}), 10'000 * (512 + 256));
}

TEST(LayerKinds, WhatCannotBeMeantIsRefusedByName) {
  const auto refuses = [](const std::vector<LayerOptions>& layers,
                          const char* why) {
    EXPECT_THAT(Cache::Create({.layers = layers, .budget = "1GiB"}).status(),
                FailsWith(StatusCode::kInvalidArgument, why));
  };
  refuses({Sharing(Plain(), 0)},
          "layer 0: shares_layer is 0, but must be an earlier");
  refuses({Plain(), Sharing(Plain(), -1)}, "must be an earlier layer");
  refuses({Plain(), Sharing(Plain(), 0), Sharing(Plain(), 1)},
          "no keys of its own");
  refuses({Plain(), Sharing(Chunked(), 0)}, "another attention_chunk");
  LayerOptions both = Chunked();
  both.sliding_window = 5;
  refuses({both}, "both set");

  Cache cache = NewCache({.layers = {Latent()}, .budget = "1GiB"});
  const std::string before = Fingerprint(cache);
  Random random(7);
  LayerOptions unabsorbed = Latent();
  unabsorbed.latent = false;
  EXPECT_THAT(Call::Gaussian(unabsorbed, 1, random).On(cache, 0),
              FailsWith(StatusCode::kInvalidArgument, "[1, 3, 576]"));
  EXPECT_EQ(Fingerprint(cache), before);
}

TEST(LosslessBudget, LosesNothingWhereAHundredPercentDoes) {
  for (const char* policy : {"adaptive", "recent"}) {
    for (const std::string budget : {"100%", " Lossless"}) {
      CacheOptions options = test::SmallOptions(policy, 600);
      options.budget = budget;
      Cache cache = NewCache(options);
      ASSERT_THAT(cache.Pin(10, 20), IsOk());
      const int64_t promised = cache.stats().lossless_tokens;
      EXPECT_EQ(promised >= 600, budget != "100%");
      Random random(8);
      const auto lost = [&] {
        return cache.stats().warm_windows + cache.stats().cold_windows;
      };
      test::Feed(cache, promised, 77, random);
      EXPECT_EQ(lost(), 0);
      test::Feed(cache, 1, 1, random);
      EXPECT_GT(lost(), 0);
    }
  }
}

TEST(LosslessBudget, NeedsALengthAndAPolicyThatGoesByWhatFits) {
  CacheOptions options = test::SmallOptions("fixed", 600);
  options.budget = "lossless";
  EXPECT_THAT(
      Cache::Create(options).status(),
      FailsWith(StatusCode::kInvalidArgument, "set policy to adaptive"));
  options.policy = "adaptive";
  options.max_tokens = 0;
  EXPECT_THAT(Cache::Create(options).status(),
              FailsWith(StatusCode::kInvalidArgument, "set max_tokens"));
}

}  // namespace
}  // namespace kvtide
