// Random operations on a cache and on a naive model of it.
//
// The model keeps a page of its own for every window, with no budget, slabs or
// batches. It learns from the cache only which format each window is now in,
// checks that the change was allowed, and recodes its own page to match. Rows,
// outputs and scores must then agree.

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "cachemgr/size.h"
#include "kernels/rope.h"
#include "tests/support/caches.h"
#include "tests/support/pages.h"

namespace kvtide {
namespace {

using kernels::Format;
using kernels::Role;
using test::Call;
using test::IsOk;
using test::OwnedPage;
using test::RelativeError;

const test::Rig& Coder() {
  static const auto* const rig = new test::Rig(test::NewBackend());
  return *rig;
}

// The keys or the values of one window.
struct ModelSide {
  // Changes format; `rows` then hold what the new page decodes to.
  void Become(const std::string& name, const kernels::PageShape& shape,
              bool keep_codes) {
    const Format format = kernels::FormatNamed(name).value();
    if (type == name) return;
    type = name;
    if (IsHot(format) && page.has_value()) {
      rows = page->As(Coder(), format).Decode(Coder());
      if (keep_codes) kept = page;
      page.reset();
      return;
    }
    if (kept.has_value()) {
      page = kept;
    } else {
      page = page ? page->As(Coder(), format)
                  : OwnedPage::Encode(Coder(), format, shape, rows);
    }
    rows = page->Decode(Coder());
  }

  std::string type = "f32";
  std::vector<float> rows;
  std::optional<OwnedPage> page;
  std::optional<OwnedPage> kept;
};

struct ModelWindow {
  int tokens = 0;
  ModelSide keys;
  ModelSide values;
  double score = 0;
};

class Model {
 public:
  explicit Model(const CacheOptions& options)
      : options_(options),
        paper_(options.policy == "qevict" || options.policy == "evict"),
        sinks_(options.sink_tokens.value_or(0)),
        window_(paper_ ? 8 : 32) {}

  int64_t length() const { return length_; }
  int64_t longest() const { return longest_; }
  bool paper() const { return paper_; }

  // Stores the call's tokens, and checks its output over the rows that the
  // model then holds.
  void Attend(int layer, const Call& call) {
    const LayerOptions& shape = options_.layers[layer];
    const int group = shape.query_heads / shape.kv_heads;
    std::vector<float> expected(call.output.data.size());
    for (int h = 0; h < shape.kv_heads; ++h) {
      auto& windows = heads_[{layer, h}];
      for (int t = 0; t < call.keys.tokens; ++t) {
        ModelWindow& window = windows[StartOf(length_ + t)];
        ++window.tokens;
        for (const float x : call.keys.Row(t, h)) window.keys.rows.push_back(x);
        for (const float x : call.values.Row(t, h))
          window.values.rows.push_back(x);
      }
      const KeptRows rows = Rows(layer, h);
      for (int t = 0; t < call.keys.tokens; ++t) {
        for (int q = h * group; q < (h + 1) * group; ++q) {
          const auto [output, weights] = test::DenseAttention(
              shape, q, call.queries.Row(t, q), length_ + t, rows);
          std::copy(output.begin(), output.end(),
                    &expected[(t * shape.query_heads + q) * output.size()]);
          auto weight = weights.begin();
          for (auto& [start, window] : windows) {
            for (int i = 0; i < window.tokens; ++i) window.score += *weight++;
          }
        }
      }
    }
    EXPECT_LT(RelativeError(call.output.data, expected), 0.02);
    if (layer + 1 == std::ssize(options_.layers)) length_ += call.keys.tokens;
    longest_ = std::max(longest_, length_);
  }

  void Truncate(int64_t tokens) {
    length_ = tokens;
    for (auto& [id, windows] : heads_) {
      windows.erase(windows.lower_bound(tokens), windows.end());
      if (windows.empty()) continue;
      auto& [start, last] = *windows.rbegin();
      last.tokens =
          static_cast<int>(std::min<int64_t>(last.tokens, tokens - start));
      last.keys.rows.resize(last.tokens * options_.layers[id.first].head_dim);
      last.values.rows.resize(last.tokens *
                              options_.layers[id.first].value_dim);
    }
  }

  void Pin(int64_t start, int64_t end) { pins_.emplace_back(start, end); }

