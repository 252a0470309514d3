#include "replay/replay.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <optional>
#include <string>
#include <vector>

#include "replay/contract/adjudicate.h"
#include "replay/contract/emit.h"
#include "replay/exact.h"
#include "replay/io/proto_json.h"
#include "replay/report/page.h"
#include "replay/verdict.h"
#include "tests/support/rig.h"
#include "tests/support/traces.h"

namespace kvtide::replay {
namespace {

using test::Random;
using test::TraceFile;
using ::testing::HasSubstr;

TEST(ExactTest, AgreesWithDenseAttentionInDoubles) {
  Random random(0);
  TraceFile file;
  file.AddLayer(0, 70, {10, 2, 20, 37}, random);
  file.AddLayer(1, 70, {2, 2, 16}, random);
  file.AddLayer(2, 70,
                {.query_heads = 4,
                 .kv_heads = 2,
                 .head_dim = 6,
                 .value_dim = 20,
                 .latent = true},
                random);
  file.metadata = {{"layers.2.latent", "true"},
                   {"layers.2.attention_chunk", "25"},
                   {"layers.1.soft_cap", "1.5"},
                   {"layers.1.sliding_window", "21"},
                   {"layers.1.sink_logits", "[0.5, 2]"}};
  const Trace trace = file.Read().value();
  for (const TraceLayer& layer : trace.layers) {
    const std::string name = "layers." + std::to_string(layer.number);
    KeptRows rows;
    for (int64_t t = 0; t < trace.tokens; ++t) {
      rows.positions.push_back(t);
      std::ranges::copy(file.tensors.at(name + ".k").Row(t, 1),
                        std::back_inserter(rows.keys));
      std::ranges::copy(file.tensors.at(name + ".v").Row(t, 1),
                        std::back_inserter(rows.values));
    }
    int visits = 0;
    AttendExactly(
        layer, 1, 3, 70, Wanted::kWeightsAndOutput, [&](const ExactRow& row) {
          const test::DenseResult dense = test::DenseAttention(
              layer.options, row.query_head,
              file.tensors.at(name + ".q").Row(row.position, row.query_head),
              row.position, rows);
          EXPECT_LT(test::RelativeError(row.output, dense.output), 1e-5);
          ASSERT_EQ(row.weights.size(), row.position + 1);
          for (int64_t t = 0; t <= row.position; ++t) {
            EXPECT_NEAR(row.weights[t], dense.weights[t], 1e-6);
          }
          ++visits;
        });
    EXPECT_EQ(visits, 67 * layer.options.query_heads / 2);
  }
}

TEST(ReplayTest, AnAmpleBudgetIsExactForLatentChunkedAndSharingLayers) {
  Random random(0);
  TraceFile file;
  const LayerOptions latent = {.query_heads = 4,
                               .kv_heads = 1,
                               .head_dim = 8,
                               .value_dim = 24,
                               .latent = true};
  for (const int number : {3, 5, 8}) file.AddLayer(number, 300, latent, random);
  file.tensors.erase("layers.8.k");
  file.tensors.erase("layers.8.v");
  file.metadata = {{"format_version", "2"},
                   {"latent", "true"},
                   {"layers.5.attention_chunk", "90"},
                   {"layers.8.shares_layer", "3"}};
  const Trace trace = file.Read().value();
  const Replayed replayed = Replay(trace,
                                   {.policies = {"adaptive"},
                                    .budgets = {"1MiB", "56KiB"},
                                    .hot_dtype = DType::kF32},
                                   Pool::Create({}).value())
                                .value();
  EXPECT_LT(replayed.budgets[0].Find("adaptive")->metrics.output_error(), 1e-5);
  const v1::PolicyMetrics& tight =
      replayed.budgets[1].Find("adaptive")->metrics;
  EXPECT_GT(tight.output_error(), 1e-3);
  EXPECT_LE(tight.peak_bytes(), 56 << 10);
}

// Queries of zero attend evenly. With no room but for its 5 sinks and 32 recent
// tokens, evict has deleted [5, 69) once it has read a prompt of 101.
TEST(ReplayTest, MatchesAWorkedCase) {
  Random random(0);
  TraceFile file;
  file.AddLayer(0, 133, {1, 1, 8}, random);
  std::ranges::fill(file.tensors.at("layers.0.q").data, 0);
  for (int t = 0; t < 133; ++t) {
    std::ranges::fill(file.tensors.at("layers.0.v").Row(t, 0), t < 5 ? 1 : 0);
  }
  file.metadata["prompt_tokens"] = "101";
  const Trace trace = file.Read().value();
  const Replayed replayed =
      Replay(trace, {.budgets = {std::to_string(37 * 32)}},
             Pool::Create({}).value())
          .value();
  const v1::PolicyMetrics& metrics = replayed.budgets[0].Find("evict")->metrics;

  EXPECT_NEAR(metrics.future_missed_mass(), 64.0 / 96, 1e-6);
  EXPECT_NEAR(metrics.least_missed_mass(), 64.0 / 96, 1e-6);
  // The output is 5 / the tokens attended: 102 + step of them, or what is kept.
  std::vector<float> kept;
  std::vector<float> exact;
  std::vector<double> errors;
  for (int step = 0; step < 32; ++step) {
    kept.push_back(5.0F / (38 + step % 8));
    exact.push_back(5.0F / (102 + step));
    errors.push_back(kept.back() / exact.back() - 1);
  }
  EXPECT_NEAR(metrics.output_error(), test::RelativeError(kept, exact), 1e-5);
  EXPECT_NEAR(metrics.median_output_error(), Quantile(errors, 0.5), 1e-5);
  EXPECT_EQ(metrics.peak_hot_bytes(), (5 + 40) * 32);
  EXPECT_EQ(metrics.peak_warm_bytes(), 0);
  EXPECT_EQ(metrics.recovery_events(), 0);
  EXPECT_FALSE(metrics.has_score_agreement());
}

class GaussianReplayTest : public testing::Test {
 protected:
  GaussianReplayTest() {
    Random random(1);
    file_.AddLayer(2, 700, {4, 2, 64}, random);
    file_.AddLayer(5, 700, {2, 1, 64}, random);
    file_.metadata = {{"scale", "0.35"}, {"prompt_tokens", "550"}};
    trace_ = file_.Read().value();
  }

