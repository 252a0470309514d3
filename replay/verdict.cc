#include "replay/verdict.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "replay/host.h"
#include "replay/statistics.h"

namespace kvtide::replay {
namespace {

// With fewer, a bootstrap interval means little.
constexpr int kLeastBlocks = 4;
// Up to here, live answers had a KL under 0.02; see docs/results.md.
constexpr double kCloseError = 0.05;

void Conclude(v1::Verdict& verdict, v1::Outcome outcome, v1::Decision decision,
              const std::string& reason, const std::string& explanation) {
  verdict.set_outcome(outcome);
  verdict.set_decision(decision);
  verdict.set_reason(reason);
  verdict.set_explanation(explanation);
}

void Abstain(v1::Verdict& verdict, const std::string& reason,
             const std::string& explanation) {
  Conclude(verdict, v1::OUTCOME_SUPPORTED, v1::DECISION_ABSTAIN, reason,
           explanation);
}

void SetEstimate(const Estimate& from, v1::Verdict::Estimate& to) {
  to.set_mean(from.mean);
  to.set_low(from.low);
  to.set_high(from.high);
}

void Compare(const v1::PolicyMetrics& candidate,
             const v1::PolicyMetrics& ordinary, uint64_t seed,
             v1::Verdict::Metrics& metrics) {
  metrics.set_ordinary_peak_bytes(ordinary.peak_bytes());
  metrics.set_candidate_peak_bytes(candidate.peak_bytes());
  metrics.set_recoverable_tier_bytes(candidate.peak_warm_bytes());
  metrics.set_recovery_read_bytes(candidate.recovery_bytes());
  metrics.set_recovery_events(candidate.recovery_events());
  metrics.set_ordinary_future_missed_mass(ordinary.future_missed_mass());
  metrics.set_candidate_future_missed_mass(candidate.future_missed_mass());
  metrics.set_ordinary_output_error(ordinary.output_error());
  metrics.set_candidate_output_error(candidate.output_error());
  std::vector<double> mass;
  std::vector<double> error;
  for (int b = 0; b < candidate.blocks_size(); ++b) {
    const v1::PolicyMetrics::Block& ours = candidate.blocks(b);
    const v1::PolicyMetrics::Block& theirs = ordinary.blocks(b);
    if (!ours.has_future_missed_mass()) continue;
    mass.push_back(theirs.future_missed_mass() - ours.future_missed_mass());
    error.push_back(theirs.output_error() - ours.output_error());
  }
  metrics.set_blocks(mass.size());
  if (mass.empty()) return;
  SetEstimate(Bootstrap(mass, seed), *metrics.mutable_avoided_missed_mass());
  SetEstimate(Bootstrap(error, seed), *metrics.mutable_avoided_output_error());
}

std::string NoClearGain(const std::string& policy, absl::string_view metric,
                        const v1::Verdict::Estimate& gain) {
  return absl::StrFormat(
      "%s does not clearly beat %s on %s: it gains %.3g, with a 95%% interval "
      "from %.3g to %.3g.",
      policy, kOrdinary, metric, gain.mean(), gain.low(), gain.high());
}

v1::Report Blank(const VerdictSettings& settings, const ReplayOptions& options,
                 const std::string& budget) {
  v1::Report report;
  v1::Verdict& verdict = *report.mutable_verdict();
  verdict.set_contract_version("kvtide.verdict/v1");
  verdict.mutable_evidence()->set_capacity_and_drift("not evaluated");
  verdict.mutable_evidence()->set_latency("not observed");
  verdict.mutable_evidence()->set_envelope("not evaluated");
  v1::Verdict::Provenance& pins = *verdict.mutable_provenance();
  pins.set_trace(settings.path);
  pins.set_trace_sha256(settings.sha256);
  pins.set_kvtide_version(KVTIDE_VERSION);
  pins.set_device(settings.device);
  pins.set_policy(settings.candidate);
  pins.set_budget(budget);
  if (options.sink_tokens) pins.set_sink_tokens(*options.sink_tokens);
  pins.set_recent_tokens(options.recent_tokens);
  pins.set_kv_types(options.kv_types);
  pins.set_backing(!options.backing.empty());
  pins.set_backing_limit(options.backing_limit);
  if (options.profile) {
    pins.set_profile_sha256(options.profile->source.Sha256());
  }
  pins.set_nvm_noise(options.nvm_noise);
  pins.set_chunk(options.chunk);
  pins.set_seed(settings.seed);
  if (settings.max_error) pins.set_max_error(*settings.max_error);
  return report;
}

void AddNotes(const Trace& trace, const BudgetRun& run, v1::Report& report) {
  if (!run.warning.empty()) report.add_notes(run.warning + ".");
  if (!run.left_out.empty()) {
    report.add_notes(absl::StrCat(
        "Left out, as the budget cannot hold the sinks and recent tokens: ",
        absl::StrJoin(run.left_out, ", "), "."));
  }
  const auto lacking = std::ranges::count_if(trace.layers, [](const auto& l) {
    return l.options.rope_frequencies.empty();
  });
  if (lacking > 0 && run.Find("qevict") != nullptr) {
    report.add_notes(
        absl::StrCat("The trace has no RoPE settings for ", lacking, " of its ",
                     trace.layers.size(),
                     " layers, so qevict codes those keys as they are."));
  }
}

void AddEvidence(const VerdictSettings& settings, const BudgetRun& run,
                 v1::Report& report) {
  v1::Verdict::Evidence& evidence =
      *report.mutable_verdict()->mutable_evidence();
  evidence.set_capacity_and_drift("replayed");
  evidence.set_envelope("recorded queries only");
  if (settings.unobservable || run.policies.front().runner.step_ns().empty()) {
    return;
  }
  evidence.set_latency("observed");
  evidence.set_envelope(absl::StrCat(
      HostPlatform(), "; ",
      HostDevice(run.policies.front().runner.cache().pool().device()), "; ",
      evidence.envelope()));
  for (const PolicyRun& policy : run.policies) {
    const std::string& name = policy.runner.policy();
    const double median = Quantile(policy.runner.step_ns(), 0.5);
    v1::Latency& latency = (*report.mutable_latency())[name];
    latency.set_median_ns(median);
    latency.set_p99_ns(Quantile(policy.runner.step_ns(), 0.99));
    if (name == kOrdinary) evidence.set_ordinary_latency_ns(median);
    if (name == settings.candidate) evidence.set_candidate_latency_ns(median);
  }
}

void AddCloseness(double error, v1::Report& report) {
  v1::Closeness& closeness = *report.mutable_closeness();
  closeness.set_close(error <= kCloseError);
  closeness.set_output_error(error);
  closeness.set_limit(kCloseError);
  closeness.set_explanation(absl::StrFormat(
      "Its output error of %.3g is %s the limit of %g, so %s; kvtide tune "
      "checks that on live answers.",
      error, closeness.close() ? "within" : "over", kCloseError,
      closeness.close() ? "its answers should be much like the full cache's"
                        : "expect to lose answers that the full cache gives"));
}

}  // namespace

void Decide(const VerdictSettings& settings, const v1::PolicyMetrics& candidate,
            const v1::PolicyMetrics& ordinary, v1::Verdict& verdict) {
  v1::Verdict::Metrics& metrics = *verdict.mutable_metrics();
  Compare(candidate, ordinary, settings.seed, metrics);
  const std::string& name = settings.candidate;
  if (metrics.blocks() < kLeastBlocks) {
    Abstain(verdict, "KVTIDE_TRACE_TOO_SHORT",
            absl::StrFormat("The trace is too short to tell: it has %d blocks "
                            "of %d decode steps to judge by, and needs %d.",
                            metrics.blocks(), kBlockSteps, kLeastBlocks));
  } else if (metrics.avoided_missed_mass().low() <= 0) {
    Abstain(verdict, "KVTIDE_NO_MISSED_MASS_BENEFIT",
            NoClearGain(name, "missed mass", metrics.avoided_missed_mass()));
  } else if (metrics.avoided_output_error().low() <= 0) {
    Abstain(verdict, "KVTIDE_NO_OUTPUT_ERROR_BENEFIT",
            NoClearGain(name, "output error", metrics.avoided_output_error()));
  } else if (metrics.recovery_events() == 0) {
    Abstain(verdict, "KVTIDE_NO_RECOVERY_EVENT",
            absl::StrCat(name, " beats ", kOrdinary,
                         ", but never by recovering a warm window."));
  } else if (settings.max_error &&
             candidate.output_error() > *settings.max_error) {
    Abstain(verdict, "KVTIDE_MAX_ERROR_EXCEEDED",
            absl::StrFormat("%s beats %s, but its output error of %.3g is over "
                            "the limit of %g.",
                            name, kOrdinary, candidate.output_error(),
                            *settings.max_error));
  } else {
    Conclude(
        verdict, v1::OUTCOME_SUPPORTED, v1::DECISION_INTEGRATE,
        "KVTIDE_EVALUATED",
        absl::StrFormat("%s beats %s on missed mass (%.3g against %.3g) and on "
                        "output error (%.3g against %.3g), with %d recoveries.",
                        name, kOrdinary, candidate.future_missed_mass(),
                        ordinary.future_missed_mass(), candidate.output_error(),
                        ordinary.output_error(), metrics.recovery_events()));
  }
}

v1::Report Judge(const VerdictSettings& settings, const ReplayOptions& options,
                 const Trace& trace, const Replayed& replayed,
                 const BudgetRun& run) {
  v1::Report report = Blank(settings, options, run.budget);
  v1::Verdict& verdict = *report.mutable_verdict();
  v1::Verdict::Provenance& pins = *verdict.mutable_provenance();
  pins.set_model(trace.model);
  pins.set_layers(trace.layers.size());
  pins.set_tokens(trace.tokens);
  pins.set_prompt_tokens(trace.prompt_tokens);
  pins.set_kernels(replayed.kernels);
  pins.set_hot_dtype(DTypeName(options.hot_dtype.value_or(trace.hot_dtype)));
  for (const PolicyRun& policy : run.policies) {
    (*report.mutable_policies())[policy.runner.policy()] = policy.metrics;
    pins.set_budget_bytes(policy.runner.cache().stats().budget_bytes);
  }
  AddNotes(trace, run, report);

  if (const PolicyRun* candidate = run.Find(settings.candidate)) {
    Decide(settings, candidate->metrics, run.Find(kOrdinary)->metrics, verdict);
    AddEvidence(settings, run, report);
    if (verdict.metrics().blocks() >= kLeastBlocks)
      AddCloseness(candidate->metrics.output_error(), report);
  } else {
    Abstain(verdict, "KVTIDE_TRACE_TOO_SHORT",
            absl::StrCat("The trace is too short to tell: ", run.budget,
                         " of its ", trace.tokens,
                         " tokens cannot hold the sinks and recent tokens. "
                         "Record a longer trace, or raise the budget."));
  }
  if (settings.unobservable) {
    Conclude(
        verdict, v1::OUTCOME_DELEGATE, v1::DECISION_ABSTAIN,
        "KVTIDE_RUNTIME_EVIDENCE_REQUIRED",
        absl::StrCat("The device \"", absl::Utf8SafeCEscape(settings.device),
                     "\" cannot be observed here (", *settings.unobservable,
                     "), and latency is never modeled. On the CPU: ",
                     verdict.explanation()));
  }
  return report;
}

v1::Report Unsupported(const VerdictSettings& settings,
                       const ReplayOptions& options, const std::string& budget,
                       const absl::Status& fault) {
  v1::Report report = Blank(settings, options, budget);
  Conclude(
      *report.mutable_verdict(), v1::OUTCOME_UNSUPPORTED, v1::DECISION_ABSTAIN,
      absl::IsUnimplemented(fault) ? "KVTIDE_UNKNOWN_TRACE_VERSION"
                                   : "KVTIDE_INVALID_TRACE",
      absl::StrCat("The trace cannot be replayed: ", fault.message(), "."));
  return report;
}

std::string Headline(const v1::Closeness& closeness) {
  return closeness.close() ? "Close to the full cache"
                           : "Not close to the full cache";
}

std::string Headline(const v1::Verdict& verdict) {
  if (verdict.outcome() == v1::OUTCOME_DELEGATE) return "delegate";
  if (verdict.outcome() == v1::OUTCOME_UNSUPPORTED) return "unsupported";
  return verdict.decision() == v1::DECISION_INTEGRATE ? "integrate" : "abstain";
}

}  // namespace kvtide::replay