  // Follows the cache's moves, and compares everything that it holds.
  void Follow(const Cache& cache) {
    int64_t living = 0;
    for (auto& [id, windows] : heads_) {
      const auto [layer, head] = id;
      const std::vector<TierSpan> spans = cache.Tiers(layer, head).value();
      int64_t covered = 0;
      for (const TierSpan& span : spans) {
        ASSERT_EQ(span.start, covered);
        covered = span.end;
        if (span.tier == Tier::kCold) {
          Delete(layer, windows, span, spans.back().end);
        } else {
          ASSERT_TRUE(windows.contains(span.start))
              << "a deleted window came back";
          FollowWindow(layer, windows[span.start], span, spans.back().end);
          living += span.start >= sinks_ ? 1 : 0;
        }
      }
      const KeptRows actual = cache.Read(layer, head).value();
      const KeptRows expected = Rows(layer, head);
      ASSERT_EQ(actual.positions, expected.positions);
      ASSERT_TRUE(actual.keys == expected.keys);
      ASSERT_TRUE(actual.values == expected.values);
    }
    const CacheStats stats = cache.stats();
    EXPECT_EQ(stats.hot_windows + stats.warm_windows, living);
    EXPECT_GT(stats.overhead_bytes, 0);
    EXPECT_LE(stats.used_bytes, stats.peak_bytes);
    EXPECT_TRUE(paper_ || stats.peak_bytes <= stats.budget_bytes);
  }

 private:
  using Windows = std::map<int64_t, ModelWindow>;  // By start; the sinks too.

  int64_t StartOf(int64_t position) const {
    return position < sinks_ ? 0 : position - (position - sinks_) % window_;
  }

  bool Pinned(int64_t start, int64_t end) const {
    return std::any_of(pins_.begin(), pins_.end(), [&](auto pin) {
      return pin.first < end && start < pin.second;
    });
  }

  bool MustBeKept(int64_t start, int64_t end, int64_t length) const {
    return start < sinks_ || Pinned(start, start + window_) ||
           end > length - options_.recent_tokens + (paper_ ? 7 : 0);
  }

  void Delete(int layer, Windows& windows, const TierSpan& span,
              int64_t length) {
    const int64_t reach = options_.layers[layer].sliding_window;
    for (auto it = windows.lower_bound(span.start);
         it != windows.end() && it->first < span.end;) {
      const int64_t end = it->first + it->second.tokens;
      if (reach == 0 || end > length - reach + 1) {
        EXPECT_FALSE(MustBeKept(it->first, end, length)) << it->first;
        EXPECT_NE(options_.policy, "fixed");
      }
      it = windows.erase(it);
    }
  }

  void FollowWindow(int layer, ModelWindow& window, const TierSpan& span,
                    int64_t length) {
    const LayerOptions& shape = options_.layers[layer];
    const bool pinned = Pinned(span.start, span.start + window_);
    EXPECT_TRUE(span.tier == Tier::kHot || !pinned);
    if (span.key_type != window.keys.type ||
        span.value_type != window.values.type) {
      if (span.tier == Tier::kHot) {
        EXPECT_TRUE(pinned || options_.policy == "qevict");
      } else {
        EXPECT_FALSE(MustBeKept(span.start, span.end, length)) << span.start;
        EXPECT_TRUE(options_.policy != "evict" && options_.policy != "recent");
      }
    }
    const kernels::Rope& rope =
        ropes_.try_emplace(layer, shape.rope_frequencies).first->second;
    window.keys.Become(
        span.key_type,
        {Role::kKeys, window_, shape.head_dim, span.start, &rope}, paper_);
    window.values.Become(span.value_type,
                         {Role::kValues, window_, shape.value_dim}, paper_);
    const double score = span.start < sinks_ ? 0 : window.score;
    EXPECT_NEAR(span.score, score, 0.01 * score + 1e-4);
  }

  KeptRows Rows(int layer, int head) {
    KeptRows rows;
    for (const auto& [start, window] : heads_[{layer, head}]) {
      for (int t = 0; t < window.tokens; ++t)
        rows.positions.push_back(start + t);
      rows.keys.insert(rows.keys.end(), window.keys.rows.begin(),
                       window.keys.rows.end());
      rows.values.insert(rows.values.end(), window.values.rows.begin(),
                         window.values.rows.end());
    }
    return rows;
  }

