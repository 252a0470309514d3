// The C interface gives what the C++ one does, and refuses what C can get
// wrong.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "c/kvtide.h"
#include "cachemgr/cache.h"
#include "tests/support/calls.h"
#include "tests/support/rows.h"

namespace kvtide::test {
namespace {

using testing::HasSubstr;

using CacheHandle = std::unique_ptr<kvtide_cache, decltype(&kvtide_cache_free)>;

MATCHER_P2(Fails, code, text, "") {
  *result_listener << kvtide_last_error();
  return arg == code &&
         std::string(kvtide_last_error()).find(text) != std::string::npos;
}

struct Inputs {
  Inputs(int64_t tokens, Random& random)
      : queries(Rows::Gaussian(tokens, 4, 64, random)),
        keys(Rows::Gaussian(tokens, 2, 64, random)),
        values(Rows::Gaussian(tokens, 2, 32, random)),
        output(tokens, 4, 32) {}

  kvtide_request For(kvtide_cache* cache) {
    kvtide_request request = KVTIDE_REQUEST_INIT;
    request.cache = cache;
    request.tokens = queries.view().tokens;
    request.queries.data = queries.data.data();
    request.keys.data = keys.data.data();
    request.values.data = values.data.data();
    request.output.data = output.data.data();
    return request;
  }

  Rows queries;
  Rows keys;
  Rows values;
  Rows output;
};

class CInterface : public testing::Test {
 protected:
  CInterface() {
    layer_.query_heads = 4;
    layer_.kv_heads = 2;
    layer_.head_dim = 64;
    layer_.value_dim = 32;
    options_.layers = &layer_;
    options_.layer_count = 1;
    options_.budget = "96KiB";
    EXPECT_EQ(kvtide_pool_create(nullptr, &pool_), KVTIDE_OK);
  }
  ~CInterface() override { kvtide_pool_free(pool_); }

  static CacheHandle Own(kvtide_cache* cache) {
    return {cache, kvtide_cache_free};
  }

  kvtide_code TryCreate() {
    kvtide_cache* cache = nullptr;
    const kvtide_code code = kvtide_cache_create(pool_, &options_, &cache);
    EXPECT_EQ(Own(cache) != nullptr, code == KVTIDE_OK);
    return code;
  }

  CacheHandle Create() {
    kvtide_cache* cache = nullptr;
    EXPECT_EQ(kvtide_cache_create(pool_, &options_, &cache), KVTIDE_OK)
        << kvtide_last_error();
    return Own(cache);
  }

  std::vector<float> Attend(const CacheHandle& cache, Inputs inputs) {
    kvtide_request request = inputs.For(cache.get());
    EXPECT_EQ(kvtide_attend(pool_, 0, &request, 1, nullptr), KVTIDE_OK)
        << kvtide_last_error();
    return inputs.output.data;
  }

  static kvtide_stats Stats(const CacheHandle& cache) {
    kvtide_stats stats = KVTIDE_STATS_INIT;
    EXPECT_EQ(kvtide_cache_stats(cache.get(), &stats), KVTIDE_OK);
    return stats;
  }

