// Every instruction set against dense attention in doubles, over the very rows
// that the pages decode to.

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <deque>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/support/pages.h"
#include "tests/support/rows.h"

namespace kvtide::kernels {
namespace {

using test::OwnedPage;
using test::RelativeError;
using test::Rows;

struct Scene {
  int group = 4;
  int key_dim = 64;
  int value_dim = 64;
  int queries = 1;
  int windows = 9;  // Every fifth is missing, and the last is partly filled.
  std::vector<Format> formats = {Format::kF16};
  float soft_cap = 0;
  int64_t sliding_window = 0;
  std::vector<float> sink_logits;
};

class Head {
 public:
  explicit Head(const Scene& scene)
      : layer_{.query_heads = scene.group,
               .kv_heads = 1,
               .head_dim = scene.key_dim,
               .value_dim = scene.value_dim,
               .scale = 1.5F / std::sqrt(static_cast<float>(scene.key_dim)),
               .soft_cap = scene.soft_cap,
               .sliding_window = scene.sliding_window,
               .sink_logits = scene.sink_logits},
        spec_{scene.key_dim,  scene.value_dim,      layer_.scale,
              scene.soft_cap, scene.sliding_window, 4},
        queries_(Rows::Gaussian(scene.queries, scene.group, scene.key_dim,
                                random_)) {
    Add(0, 4, Format::kF16, Format::kF16);
    for (int w = 0; w < scene.windows; ++w) {
      if (w % 5 == 3) continue;
      const size_t count = scene.formats.size();
      Add(4 + 32 * w, 32, scene.formats[w % count],
          scene.formats[(w + w / count) % count]);
    }
    Add(4 + 32 * scene.windows, 11, Format::kBF16, Format::kBF16);
    position_ = 4 + 32 * scene.windows + 11;
    for (int64_t at = position_, end = position_ + scene.queries; at < end;) {
      const auto tokens =
          static_cast<int>(std::min(end - at, 32 - (at - 4) % 32));
      Add(at, tokens, Format::kF32, Format::kF32);
      at += tokens;
    }
  }

  struct Result {
    Rows output;
    HeadReport report;
  };

  Result Blank() const {
    return {Rows(queries_.tokens, queries_.heads, layer_.value_dim), {}};
  }

  HeadJob Job(Result& result) const {
    return {&spec_,
            queries_.view(),
            result.output.mutable_view(),
            layer_.sink_logits,
            position_,
            views_,
            &result.report};
  }

  Result Run(const Isa& isa, int threads = 1) const {
    Result result = Blank();
    const HeadJob job = Job(result);
    CpuBackend(isa, threads).Attend({&job, 1});
    return result;
  }

  Result Expected() const {
    Result result = Blank();
    result.report.windows.resize(views_.size());
    for (int t = 0; t < queries_.tokens; ++t) {
      for (int h = 0; h < queries_.heads; ++h) {
        const auto [output, weights] = test::DenseAttention(
            layer_, h, queries_.Row(t, h), position_ + t, rows_);
        std::copy(output.begin(), output.end(),
                  result.output.Row(t, h).begin());
        AddWeights(weights, position_ + t, result.report);
        for (const float q : queries_.Row(t, h)) {
          result.report.query_energy +=
              std::pow(q * layer_.scale, 2) / queries_.heads;
        }
      }
    }
    return result;
  }

 private:
  void Add(int64_t position, int tokens, Format keys, Format values) {
    const auto page = [&](Role role, Format format,
                          std::vector<float>& decoded) {
      const PageShape shape = spec_.Shape(role, position, tokens);
      Rows rows = Rows::Gaussian(tokens, 1, shape.dim, random_);
      for (int t = 0; t < tokens; ++t)
        rows.Row(t, 0)[0] += 2;  // A mean to find.
      pages_.push_back(
          OwnedPage::Encode(ReferenceIsa(), format, shape, rows.data));
      const std::vector<float> floats = pages_.back().Decode(ReferenceIsa());
      decoded.insert(decoded.end(), floats.begin(), floats.end());
      return pages_.back().page();
    };
    views_.push_back({page(Role::kKeys, keys, rows_.keys),
                      page(Role::kValues, values, rows_.values), position,
                      tokens});
    for (int t = 0; t < tokens; ++t) rows_.positions.push_back(position + t);
  }

