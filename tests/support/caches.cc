#include "tests/support/caches.h"

#include <algorithm>
#include <functional>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace kvtide::test {
namespace {

size_t Hash(const std::vector<float>& values) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(values.data()),
       values.size() * sizeof(float)});
}

}  // namespace

CacheOptions SmallOptions(const std::string& policy, int tokens) {
  const LayerOptions layer = {.query_heads = 4, .kv_heads = 2, .head_dim = 64};
  return {.layers = {layer, layer},
          .budget = "100%",
          .max_tokens = tokens,
          .policy = policy};
}

Cache NewCache(const CacheOptions& options) {
  return Cache::Create(options, NewPool()).value();
}

std::vector<float> Feed(Cache& cache, int64_t tokens, int64_t chunk,
                        Random& random) {
  std::vector<float> outputs;
  const std::vector<LayerOptions>& layers = cache.options().layers;
  for (; tokens > 0; tokens -= chunk) {
    for (int l = 0; l < std::ssize(layers); ++l) {
      Call call = Call::Gaussian(layers[l], std::min(chunk, tokens), random);
      EXPECT_THAT(call.On(cache, l), IsOk());
      outputs.insert(outputs.end(), call.output.data.begin(),
                     call.output.data.end());
    }
  }
  return outputs;
}

std::string Fingerprint(const Cache& cache) {
  const CacheStats stats = cache.stats();
  std::string text = absl::StrCat(stats.tokens_seen, " ", stats.used_bytes, " ",
                                  stats.peak_bytes, " ", stats.demotions, " ",
                                  stats.promotions);
  const std::vector<LayerOptions>& layers = cache.options().layers;
  for (int l = 0; l < std::ssize(layers); ++l) {
    for (int h = 0; h < layers[l].kv_heads; ++h) {
      const KeptRows rows = cache.Read(l, h).value();
      const std::vector<TierSpan> spans = cache.Tiers(l, h).value();
      std::vector<float> scores;
      for (const TierSpan& span : spans) {
        absl::StrAppend(&text, " ", span.end, span.key_type, span.value_type);
        scores.push_back(span.score);
      }
      absl::StrAppend(&text, " ", Hash(rows.keys), " ", Hash(rows.values), " ",
                      Hash(scores), "\n");
    }
  }
  return text;
}

TierSpan SpanAt(const Cache& cache, int layer, int head, int64_t position) {
  const std::vector<TierSpan> spans = cache.Tiers(layer, head).value();
  for (const TierSpan& span : spans) {
    if (position < span.end) return span;
  }
  ADD_FAILURE() << "no span holds position " << position;
  return {};
}

}  // namespace kvtide::test
