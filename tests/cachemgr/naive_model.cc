#include "tests/cachemgr/naive_model.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "kernels/half.h"
#include "tests/support/rig.h"
#include "tests/support/rows.h"

namespace kvtide::test {
namespace {

using kernels::Role;

const Rig& Coder() {
  static const auto* const rig = new Rig(NewBackend());
  return *rig;
}

void Append(std::vector<float>& to, std::span<const float> more) {
  to.insert(to.end(), more.begin(), more.end());
}

constexpr char kMean[] = "mean";  // The values of a window in the index.

std::vector<float> MeanRow(std::span<const float> rows, int dim) {
  std::vector<float> mean(dim);
  for (size_t i = 0; i < rows.size(); ++i) mean[i % dim] += rows[i] / 32;
  return mean;
}

float NoiseOfTwoBits(std::span<const float> rows,
                     std::span<const float> center) {
  double variance = 0;
  for (size_t i = 0; i < rows.size(); ++i)
    variance += std::pow(rows[i] - center[i % center.size()], 2) / rows.size();
  return static_cast<float>(0.133 * variance);
}

int64_t OldestSeen(const LayerOptions& layer, int64_t position) {
  position = std::max<int64_t>(0, position);
  if (layer.attention_chunk > 0)
    return position / layer.attention_chunk * layer.attention_chunk;
  if (layer.sliding_window == 0) return 0;
  return std::max<int64_t>(0, position - layer.sliding_window + 1);
}

}  // namespace

void NaiveModel::Side::Become(const std::string& name,
                              const kernels::PageShape& shape,
                              bool keep_codes) {
  if (std::exchange(type, name) == name) return;
  if (name == kMean) {
    std::vector<float> mean = MeanRow(exact, shape.dim);
    for (float& x : mean) x = kernels::FromBF16(kernels::ToBF16(x));
    rows.clear();
    for (int t = 0; t < shape.tokens; ++t) Append(rows, mean);
    return;
  }
  const kernels::Format format = kernels::FormatNamed(name).value();
  if (IsHot(format) && (page.has_value() || !exact.empty())) {
    rows = page.has_value() && exact.empty()
               ? page->As(Coder(), format).Decode(Coder())
               : exact;
    kept = keep_codes ? page : std::nullopt;
    page.reset();
    return;
  }
  if (kept.has_value()) {
    page = kept;
  } else if (page.has_value() && exact.empty()) {
    page = page->As(Coder(), format);
  } else {
    page =
        OwnedPage::Encode(Coder(), format, shape, exact.empty() ? rows : exact);
  }
  rows = page->Decode(Coder());
}

NaiveModel::NaiveModel(const CacheOptions& options)
    : options_(options),
      has_slots_(options.policy == "qevict" || options.policy == "evict"),
      sinks_(options.sink_tokens.value_or(0)),
      window_(has_slots_ ? 8 : 32),
      lengths_(options.layers.size()) {
  for (const LayerOptions& layer : options.layers) {
    ropes_.push_back(std::make_shared<kernels::Rope>(layer.rope_frequencies));
  }
}

int64_t NaiveModel::StartOf(int64_t position) const {
  return position < sinks_ ? 0 : position - (position - sinks_) % window_;
}

void NaiveModel::Store(int layer, int head, const Call& call) {
  Windows& windows = heads_[{layer, head}];
  for (int t = 0; t < call.keys.tokens; ++t) {
    const int64_t position = lengths_[layer] + t;
    const bool goes_on =
        !windows.empty() && windows.rbegin()->first >= StartOf(position);
    Window& window = goes_on ? windows.rbegin()->second : windows[position];
    ++window.tokens;
    Append(window.keys.rows, call.keys.Row(t, head));
    Append(window.values.rows, call.values.Row(t, head));
  }
}

std::multiset<int64_t> NaiveModel::Recalled(int layer, int head,
                                            const Cache& cache) {
  std::multiset<int64_t> recalled;
  const std::vector<TierSpan> spans = cache.Tiers(layer, head).value();
  for (const TierSpan& span : spans) {
    if (!span.backed) continue;
    const int64_t before = heads_[{layer, head}][span.start].recalls;
    for (int64_t i = before; i < span.recalls; ++i) recalled.insert(span.start);
  }
  return recalled;
}

void NaiveModel::Attend(int layer, const Call& call, const Cache& cache) {
  const LayerOptions& shape = options_.layers[layer];
  const int group = shape.query_heads / shape.kv_heads;
  std::vector<float> expected(call.output.data.size());
  // On the CPU, the queries of one window are a block, if they are enough.
  const int64_t last = lengths_[layer] + call.keys.tokens - 1;
  const bool recall_alike =
      !OnCpu() || call.keys.tokens == 1 || recalls_ == cache.stats().recalls ||
      (StartOf(last) <= lengths_[layer] && call.keys.tokens * group >= 8);
  for (int h = 0; h < shape.kv_heads; ++h) {
    Store(layer, h, call);
    const std::multiset<int64_t> recalled = Recalled(layer, h, cache);
    const std::vector<Noise> noises = Noises(layer, h, recalled);
    recalls_ += std::ssize(recalled);
    const KeptRows rows = Rows(layer, h, recalled);
    for (int t = 0; t < call.keys.tokens; ++t) {
      for (int q = h * group; q < (h + 1) * group; ++q) {
        const auto [output, weights] =
            DenseAttention(shape, q, call.queries.Row(t, q),
                           lengths_[layer] + t, rows, noises);
        std::ranges::copy(
            output, &expected[(t * shape.query_heads + q) * output.size()]);
        auto weight = weights.begin();
        for (auto& [first, window] : heads_[{layer, h}]) {
          for (int i = 0; i < window.tokens; ++i) window.score += *weight++;
        }
      }
    }
  }
  lengths_[layer] += call.keys.tokens;
  if (recall_alike && recalls_ == cache.stats().recalls) {
    EXPECT_LT(RelativeError(call.output.data, expected), 0.02);
    return;
  }
  // Nothing tells which block recalled a window, or which one was recalled and
  // then deleted.
  EXPECT_LE(std::exchange(recalls_, cache.stats().recalls),
            cache.stats().recalls);
  for (int h = 0; h < shape.kv_heads; ++h) {
    for (auto& [first, window] : heads_[{layer, h}]) window.score = NAN;
  }
}

void NaiveModel::Truncate(int64_t tokens) {
  for (int64_t& length : lengths_) length = std::min(length, tokens);
  for (auto& [id, windows] : heads_) {
    windows.erase(windows.lower_bound(tokens), windows.end());
    if (windows.empty()) continue;
    auto& [first, last] = *windows.rbegin();
    if (first + last.tokens <= tokens) continue;
    Recode(id.first, first, last, "f32", "f32", /*keep_codes=*/false);
    const auto cut = [&, left = tokens - first, &last = last](Side& side) {
      side.rows.resize(side.rows.size() / last.tokens * left);
      side = {.rows = side.rows};
    };
    cut(last.keys);
    cut(last.values);
    last.tokens = static_cast<int>(tokens - first);
    last.recalls = 0;
  }
}

void NaiveModel::SetPinned(int64_t start, int64_t end, bool pinned) {
  for (int64_t at = std::max<int64_t>(start, sinks_); at < end; ++at) {
    pinned ? (void)pinned_.insert(StartOf(at))
           : (void)pinned_.erase(StartOf(at));
  }
}

bool NaiveModel::SlidingLayerLacksTokens(int64_t position) const {
  return std::ranges::any_of(heads_, [&](const auto& head) {
    const LayerOptions& layer = options_.layers[head.first.first];
    const int64_t reach = layer.sliding_window + layer.attention_chunk;
    const int64_t oldest = OldestSeen(layer, position);
    int64_t held = 0;
    for (const auto& [first, window] : head.second) {
      held += std::max<int64_t>(0, std::min(first + window.tokens, position) -
                                       std::max(first, oldest));
    }
    return reach > 0 && held < position - oldest;
  });
}

bool NaiveModel::MustBeKept(int layer, int64_t first, int64_t end) const {
  return first < sinks_ || pinned_.contains(StartOf(first)) ||
         end > lengths_[layer] - options_.recent_tokens + (has_slots_ ? 7 : 0);
}

void NaiveModel::FollowDeletion(int layer, Windows& windows,
                                const TierSpan& span) {
  const int64_t oldest = OldestSeen(options_.layers[layer],
                                    lengths_[layer] - options_.rewind_tokens);
  for (auto it = windows.lower_bound(span.start);
       it != windows.end() && it->first < span.end; it = windows.erase(it)) {
    const int64_t end = it->first + it->second.tokens;
    if (end > oldest) {
      EXPECT_FALSE(MustBeKept(layer, it->first, end)) << it->first;
      EXPECT_NE(options_.policy, "fixed");
    }
  }
}

void NaiveModel::Recode(int layer, int64_t first, Window& window,
                        const std::string& keys, const std::string& values,
                        bool keep_codes) {
  const LayerOptions& shape = options_.layers[layer];
  window.keys.Become(
      keys,
      {Role::kKeys, window.tokens, shape.head_dim, first, ropes_[layer].get()},
      keep_codes);
  window.values.Become(values, {Role::kValues, window.tokens, shape.value_dim},
                       keep_codes);
  // The index keeps no score, so a window that comes back begins a new one.
  if (std::exchange(window.noise, {}).keys > 0) window.score = 0;
}

void NaiveModel::Index(int layer, Window& window) const {
  const LayerOptions& shape = options_.layers[layer];
  const std::vector<float>& keys = window.keys.exact;
  window.score = 0;
  window.noise.keys = NoiseOfTwoBits(keys, MeanRow(keys, shape.head_dim));
  if (shape.latent)
    window.noise.values =
        NoiseOfTwoBits(window.values.exact, std::vector{0.0F});
}

void NaiveModel::FollowWindow(int layer, Window& window, const TierSpan& span) {
  const bool pinned =
      span.start >= sinks_ && pinned_.contains(StartOf(span.start));
  EXPECT_TRUE(span.tier == Tier::kHot || !pinned);
  if (span.key_type != window.keys.type ||
      span.value_type != window.values.type) {
    if (span.tier == Tier::kHot) {
      EXPECT_TRUE(pinned || span.backed || options_.policy == "qevict");
    } else {
      EXPECT_FALSE(MustBeKept(layer, span.start, span.end)) << span.start;
      EXPECT_TRUE(options_.policy != "evict" && options_.policy != "recent");
    }
  }
  if (span.backed && window.keys.exact.empty()) {
    EXPECT_EQ(window.keys.type, "f32");
    window.keys.exact = window.keys.rows;
    window.values.exact = window.values.rows;
  }
  EXPECT_EQ(span.backed, !window.keys.exact.empty());
  window.recalls = span.recalls;
  Recode(layer, span.start, window, span.key_type, span.value_type,
         has_slots_ && !pinned);
  if (span.bytes == 0) Index(layer, window);
  if (std::isnan(window.score)) window.score = span.score;
  const double score = span.start < sinks_ ? 0 : window.score;
  EXPECT_NEAR(span.score, score, 0.01 * score + 1e-4);
}

void NaiveModel::Follow(const Cache& cache) {
  int64_t living = 0;
  for (auto& [id, windows] : heads_) {
    const auto [layer, head] = id;
    const std::vector<TierSpan> spans = cache.Tiers(layer, head).value();
    int64_t covered = 0;
    for (const TierSpan& span : spans) {
      ASSERT_EQ(span.start, covered);
      covered = span.end;
      if (span.tier == Tier::kCold) {
        FollowDeletion(layer, windows, span);
      } else {
        ASSERT_TRUE(windows.contains(span.start))
            << "a deleted window came back";
        FollowWindow(layer, windows[span.start], span);
        living += span.start >= sinks_ ? 1 : 0;
      }
    }
    ASSERT_EQ(covered, lengths_[layer]);
    const KeptRows actual = cache.Read(layer, head).value();
    const KeptRows expected = Rows(layer, head);
    ASSERT_EQ(actual.positions, expected.positions);
    ASSERT_TRUE(actual.keys == expected.keys);
    ASSERT_TRUE(actual.values == expected.values);
  }
  const CacheStats stats = cache.stats();
  EXPECT_EQ(stats.tokens_seen, std::ranges::max(lengths_));
  EXPECT_EQ(stats.whole_tokens, std::ranges::min(lengths_));
  EXPECT_EQ(stats.hot_windows + stats.warm_windows, living);
  EXPECT_GT(stats.overhead_bytes, 0);
  EXPECT_LE(stats.used_bytes, stats.peak_bytes);
  EXPECT_TRUE(has_slots_ || stats.peak_bytes <= stats.budget_bytes);
  EXPECT_LE(stats.backing_bytes, stats.backing_limit_bytes);
  EXPECT_LE(stats.index_bytes, stats.index_limit_bytes);
}

std::vector<Noise> NaiveModel::Noises(int layer, int head,
                                      const std::multiset<int64_t>& exact) {
  std::vector<Noise> noises;
  for (const auto& [first, window] : heads_[{layer, head}]) {
    noises.insert(noises.end(), window.tokens,
                  exact.contains(first) ? Noise() : window.noise);
  }
  return noises;
}

KeptRows NaiveModel::Rows(int layer, int head,
                          const std::multiset<int64_t>& exact) {
  KeptRows rows;
  for (const auto& [first, window] : heads_[{layer, head}]) {
    for (int t = 0; t < window.tokens; ++t) rows.positions.push_back(first + t);
    const bool recalled = exact.contains(first);
    Append(rows.keys, recalled ? window.keys.exact : window.keys.rows);
    Append(rows.values, recalled ? window.values.exact : window.values.rows);
  }
  return rows;
}

}  // namespace kvtide::test