  void AddWeights(const std::vector<double>& weights, int64_t position,
                  HeadReport& report) const {
    size_t row = 4;
    for (size_t w = 1; w < views_.size(); ++w) {
      const int64_t age = (position - 4) / 32 - (views_[w].position - 4) / 32;
      for (int t = 0; t < views_[w].tokens; ++t) {
        const double p = weights[row++];
        report.windows[w].mass += static_cast<float>(p);
        if (age < 2) continue;
        const auto bucket = static_cast<int>(std::log2(age));
        report.windows[w].far_square += static_cast<float>(p * p);
        report.square_by_age[bucket] += p * p;
        report.pairs_by_age[bucket] += 1.0 / 32 / queries_.heads;
      }
    }
  }

  test::Random random_{7};
  LayerOptions layer_;
  AttentionSpec spec_;
  Rows queries_;
  int64_t position_ = 0;
  std::deque<OwnedPage> pages_;
  std::vector<WindowView> views_;
  KeptRows rows_;
};

std::vector<float> Column(const HeadReport& report, float WindowMass::*field) {
  std::vector<float> values;
  values.reserve(report.windows.size());
  for (const WindowMass& window : report.windows)
    values.push_back(window.*field);
  return values;
}

std::vector<float> Floats(const std::array<double, kAgeBuckets>& values) {
  return {values.begin(), values.end()};
}

const std::vector<Format> kAllFormats = {
    Format::kF16,   Format::kBF16,  Format::kF32, Format::kTide8,
    Format::kTide4, Format::kTide2, Format::kInt2};

class AttentionTest : public ::testing::TestWithParam<const Isa*> {
 protected:
  static void Check(const Scene& scene) {
    SCOPED_TRACE(absl::StrCat("group ", scene.group, ", dims ", scene.key_dim,
                              "/", scene.value_dim, ", ", scene.queries,
                              " queries, ", FormatName(scene.formats[0])));
    // Single tokens round queries and weights to 8 bits for narrow pages. A
    // query's rounding error is at most 4 sigma / 127 / sqrt(12) = 0.9% of it,
    // and the logits have a deviation of 1.5.
    const bool rounds =
        GetParam() != &ReferenceIsa() && scene.queries != 53 &&
        std::any_of(scene.formats.begin(), scene.formats.end(), [](Format f) {
          return f == Format::kTide4 || f == Format::kTide2;
        });
    const double tolerance = rounds ? 0.02 : 2e-5;
    const Head head(scene);
    const auto [output, report] = head.Run(*GetParam());
    const auto [expected_output, expected] = head.Expected();
    EXPECT_LT(RelativeError(output.data, expected_output.data), tolerance);
    EXPECT_LT(RelativeError(Column(report, &WindowMass::mass),
                            Column(expected, &WindowMass::mass)),
              tolerance);
    EXPECT_LT(RelativeError(Column(report, &WindowMass::far_square),
                            Column(expected, &WindowMass::far_square)),
              2 * tolerance);
    EXPECT_LT(RelativeError(Floats(report.square_by_age),
                            Floats(expected.square_by_age)),
              2 * tolerance);
    if (scene.sliding_window == 0) {
      EXPECT_LT(RelativeError(Floats(report.pairs_by_age),
                              Floats(expected.pairs_by_age)),
                1e-6);
    }
    EXPECT_NEAR(report.query_energy / expected.query_energy, 1, 1e-5);
  }
};

INSTANTIATE_TEST_SUITE_P(Isas, AttentionTest,
                         ::testing::ValuesIn(SupportedIsas()),
                         [](const auto& info) { return info.param->name; });

// Pitfall 14.
TEST_P(AttentionTest, EveryFormatAtEveryHeadSize) {
  for (const Format format : kAllFormats) {
    for (const int dim : {6, 64, 80, 96, 100, 128, 256}) {
      for (const int queries : {1, 53}) {
        Check({.group = 2,
               .key_dim = dim,
               .value_dim = dim,
               .queries = queries,
               .windows = 5,
               .formats = {format}});
      }
    }
  }
}

TEST_P(AttentionTest, AnyGroupOverMixedPages) {
  for (const int group : {1, 2, 3, 4, 5, 7, 16, 130}) {
    for (const int queries : {1, 3, 22}) {
      if (group * queries > 400) continue;
      Check({.group = group,
             .key_dim = 32,
             .value_dim = 32,
             .queries = queries,
             .windows = 20,
             .formats = kAllFormats});
    }
  }
}

// Pitfalls 15, 16, 18 and 19.
TEST_P(AttentionTest, UnequalSizesWindowsCapsAndSinks) {
  for (const int queries : {1, 53}) {
    Check({.key_dim = 192,
           .value_dim = 128,
           .queries = queries,
           .formats = kAllFormats});
    Check({.key_dim = 24,
           .value_dim = 72,
           .queries = queries,
           .formats = kAllFormats});
    for (const int window : {1, 7, 32, 100})
      Check({.queries = queries, .sliding_window = window});
    Check({.queries = queries, .soft_cap = 1.5});
    Check({.queries = queries,
           .soft_cap = 50,
           .sliding_window = 90,
           .sink_logits = {0, 3, -2, 8}});
  }
}

TEST_P(AttentionTest, SpansMergeWithASinkCountedOnce) {
  for (const int queries : {1, 9}) {
    Check({.group = 2,
           .key_dim = 16,
           .value_dim = 16,
           .queries = queries,
           .windows = 200,
           .sink_logits = {9, 7}});
  }
}

TEST_P(AttentionTest, NarrowSumsDoNotOverflow) {
  // Every code and every rounded query and weight is at its greatest.
  for (const Format format : {Format::kTide4, Format::kTide2}) {
    const AttentionSpec spec = {
        .key_dim = 256, .value_dim = 256, .scale = 1e-3F};
    const std::vector<float> ones(32 * 256, 1);
    OwnedPage keys = OwnedPage::Encode(ReferenceIsa(), format,
                                       spec.Shape(Role::kValues, 0, 32), ones);
    OwnedPage values = keys;
    std::fill_n(values.page().codes, values.codes().size(), std::byte{0xff});
    const std::vector<float> row = values.Decode(ReferenceIsa());
    keys = OwnedPage(format, spec.Shape(Role::kKeys, 0, 32));
    std::copy(values.codes().begin(), values.codes().end(), keys.page().codes);
    std::copy(values.scales().begin(), values.scales().end(),
              keys.page().scales);

    const WindowView window = {keys.page(), values.page(), 0, 32};
    Rows query(1, 1, 256);
    std::copy_n(row.begin(), 256, query.data.begin());
    const std::vector<float> sink = {0};
    Rows outputs[] = {Rows(1, 1, 256), Rows(1, 1, 256)};
    for (int i = 0; i < 2; ++i) {
      HeadReport report;
      const HeadJob job = {&spec,  query.view(), outputs[i].mutable_view(),
                           sink,   31,           {&window, 1},
                           &report};
      CpuBackend(i == 0 ? *GetParam() : ReferenceIsa(), 1).Attend({&job, 1});
    }
    EXPECT_LT(RelativeError(outputs[0].data, outputs[1].data), 1e-4);
  }
}

TEST_P(AttentionTest, BitsDependOnNeitherThreadsNorBatchMates) {
  for (const int queries : {1, 40}) {
    const Head head({.group = 8,
                     .queries = queries,
                     .windows = queries == 1 ? 600 : 90,
                     .formats = kAllFormats});
    const Head mate({.queries = 70});
    const Head::Result alone = head.Run(*GetParam(), 1);
    Head::Result results[] = {mate.Blank(), head.Blank()};
    const HeadJob jobs[] = {mate.Job(results[0]), head.Job(results[1])};
    CpuBackend(*GetParam(), 5).Attend(jobs);
    EXPECT_EQ(results[1].output.data, alone.output.data);
    EXPECT_EQ(Column(results[1].report, &WindowMass::far_square),
              Column(alone.report, &WindowMass::far_square));
    EXPECT_EQ(results[1].report.square_by_age, alone.report.square_by_age);
  }
}

TEST_P(AttentionTest, MeasuresVarianceAboutTheMeanAndEnergy) {
  Rows rows(4, 1, 2);
  rows.data = {9, 1, 11, 1, 9, 1, 11, 1};
  const AttentionSpec spec = {.key_dim = 2, .value_dim = 2};
  const Page page = CallerPage(rows.view(), 0, 0);
  WindowMoments moments;
  const Measurement measurement = {&spec, {page, page, 0, 4}, &moments};
  CpuBackend(*GetParam(), 1).Measure({&measurement, 1});
  EXPECT_FLOAT_EQ(moments.key_variance, 0.5);
  EXPECT_FLOAT_EQ(moments.value_energy, (81 + 121 + 2) / 4.0);
}

}  // namespace
}  // namespace kvtide::kernels