  Random random_{3};
  kvtide_pool* pool_ = nullptr;
  kvtide_layer layer_ = KVTIDE_LAYER_INIT;
  kvtide_cache_options options_ = KVTIDE_CACHE_OPTIONS_INIT;
};

TEST_F(CInterface, GivesTheBitsAndTheStatisticsOfCache) {
  const std::vector<float> sinks = {0, 1, 2, 3};
  layer_.sink_logits = sinks.data();
  layer_.soft_cap = 5;
  layer_.scale = 0.2F;
  options_.sink_tokens = 0;
  options_.recent_tokens = 8;
  options_.hot_dtype = "bf16";
  options_.backing = "memory";
  options_.backing_limit = "200KiB";
  const CacheHandle cache = Create();
  Cache peer = *Cache::Create({.layers = {{4, 2, 64, 32, 0.2F, 5, 0, sinks}},
                               .budget = "96KiB",
                               .hot_dtype = DType::kBF16,
                               .sink_tokens = 0,
                               .recent_tokens = 8,
                               .backing = "memory",
                               .backing_limit = "200KiB"});
  for (const int tokens : {700, 1, 40}) {
    Inputs in(tokens, random_);
    ASSERT_TRUE(peer.Attend(0, in.queries.view(),
                            {in.keys.view(), in.values.view()},
                            in.output.mutable_view())
                    .ok());
    const std::vector<float> expected = in.output.data;
    in.output = Rows(tokens, 4, 32);
    EXPECT_EQ(Attend(cache, in), expected);
  }
  const kvtide_stats stats = Stats(cache);
  EXPECT_EQ(stats.tokens_seen, 741);
  EXPECT_EQ(stats.used_bytes, peer.stats().used_bytes);
  EXPECT_EQ(stats.warm_windows, peer.stats().warm_windows);
  EXPECT_EQ(stats.backing_limit_bytes, 200 << 10);
  EXPECT_EQ(stats.index_limit_bytes, peer.stats().index_limit_bytes);

  int64_t count = 741;
  KeptRows rows = {std::vector<int64_t>(count), std::vector<float>(count * 64),
                   std::vector<float>(count * 32)};
  const auto read = [&] {
    return kvtide_cache_read(cache.get(), 0, 1, &count, rows.positions.data(),
                             rows.keys.data(), rows.values.data());
  };
  ASSERT_EQ(read(), KVTIDE_OK);
  rows.values.resize(count * 32);
  EXPECT_EQ(rows.values, peer.Read(0, 1)->values);
  --count;
  EXPECT_THAT(read(), Fails(KVTIDE_OUT_OF_RANGE, "the head keeps"));
}

TEST_F(CInterface, ForksAndSnapshotsGoOnAlike) {
  options_.model_id = "a model";
  std::vector<CacheHandle> caches;
  caches.push_back(Create());
  Attend(caches[0], Inputs(600, random_));
  kvtide_cache* first = caches[0].get();
  ASSERT_EQ(kvtide_cache_truncate(first, 555), KVTIDE_OK);
  kvtide_snapshot* saved = nullptr;
  ASSERT_EQ(kvtide_cache_save(first, &saved), KVTIDE_OK);
  const std::string bytes(static_cast<const char*>(kvtide_snapshot_data(saved)),
                          kvtide_snapshot_size(saved));
  kvtide_snapshot_free(saved);
  const std::string path = testing::TempDir() + "c-interface.kvtide";
  ASSERT_EQ(kvtide_cache_save_file(first, path.c_str()), KVTIDE_OK);

  std::array<kvtide_cache*, 3> made{};
  ASSERT_EQ(kvtide_cache_fork(first, &made[0]), KVTIDE_OK);
  EXPECT_THAT(kvtide_cache_load(pool_, bytes.data(), bytes.size(), "another",
                                nullptr, &made[1]),
              Fails(KVTIDE_FAILED_PRECONDITION, "another"));
  EXPECT_EQ(kvtide_cache_load(pool_, bytes.data(), bytes.size() - 1, nullptr,
                              nullptr, &made[1]),
            KVTIDE_DATA_LOSS);
  ASSERT_EQ(kvtide_cache_load(pool_, bytes.data(), bytes.size(), "a model",
                              nullptr, &made[1]),
            KVTIDE_OK);
  ASSERT_EQ(
      kvtide_cache_load_file(pool_, path.c_str(), nullptr, nullptr, &made[2]),
      KVTIDE_OK);
  std::remove(path.c_str());
  for (kvtide_cache* cache : made) caches.push_back(Own(cache));
  caches.push_back(Create());
  ASSERT_EQ(
      kvtide_cache_restore(caches.back().get(), bytes.data(), bytes.size()),
      KVTIDE_OK);

  const Inputs next(50, random_);
  const std::vector<float> expected = Attend(caches[0], next);
  for (size_t i = 1; i < caches.size(); ++i) {
    EXPECT_EQ(Attend(caches[i], next), expected) << i;
  }
}

TEST_F(CInterface, PinsBudgetsAndResets) {
  const CacheHandle cache = Create();
  ASSERT_EQ(kvtide_cache_pin(cache.get(), 4, 100), KVTIDE_OK);
  Attend(cache, Inputs(900, random_));
  EXPECT_GT(kvtide_pool_held_bytes(pool_), 0);
  EXPECT_EQ(kvtide_cache_set_budget(cache.get(), "60KiB"),
            KVTIDE_RESOURCE_EXHAUSTED);
  ASSERT_EQ(kvtide_cache_unpin(cache.get(), 4, 100), KVTIDE_OK);
  ASSERT_EQ(kvtide_cache_set_budget(cache.get(), "60KiB"), KVTIDE_OK);
  EXPECT_LE(Stats(cache).used_bytes, 60 << 10);
  ASSERT_EQ(kvtide_cache_reset(cache.get()), KVTIDE_OK);
  EXPECT_EQ(Stats(cache).tokens_seen, 0);
}

TEST_F(CInterface, EachRequestOfABatchHasItsOwnCodeAndCause) {
  const std::array caches = {Create(), Create(), Create()};
  Inputs good(5, random_);
  Inputs bad(5, random_);
  bad.keys.data[7] = NAN;
  std::array batch = {good.For(nullptr), bad.For(caches[0].get()),
                      good.For(caches[1].get()), bad.For(caches[2].get())};
  batch[3].values.dtype = 258;
  EXPECT_THAT(kvtide_attend(pool_, 0, batch.data(), batch.size(), nullptr),
              Fails(KVTIDE_INVALID_ARGUMENT, "cache is NULL"));
  EXPECT_EQ(batch[1].code, KVTIDE_INVALID_ARGUMENT);
  EXPECT_THAT(kvtide_request_error(1), HasSubstr("keys"));
  EXPECT_EQ(batch[2].code, KVTIDE_OK);
  EXPECT_STREQ(kvtide_request_error(2), "");
  EXPECT_THAT(kvtide_request_error(3), HasSubstr("dtype is 258"));
  EXPECT_EQ(Stats(caches[0]).tokens_seen, 0);
  EXPECT_EQ(Stats(caches[1]).tokens_seen, 5);
  EXPECT_THAT(kvtide_attend(pool_, 1, &batch[2], 1, nullptr),
              Fails(KVTIDE_INVALID_ARGUMENT, "layer is 1"));
}

TEST_F(CInterface, RefusesNullsAndStructsOfAnotherSize) {
  EXPECT_THAT(kvtide_cache_truncate(nullptr, 0),
              Fails(KVTIDE_INVALID_ARGUMENT, "cache is NULL"));
  EXPECT_THAT(kvtide_attend(pool_, 0, nullptr, 1, nullptr),
              Fails(KVTIDE_INVALID_ARGUMENT, "requests is NULL"));
  kvtide_stats unsized = {};
  EXPECT_THAT(kvtide_cache_stats(Create().get(), &unsized),
              Fails(KVTIDE_INVALID_ARGUMENT, "_INIT macro"));
  layer_.struct_size += 8;
  EXPECT_THAT(TryCreate(),
              Fails(KVTIDE_INVALID_ARGUMENT, "as new as the header"));
  options_.layers = nullptr;
  EXPECT_THAT(TryCreate(), Fails(KVTIDE_INVALID_ARGUMENT, "layers is NULL"));
}

TEST_F(CInterface, BadOptionsNameTheirCause) {
  options_.budget = "1KiB";
  EXPECT_THAT(TryCreate(), Fails(KVTIDE_OUT_OF_RANGE, "raise budget"));
  EXPECT_EQ(kvtide_cache_options_check(pool_, &options_), KVTIDE_OK);
  options_.policy = "newest";
  EXPECT_THAT(kvtide_cache_options_check(pool_, &options_),
              Fails(KVTIDE_INVALID_ARGUMENT, "newest"));
  options_.profile = KVTIDE_TESTDATA "/trace-v1.safetensors";
  EXPECT_THAT(TryCreate(),
              Fails(KVTIDE_INVALID_ARGUMENT, "safetensors: not JSON"));
}

TEST_F(CInterface, LentThreadsDoTheWorkAndChangeNoBit) {
  const Inputs inputs(300, random_);
  const std::vector<float> expected = Attend(Create(), inputs);
  int loans = 0;
  kvtide_pool_options options = KVTIDE_POOL_OPTIONS_INIT;
  options.threads = 3;
  options.run_context = &loans;
  options.run = [](void* context, int32_t threads, void (*work)(void*),
                   void* argument) {
    ++*static_cast<int*>(context);
    EXPECT_LE(threads, 3);
    std::vector<std::jthread> lent(threads);
    for (std::jthread& thread : lent) thread = std::jthread(work, argument);
  };
  kvtide_pool_free(pool_);
  ASSERT_EQ(kvtide_pool_create(&options, &pool_), KVTIDE_OK);
  EXPECT_EQ(Attend(Create(), inputs), expected);
  EXPECT_GT(loans, 0);
}

TEST_F(CInterface, ServesLatentChunkedAndSharingLayersAsTheLibraryDoes) {
  layer_.latent = 1;
  layer_.attention_chunk = 30;
  kvtide_layer layers[] = {layer_, layer_};
  layers[1].shares_layer = 0;
  options_.layers = layers;
  options_.layer_count = 2;
  options_.budget = "1MiB";
  const CacheHandle cache = Create();
  const LayerOptions shape = {.query_heads = 4,
                              .kv_heads = 2,
                              .head_dim = 64,
                              .value_dim = 32,
                              .attention_chunk = 30,
                              .latent = true};
  Cache library = Cache::Create({.layers = {shape}, .budget = "1MiB"}).value();
  Random random(0);
  Inputs inputs(50, random);
  inputs.queries = Rows::Gaussian(50, 4, 96, random);
  Call call = {inputs.queries, inputs.keys, inputs.values, inputs.output};
  ASSERT_TRUE(call.On(library, 0).ok());
  for (const int layer : {0, 1}) {
    kvtide_request request = inputs.For(cache.get());
    ASSERT_EQ(kvtide_attend(pool_, layer, &request, 1, nullptr), KVTIDE_OK);
    EXPECT_EQ(inputs.output.data, call.output.data);
    EXPECT_EQ(Stats(cache).tokens_seen, 50 * layer);
  }
}

}  // namespace
}  // namespace kvtide::test
