// Every instruction set against dense attention in doubles, over the very rows
// that the pages decode to.

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/format.h"
#include "tests/support/pages.h"
#include "tests/support/rows.h"
#include "tests/support/scene.h"

namespace kvtide::kernels {
namespace {

using test::OwnedPage;
using test::RelativeError;
using test::Rows;

using test::Head;
using test::kAllFormats;
using test::Scene;

Head::Result Attend(const Head& head, const Isa& isa, int threads = 1) {
  Head::Result result = head.Blank();
  const HeadJob job = head.Job(result);
  CpuBackend(isa, threads).Attend({&job, 1});
  return result;
}

class AttentionTest : public ::testing::TestWithParam<const Isa*> {
 protected:
  static void Check(const Scene& scene) {
    const Head head(scene);
    const bool rounds = GetParam() != &ReferenceIsa();
    EXPECT_EQ(
        head.Check(Attend(head, *GetParam()),
                   rounds ? head.RoundedTolerance() : test::kFloatTolerance),
        absl::OkStatus());
  }
};

INSTANTIATE_TEST_SUITE_P(Isas, AttentionTest,
                         ::testing::ValuesIn(SupportedIsas()),
                         [](const auto& info) { return info.param->name; });

TEST_P(AttentionTest, MatchesDenseInEveryFormatAtEveryHeadSize) {
  for (const Format format : kAllFormats) {
    for (const int dim : {6, 64, 80, 96, 100, 128, 256, 512}) {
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

TEST_P(AttentionTest, FormatsThatOnlyTheCpuTakes) {
  std::vector<Format> formats;
  for (const char* name :
       {"q8_0", "q5_1", "q4_0", "fp8", "turbo3", "turbo4", "nvm4"}) {
    formats.push_back(*kernels::FormatNamed(name));
  }
  for (const int queries : {1, 53}) {
    Check({.queries = queries, .windows = 16, .formats = formats});
    // ggml's blocks take no such head size.
    Check({.key_dim = 100,
           .value_dim = 6,
           .queries = queries,
           .formats = {formats.begin() + 3, formats.end()}});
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

TEST_P(AttentionTest, MatchesDenseWithUnequalSizesWindowsCapsAndSinks) {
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

TEST_P(AttentionTest, AQuerySeesOnlyItsOwnChunk) {
  for (const int queries : {1, 53}) {
    // The queries begin at 303: a chunk ends before, at and among them.
    for (const int chunk : {1, 7, 32, 101, 160, 320, 1000})
      Check({.queries = queries,
             .formats = kAllFormats,
             .attention_chunk = chunk});
  }
}

TEST_P(AttentionTest, ALatentIsBothInTheLogitsAndTheValue) {
  for (const int queries : {1, 19}) {
    for (const Format format : kAllFormats) {
      Check({.group = 3,
             .key_dim = 64,
             .value_dim = 512,
             .queries = queries,
             .windows = 3,
             .formats = {format},
             .latent = true});
    }
    Check({.group = 20,
           .key_dim = 6,
           .value_dim = 100,
           .queries = queries,
           .windows = 20,
           .formats = kAllFormats,
           .soft_cap = 5,
           .key_size = 256,
           .value_size = 0x1p-5F,
           .latent = true});
  }
  Check({.group = 128,
         .key_dim = 32,
         .value_dim = 64,
         .windows = 140,
         .formats = kAllFormats,
         .latent = true});
}

TEST_P(AttentionTest, NoiseLowersLogitsByTheQueryPartThatMeetsIt) {
  const AttentionSpec spec = {.key_dim = 8, .value_dim = 16, .latent = true};
  const std::vector<float> zeros(32 * 16);
  for (const Format format : {Format::kF32, Format::kTide2}) {
    OwnedPage keys = OwnedPage::Encode(ReferenceIsa(), format,
                                       spec.Shape(Role::kKeys, 0, 32), zeros);
    OwnedPage values = OwnedPage::Encode(
        ReferenceIsa(), format, spec.Shape(Role::kValues, 0, 32), zeros);
    test::ViewList windows;
    windows.views = {{keys.page(), values.page(), 0, 32, 0.25F, 0.01F},
                     {keys.page(), values.page(), 32, 32}};
    Rows query(1, 1, 24);
    std::fill_n(query.data.begin(), 16, 2);
    std::fill_n(query.data.begin() + 16, 8, 1);
    Rows output(1, 1, 16);
    HeadReport report;
    const HeadJob job = {&spec,    query.view(), output.mutable_view(), {}, 63,
                         &windows, &report};
    CpuBackend(*GetParam(), 1).Attend({&job, 1});
    EXPECT_NEAR(std::log(report.windows[0].mass / report.windows[1].mass),
                -(0.25 * 8 + 0.01 * 64) / 2, 1e-3);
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
        .key_dim = kMaxDim, .value_dim = kMaxDim, .scale = 1e-3F};
    const std::vector<float> ones(32 * kMaxDim, 1);
    OwnedPage keys = OwnedPage::Encode(ReferenceIsa(), format,
                                       spec.Shape(Role::kValues, 0, 32), ones);
    OwnedPage values = keys;
    std::fill_n(values.page().codes, values.codes().size(), std::byte{0xff});
    const std::vector<float> row = values.Decode(ReferenceIsa());
    keys = OwnedPage(format, spec.Shape(Role::kKeys, 0, 32));
    std::copy(values.codes().begin(), values.codes().end(), keys.page().codes);
    std::copy(values.scales().begin(), values.scales().end(),
              keys.page().scales);

    test::ViewList window;
    window.views = {{keys.page(), values.page(), 0, 32}};
    Rows query(1, 1, kMaxDim);
    std::copy_n(row.begin(), kMaxDim, query.data.begin());
    const std::vector<float> sink = {0};
    Rows outputs[] = {Rows(1, 1, kMaxDim), Rows(1, 1, kMaxDim)};
    for (int i = 0; i < 2; ++i) {
      HeadReport report;
      const HeadJob job = {&spec,  query.view(), outputs[i].mutable_view(),
                           sink,   31,           &window,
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
    const Head::Result alone = Attend(head, *GetParam());
    Head::Result results[] = {mate.Blank(), head.Blank()};
    const HeadJob jobs[] = {mate.Job(results[0]), head.Job(results[1])};
    CpuBackend(*GetParam(), 5).Attend(jobs);
    EXPECT_TRUE(results[1] == alone);
  }
}

TEST_P(AttentionTest, MeasuresVarianceAboutTheMeanAndEnergy) {
  Rows rows(4, 1, 2);
  rows.data = {9, 1, 11, 1, 9, 1, 11, 1};
  const AttentionSpec spec = {.key_dim = 2, .value_dim = 2};
  const Page page = CallerPage(rows.view(), 0, 0);
  WindowMoments moments;
  const WindowView window = {page, page, 0, 4};
  CpuBackend(*GetParam(), 1).Measure(spec, {&window, 1}, {&moments, 1});
  EXPECT_FLOAT_EQ(moments.key_variance, 0.5);
  EXPECT_FLOAT_EQ(moments.value_energy, (81 + 121 + 2) / 4.0);
}

}  // namespace
}  // namespace kvtide::kernels
