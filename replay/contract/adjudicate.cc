#include "replay/contract/adjudicate.h"

#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "replay/contract/digest.h"
#include "replay/io/json.h"
#include "replay/io/proto_json.h"

namespace kvtide::replay {
namespace {

using v1::ContractRequest;
using v1::ContractResult;

double RoundToNano(double value) {
  const double scaled = value * 1e9;
  // Adding 0 turns a negative zero into a plain one.
  return std::isfinite(scaled) ? std::round(scaled) / 1e9 + 0.0 : value;
}

bool IsValid(const ContractRequest::Event& event, int64_t index) {
  const std::string& tier = event.qevict_tier();
  return event.step() == index && !event.window_id().empty() &&
         event.quantized_bytes() > 0 &&
         event.quantized_bytes() <= event.full_bytes() &&
         event.future_attention_mass() >= 0 &&
         event.future_attention_mass() <= 1 &&
         (tier == "recoverable" ||
          (!event.reactivated() && (tier == "full" || tier == "deleted")));
}

bool IsObserved(const ContractRequest::Runtime& runtime) {
  return runtime.evidence() == "observed" && !runtime.platform().empty() &&
         !runtime.device().empty() && !runtime.command().empty() &&
         !runtime.captured_at().empty() &&
         !runtime.runtime_artifact_sha256().empty();
}

// The reason for which the request is unsupported; null if it is not.
const char* Fault(const ContractRequest& request, const std::string& digest) {
  const v1::ContractProvenance& pins = request.provenance();
  if (request.contract_version() != kContractVersion) {
    return "QEVICT_UNKNOWN_CONTRACT";
  }
  if (pins.recipe_id() != kRecipeId ||
      pins.recipe_revision() != kRecipeRevision ||
      pins.recipe_source() != kRecipeSource) {
    return "QEVICT_UNKNOWN_RECIPE";
  }
  if (pins.artifact_id().empty() || pins.artifact_version().empty() ||
      !absl::EqualsIgnoreCase(pins.artifact_sha256(), digest)) {
    return "QEVICT_INVALID_ARTIFACT";
  }
  for (int i = 0; i < request.trace_size(); ++i) {
    if (!IsValid(request.trace(i), i)) return "QEVICT_INVALID_TRACE";
  }
  return nullptr;
}

absl::Status MeasureTrace(const ContractRequest& request,
                          ContractResult::Metrics& metrics) {
  uint64_t ordinary = 0;
  uint64_t qevict = 0;
  uint64_t recoverable = 0;
  uint64_t read = 0;
  double ordinary_missed = 0;
  double qevict_missed = 0;
  for (const ContractRequest::Event& event : request.trace()) {
    bool overflowed = false;
    const auto add = [&](uint64_t& sum, uint64_t bytes) {
      overflowed |= __builtin_add_overflow(sum, bytes, &sum);
    };
    if (event.ordinary_evicted()) {
      ordinary_missed += event.future_attention_mass();
    } else {
      add(ordinary, event.full_bytes());
    }
    if (event.qevict_tier() == "full") {
      add(qevict, event.full_bytes());
    } else if (event.qevict_tier() == "recoverable") {
      add(qevict, event.quantized_bytes());
      add(recoverable, event.quantized_bytes());
    } else {
      qevict_missed += event.future_attention_mass();
    }
    if (event.reactivated()) {
      add(read, event.quantized_bytes());
      metrics.set_recovery_events(metrics.recovery_events() + 1);
    }
    if (overflowed) {
      return absl::InvalidArgumentError(absl::StrCat(
          "trace[", event.step(), "] takes a sum of bytes past 2^64 - 1"));
    }
  }
  metrics.set_ordinary_peak_bytes(ordinary);
  metrics.set_qevict_peak_bytes(qevict);
  metrics.set_recoverable_tier_bytes(recoverable);
  metrics.set_recovery_read_bytes(read);
  metrics.set_ordinary_future_missed_mass(RoundToNano(ordinary_missed));
  metrics.set_qevict_future_missed_mass(RoundToNano(qevict_missed));
  metrics.set_avoided_attention_drift(
      RoundToNano(ordinary_missed - qevict_missed));
  return absl::OkStatus();
}

absl::StatusOr<ContractResult> Evaluate(const ContractRequest& request,
                                        const std::string& digest) {
  ContractResult result;
  *result.mutable_provenance() = request.provenance();
  ContractResult::Metrics& metrics = *result.mutable_metrics();
  ContractResult::Evidence& evidence = *result.mutable_evidence();
  evidence.set_capacity_and_drift("modeled");
  evidence.set_latency("modeled");
  evidence.set_envelope("not evaluated");
  result.set_decision(v1::DECISION_ABSTAIN);
  const auto conclude = [&](v1::Outcome outcome, const char* reason) {
    result.set_outcome(outcome);
    result.set_reason(reason);
    return result;
  };

  if (const char* fault = Fault(request, digest)) {
    return conclude(v1::OUTCOME_UNSUPPORTED, fault);
  }
  if (request.provenance().runtime_id() != kRuntimeId ||
      request.provenance().runtime_version().empty()) {
    return conclude(v1::OUTCOME_DELEGATE, "QEVICT_UNKNOWN_RUNTIME");
  }
  KVTIDE_RETURN_IF_ERROR(MeasureTrace(request, metrics));
  const ContractRequest::Runtime& runtime = request.runtime();
  if (!IsObserved(runtime)) {
    evidence.set_envelope(
        "bounded trace modeled; latency requires a pinned runtime observation");
    return conclude(v1::OUTCOME_DELEGATE, "QEVICT_RUNTIME_EVIDENCE_REQUIRED");
  }
  evidence.set_latency("observed");
  evidence.set_envelope(absl::StrCat(runtime.platform(), "; ", runtime.device(),
                                     "; bounded fixture only"));
  metrics.set_ordinary_latency_ns(runtime.ordinary_latency_ns());
  metrics.set_qevict_latency_ns(runtime.qevict_latency_ns());
  metrics.set_recovery_latency_ns(runtime.recovery_latency_ns());
  metrics.set_latency_overhead_ns(
      RoundToNano(runtime.qevict_latency_ns() - runtime.ordinary_latency_ns()));
  if (metrics.recovery_events() == 0 ||
      metrics.avoided_attention_drift() <= 0) {
    return conclude(v1::OUTCOME_SUPPORTED, "QEVICT_NO_RECOVERY_BENEFIT");
  }
  result.set_decision(v1::DECISION_INTEGRATE);
  return conclude(v1::OUTCOME_SUPPORTED, "QEVICT_EVALUATED");
}

// A request may have an unknown field of that name.
bool IsFixture(const Json& document) {
  return document.contains("request") && !document.contains("contract_version");
}

absl::StatusOr<ContractResult> EvaluateDocument(const Json& document) {
  const Json& json = IsFixture(document) ? document["request"] : document;
  ContractRequest request;
  KVTIDE_RETURN_IF_ERROR(FromJson(json, request));
  return Evaluate(request, Member(json, "trace").is_null()
                               ? DigestOfNoTrace()
                               : DigestOfTrace(request));
}

// As in a request, an absent field reads as zero and an unknown one is ignored.
void ListDifferences(const Json& found, const Json& stored,
                     const std::string& path, std::vector<std::string>& lines) {
  if (found.is_object() && (stored.is_object() || stored.is_null())) {
    for (const auto& [key, value] : found.items()) {
      ListDifferences(value, Member(stored, key), absl::StrCat(path, ".", key),
                      lines);
    }
  } else if (found != (stored.is_null() ? Json(found.type()) : stored)) {
    lines.push_back(absl::StrCat(path, " is ", Excerpt(found),
                                 ", but the fixture has ", Excerpt(stored)));
  }
}

}  // namespace

absl::StatusOr<ContractResult> Adjudicate(absl::string_view json) {
  KVTIDE_ASSIGN_OR_RETURN(const Json document, ParseJson(json));
  return EvaluateDocument(document);
}

absl::StatusOr<std::vector<std::string>> CheckFixture(absl::string_view json) {
  KVTIDE_ASSIGN_OR_RETURN(const Json document, ParseJson(json));
  if (!IsFixture(document) || !Member(document, "result").is_object()) {
    return absl::InvalidArgumentError(
        "it is not a fixture, which has both a request and a result");
  }
  KVTIDE_ASSIGN_OR_RETURN(const ContractResult result,
                          EvaluateDocument(document));
  std::vector<std::string> lines;
  ListDifferences(Json::parse(ToJson(result, JsonStyle::kOneLine)),
                  document["result"], "result", lines);
  return lines;
}

}  // namespace kvtide::replay