  v1::Report ReportOn(const VerdictSettings& settings = {}) {
    const Replayed replayed = Replay(trace_, options_, pool_).value();
    return Judge(settings, options_, trace_, replayed, replayed.budgets[0]);
  }

  TraceFile file_;
  Trace trace_;
  Pool pool_ = test::NewPool();
  ReplayOptions options_ = {.policies = {"adaptive", "qevict", "recent"},
                            .budgets = {"30%"}};
};

TEST_F(GaussianReplayTest, ThreadsAndOtherCachesChangeNoMetric) {
  options_.threads = 1;
  const v1::Report alone = ReportOn();
  options_.threads = 3;
  options_.budgets.emplace_back("50%");
  const v1::Report shared = ReportOn();
  ASSERT_EQ(alone.policies_size(), 4);
  for (const auto& [policy, metrics] : alone.policies()) {
    EXPECT_EQ(metrics.DebugString(),
              shared.policies().at(policy).DebugString());
    EXPECT_LE(metrics.least_missed_mass(), metrics.future_missed_mass());
  }
  EXPECT_EQ(alone.verdict().metrics().blocks(), 4);
  EXPECT_EQ(alone.policies().at("evict").blocks_size(), 5);
}

TEST_F(GaussianReplayTest, TheDeviceUnderTestAgreesWithTheReferenceKernels) {
  options_.policies = {"qevict"};
  const v1::Report ours = ReportOn({.candidate = "qevict"});
  pool_ = Pool::Create({.kernels = "reference"}).value();
  const v1::Report theirs = ReportOn({.candidate = "qevict"});
  for (const auto& [policy, metrics] : theirs.policies()) {
    const v1::PolicyMetrics& own = ours.policies().at(policy);
    EXPECT_NEAR(own.output_error(), metrics.output_error(), 1e-3);
    EXPECT_NEAR(own.future_missed_mass(), metrics.future_missed_mass(), 1e-3);
  }
  EXPECT_EQ(ours.verdict().evidence().latency(), "observed");
}

TEST_F(GaussianReplayTest, AnAmpleBudgetLosesNothingAndGainsNothing) {
  options_.budgets = {"400%"};
  options_.hot_dtype = DType::kF32;
  const v1::Report report = ReportOn();
  for (const auto& [policy, metrics] : report.policies()) {
    EXPECT_EQ(metrics.future_missed_mass(), 0) << policy;
    EXPECT_LT(metrics.output_error(), 1e-5) << policy;
  }
  EXPECT_EQ(report.verdict().reason(), "KVTIDE_NO_MISSED_MASS_BENEFIT");
}

TEST_F(GaussianReplayTest, AShareBelowTheMinimumAbstainsAndASizeIsRefused) {
  options_.budgets = {"1%"};
  EXPECT_EQ(ReportOn().verdict().reason(), "KVTIDE_TRACE_TOO_SHORT");
  options_.budgets = {"1KiB"};
  EXPECT_THAT(std::string(Replay(trace_, options_, pool_).status().message()),
              HasSubstr("need a minimum"));
}

TEST_F(GaussianReplayTest, AnotherDeviceDelegatesWithMetricsAndNoLatency) {
  const v1::Report here = ReportOn();
  const v1::Report there =
      ReportOn({.device = "tpu", .unobservable = "there is none"});
  EXPECT_EQ(Headline(there.verdict()), "delegate");
  EXPECT_EQ(there.verdict().decision(), v1::DECISION_ABSTAIN);
  EXPECT_EQ(there.verdict().metrics().DebugString(),
            here.verdict().metrics().DebugString());
  EXPECT_GT(here.verdict().evidence().candidate_latency_ns(), 0);
  EXPECT_FALSE(there.verdict().evidence().has_candidate_latency_ns());
  EXPECT_TRUE(there.latency().empty());
}

TEST_F(GaussianReplayTest, TheContractTellsOfTheLastFullBlock) {
  const Replayed replayed = Replay(trace_, options_, pool_).value();
  const auto request = EmitContract({}, trace_, replayed, "a command").value();
  const auto result = Adjudicate(ToJson(request, JsonStyle::kOneLine)).value();
  const auto missed = [&](const char* policy) {
    return replayed.budgets[0]
        .Find(policy)
        ->metrics.blocks(3)
        .future_missed_mass();
  };
  EXPECT_EQ(result.reason(), "QEVICT_EVALUATED");
  EXPECT_NEAR(result.metrics().qevict_future_missed_mass(), missed("qevict"),
              1e-6);
  EXPECT_NEAR(result.metrics().ordinary_future_missed_mass(), missed("evict"),
              1e-6);
  EXPECT_GT(result.metrics().recovery_latency_ns(), 0);
}

TEST_F(GaussianReplayTest, ThePageDrawsEveryLengthOfPrompt) {
  for (const int64_t prompt : {0, 690, 700}) {
    trace_.prompt_tokens = prompt;
    const Replayed replayed = Replay(trace_, options_, pool_).value();
    const v1::Report report =
        Judge({}, options_, trace_, replayed, replayed.budgets[0]);
    Page page;
    page.Add({&report, 1}, trace_, replayed);
    EXPECT_THAT(page.Html(), HasSubstr(report.verdict().reason()));
    EXPECT_THAT(page.Html(),
                testing::Not(testing::ContainsRegex("nan|inf\\b")));
  }
}

// Blocks with these missed masses and output errors.
v1::PolicyMetrics Blocks(const std::vector<double>& mass, double error) {
  v1::PolicyMetrics metrics;
  for (const double missed : mass) {
    metrics.add_blocks()->set_future_missed_mass(missed);
    metrics.mutable_blocks()->rbegin()->set_output_error(error);
  }
  metrics.set_output_error(error);
  metrics.set_recovery_events(1);
  return metrics;
}

std::string Reason(const v1::PolicyMetrics& candidate,
                   std::optional<double> max_error = {}) {
  v1::Verdict verdict;
  Decide({.max_error = max_error}, candidate, Blocks({.5, .5, .5, .5}, .5),
         verdict);
  EXPECT_EQ(verdict.decision() == v1::DECISION_INTEGRATE,
            verdict.reason() == "KVTIDE_EVALUATED");
  return verdict.reason();
}

TEST(VerdictTest, EveryConditionMustHold) {
  v1::PolicyMetrics good = Blocks({.1, .2, .3, .4}, .2);
  EXPECT_EQ(Reason(good), "KVTIDE_EVALUATED");
  EXPECT_EQ(Reason(good, .2), "KVTIDE_EVALUATED");
  EXPECT_EQ(Reason(good, .19), "KVTIDE_MAX_ERROR_EXCEEDED");
  EXPECT_EQ(Reason(Blocks({.1, .1, .1}, .2)), "KVTIDE_TRACE_TOO_SHORT");
  // Better on average, but not beyond doubt.
  EXPECT_EQ(Reason(Blocks({.1, .1, .6, .6}, .2)),
            "KVTIDE_NO_MISSED_MASS_BENEFIT");
  EXPECT_EQ(Reason(Blocks({.1, .1, .1, .1}, .5)),
            "KVTIDE_NO_OUTPUT_ERROR_BENEFIT");
  good.set_recovery_events(0);
  EXPECT_EQ(Reason(good), "KVTIDE_NO_RECOVERY_EVENT");
}

}  // namespace
}  // namespace kvtide::replay