  CacheOptions options_;
  bool paper_;
  int sinks_;
  int window_;
  int64_t length_ = 0;
  int64_t longest_ = 0;
  std::map<std::pair<int, int>, Windows> heads_;
  std::map<int, kernels::Rope> ropes_;
  std::vector<std::pair<int64_t, int64_t>> pins_;
};

class ModelTest
    : public ::testing::TestWithParam<std::tuple<std::string, int>> {
 protected:
  int Between(int least, int most) {
    return std::uniform_int_distribution(least, most)(random_);
  }

  CacheOptions Options() {
    const auto& [policy, seed] = GetParam();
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
        .budget = policy == "fixed" ? "200KiB" : "128KiB",
        .policy = policy,
        .hot_dtype = DType::kF32,
        .sink_tokens = std::array{4, 0, 37, 5}[seed % 4],
        .recent_tokens = std::array{32, 0, 40}[seed % 3],
        .kv_types = policy == "fixed" ? "tide4/tide8,int2/tide2" : ""};
    if (policy == "qevict" || policy == "evict") options.budget = "40KiB";
    if (test::OnCpu()) return options;
    // The least head size that a GPU takes is about four times those.
    for (LayerOptions& layer : options.layers) {
      layer.head_dim = layer.value_dim = 64;
    }
    options.budget = std::to_string(4 * ParseBytes("", options.budget).value());
    return options;
  }

  void Append(Cache& cache, Model& model, int tokens) {
    const std::string before = test::Fingerprint(cache);
    for (int l = 0; l < 2; ++l) {
      Call call = Call::Gaussian(cache.options().layers[l], tokens, random_);
      for (float& q : call.queries.data) q *= 1.5F;
      const absl::Status status = call.On(cache, l);
      if (l == 0 && absl::IsResourceExhausted(status) &&
          cache.options().policy == "fixed") {
        EXPECT_EQ(test::Fingerprint(cache), before);
        return;
      }
      ASSERT_THAT(status, IsOk());
      model.Attend(l, call);
      ASSERT_NO_FATAL_FAILURE(model.Follow(cache));
    }
  }

  void Truncate(Cache& cache, Model& model) {
    const std::string before = test::Fingerprint(cache);
    const int64_t tokens =
        std::max<int64_t>(0, model.length() - Between(0, 45));
    const int64_t reach = model.longest() - cache.options().recent_tokens;
    if (cache.Truncate(tokens).ok()) {
      EXPECT_GE(tokens, reach);
      model.Truncate(tokens);
    } else {
      EXPECT_LT(tokens, reach + (model.paper() ? 7 : 0));
      EXPECT_EQ(test::Fingerprint(cache), before);
    }
  }

  void Pin(Cache& cache, Model& model) {
    const std::string before = test::Fingerprint(cache);
    const int start = Between(0, static_cast<int>(model.length()) + 40);
    const int end = start + Between(1, 40);
    if (cache.Pin(start, end).ok()) {
      model.Pin(start, end);
    } else {
      EXPECT_EQ(test::Fingerprint(cache), before);
    }
  }

  test::Random random_{static_cast<unsigned>(std::get<1>(GetParam()))};
};

INSTANTIATE_TEST_SUITE_P(
    Policies, ModelTest,
    ::testing::Combine(::testing::Values("adaptive", "qevict", "evict",
                                         "recent", "fixed"),
                       ::testing::Range(0, 4)),
    [](const auto& info) {
      return std::get<0>(info.param) + std::to_string(std::get<1>(info.param));
    });

TEST_P(ModelTest, RandomOperationsAgree) {
  // Extents of a few pages, so that blocks land in many of them.
  const Pool pool = test::NewPool(
      {.threads = 2, .extent_bytes = test::OnCpu() ? 12 << 10 : 48 << 10});
  Cache cache = Cache::Create(Options(), pool).value();
  Model model(cache.options());
  int64_t compressed = 0;
  for (int step = 0; step < 220 && !HasFailure(); ++step) {
    SCOPED_TRACE(step);
    const int choice = Between(0, 99);
    if (step == 170) {
      cache.Reset();
      model = Model(cache.options());
    } else if (choice < 55) {
      Append(cache, model, 1);
    } else if (choice < 78) {
      Append(cache, model, Between(2, 40));
    } else if (choice < 80) {
      Append(cache, model, Between(100, 300));
    } else if (choice < 92) {
      Truncate(cache, model);
    } else if (choice < 95) {
      Pin(cache, model);
    } else {
      Cache twin = step % 2 == 0
                       ? cache.Fork().value()
                       : Cache::Load(cache.Save().value(), pool).value();
      EXPECT_TRUE(cache.Truncate(model.length()).ok());
      cache.Reset();  // The twin must not depend on it.
      cache = std::move(twin);
    }
    model.Follow(cache);
    if (test::OnCpu()) {  // Every state that can be reached can be loaded.
      EXPECT_THAT(Cache::Load(cache.Save().value(), pool).status(), IsOk());
    }
    EXPECT_EQ(cache.stats().tokens_seen, model.length());
    compressed = std::max(
        compressed, cache.stats().warm_windows + cache.stats().cold_windows);
  }
  EXPECT_GT(compressed, 30);
}

}  // namespace
}  // namespace kvtide
