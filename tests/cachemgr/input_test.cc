// Bad input gets an error that names the cause, and changes nothing.

#include <cmath>
#include <functional>
#include <limits>
#include <string>

#include "cachemgr/size.h"
#include "tests/support/caches.h"

namespace kvtide {
namespace {

using test::Call;
using test::IsOk;

auto Invalid(const std::string& text) {
  return test::FailsWith(absl::StatusCode::kInvalidArgument, text);
}

absl::Status CreateWith(const std::function<void(CacheOptions&)>& change) {
  CacheOptions options = test::SmallOptions("adaptive", 1000);
  change(options);
  return Cache::Create(options).status();
}

TEST(Sizes, ReadAsPeopleTypeThem) {
  for (const auto& [text, bytes] :
       {std::pair<const char*, int64_t>{"64MiB", 64 << 20},
        {" 64 mb ", 64'000'000},
        {"1.5G", 3 << 29},
        {"2Ki", 2048},
        {"4.35kB", 4350},
        {"1e6", 1'000'000},
        {"100 B", 100}}) {
    EXPECT_EQ(ParseBytes("size", text).value_or(-1), bytes) << text;
  }
  for (const char* text :
       {"", "MiB", "12 parsecs", "1,5G", "1.2.3M", "nan", "inf"}) {
    EXPECT_THAT(ParseBytes("size", text).status(), Invalid("like 64MiB"))
        << text;
  }
  for (const char* text : {"0", "-5M", "1e30"}) {
    EXPECT_THAT(ParseBytes("size", text).status(), Invalid("must be from 1 B"))
        << text;
  }
  EXPECT_EQ(FormatBytes(512), "512 B");
  EXPECT_EQ(FormatBytes(1023 << 10), "1023 KiB");
  EXPECT_EQ(FormatBytes(3 << 19), "1.5 MiB");
}

TEST(Options, EachBadOneIsNamed) {
  EXPECT_THAT(CreateWith([](auto& o) { o.layers.clear(); }),
              Invalid("number of layers is 0"));
  EXPECT_THAT(CreateWith([](auto& o) { o.layers[1].kv_heads = 3; }),
              Invalid("layer 1: query_heads is 4"));
  EXPECT_THAT(CreateWith([](auto& o) { o.layers[0].kv_heads = 0; }),
              Invalid("kv_heads is 0"));
  EXPECT_THAT(CreateWith([](auto& o) { o.layers[0].head_dim = 513; }),
              Invalid("from 1 to 512"));
  EXPECT_THAT(CreateWith([](auto& o) { o.layers[0].scale = NAN; }),
              Invalid("scale is nan"));
  EXPECT_THAT(CreateWith([](auto& o) { o.layers[0].soft_cap = -1; }),
              Invalid("soft_cap"));
  EXPECT_THAT(CreateWith([](auto& o) { o.layers[0].sink_logits = {1}; }),
              Invalid("4 query heads"));
  EXPECT_THAT(
      CreateWith([](auto& o) { o.layers[0].rope_frequencies.resize(33); }),
      Invalid("rope"));
  EXPECT_THAT(CreateWith([](auto& o) { o.policy = "lru"; }),
              Invalid("adaptive, qevict"));
  EXPECT_THAT(CreateWith([](auto& o) { o.max_tokens = 0; }),
              Invalid("set max_tokens"));
  EXPECT_THAT(CreateWith([](auto& o) { o.budget = "-3%"; }),
              Invalid("positive number"));
  EXPECT_THAT(CreateWith([](auto& o) { o.sink_tokens = -1; }),
              Invalid("sink_tokens is -1"));
  EXPECT_THAT(CreateWith([](auto& o) { o.kv_types = "tide4"; }),
              Invalid("set policy to fixed"));
  EXPECT_THAT(
      CreateWith([](auto& o) { o.policy = "fixed", o.kv_types = "q3"; }),
      Invalid("tide4"));
  EXPECT_THAT(CreateWith([](auto& o) {
                o.policy = "fixed", o.kv_types = "f16,f16,f16";
              }),
              Invalid("3 entries"));
  EXPECT_THAT(
      CreateWith([](auto& o) { o.policy = "qevict", o.recent_tokens = 30; }),
      Invalid("multiple of 8"));
  EXPECT_THAT(Pool::Create({.threads = -1}).status(), Invalid("threads is -1"));
  for (const char* device : {"gpu", "cuda:", "cuda:-1", ""}) {
    EXPECT_THAT(Pool::Create({.device = device}).status(),
                Invalid("must be cpu, cuda or cuda:N"));
  }
  EXPECT_THAT(Pool::Create({.device = "cuda", .kernels = "avx2"}).status(),
              Invalid("leave kernels unset"));
  EXPECT_THAT(Pool::Create({.device = "cuda:999"}).status(),
              test::FailsWith(absl::StatusCode::kUnavailable,
                              "use the device \"cpu\""));
  EXPECT_THAT(Pool::Create({.kernels = "mmx"}).status(), Invalid("reference"));
}

TEST(Options, TheNamedMinimumBudgetIsExactlyEnough) {
  for (const char* policy : {"adaptive", "recent", "qevict"}) {
    CacheOptions options = test::SmallOptions(policy, 10);
    const std::string message(Cache::Create(options).status().message());
    const size_t at = message.find("minimum of ");
    ASSERT_NE(at, std::string::npos) << message;
    const int64_t minimum = std::stoll(message.substr(at + 11));
    options.budget = std::to_string(minimum - 1);
    EXPECT_FALSE(Cache::Create(options).ok());
    options.budget = std::to_string(minimum);
    Cache cache = Cache::Create(options).value();
    test::Random random(1);
    for (const int chunk : {1, 100, 7}) test::Feed(cache, 100, chunk, random);
    EXPECT_TRUE(options.policy == "qevict" ||
                cache.stats().peak_bytes <= minimum);
  }
}

TEST(Attend, RefusesBadCallsAndChangesNothing) {
  Cache cache = Cache::Create(test::SmallOptions("adaptive", 128)).value();
  test::Random random(1);
  test::Feed(cache, 200, 50, random);
  const std::string before = test::Fingerprint(cache);
  const auto attend = [&](int layer, const std::function<void(Call&)>& change) {
    Call call = Call::Gaussian(cache.options().layers[0], 3, random);
    change(call);
    return call.On(cache, layer);
  };
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  EXPECT_THAT(attend(2, [](Call&) {}),
              Invalid("layer is 2, but must be from 0 to 1"));
  EXPECT_THAT(attend(0, [](Call& c) { c.keys.tokens = 2; }),
              Invalid("keys has shape [2, 2, 64]"));
  EXPECT_THAT(attend(0, [](Call& c) { c.queries.heads = 2; }),
              Invalid("= [3, 4, 64]"));
  EXPECT_THAT(attend(0, [](Call& c) { c.output.dim = 8; }),
              Invalid("output has shape"));
  EXPECT_THAT(attend(1, [](Call& c) { c.values.data.back() = NAN; }),
              Invalid("values of layer 1 hold NaN"));
  EXPECT_THAT(attend(0, [](Call& c) { c.queries.data[5] = -kInfinity; }),
              Invalid("infinity"));
  EXPECT_THAT(attend(0, [](Call& c) { c.queries.data[5] = 1e30; }),
              Invalid("the limit is 1e+12"));
  EXPECT_THAT(cache.Pin(5, 2), Invalid("end is 2"));
  EXPECT_THAT(cache.Read(0, 2).status(), Invalid("kv_head is 2"));
  EXPECT_THAT(cache.Tiers(-1, 0).status(), Invalid("layer is -1"));
  EXPECT_THAT(Call::Gaussian(cache.options().layers[0], 0, random).On(cache, 0),
              IsOk());
  EXPECT_EQ(test::Fingerprint(cache), before);
}

}  // namespace
}  // namespace kvtide
