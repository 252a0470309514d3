#include "replay/contract/emit.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "base/status_macros.h"
#include "base/system.h"
#include "replay/contract/adjudicate.h"
#include "replay/contract/digest.h"
#include "replay/host.h"
#include "replay/io/files.h"
#include "replay/stopwatch.h"

namespace kvtide::replay {
namespace {

// One layer of both runs. Its heads are [first_head, first_head + kv_heads),
// and under these policies they all hold the same windows.
struct LayerView {
  const TraceLayer& layer;
  size_t first_head;
  const std::vector<ExactHead>& exact;
  const PolicyRun& qevict;
  const PolicyRun& ordinary;
};

const char* TierName(Tier tier) {
  if (tier == Tier::kHot) return "full";
  return tier == Tier::kWarm ? "recoverable" : "deleted";
}

// Each position's share of the block's mass, as a mean over all the heads of
// the trace. A sum of these over deleted positions is Future Missed Mass.
std::vector<float> Shares(const LayerView& view, int64_t tokens) {
  std::vector<float> shares(tokens);
  for (int h = 0; h < view.layer.options.kv_heads; ++h) {
    const std::vector<float>& mass = view.exact[view.first_head + h].block_mass;
    const double all = MassOn(mass, 0, tokens) * std::ssize(view.exact);
    for (int64_t p = 0; all > 0 && p < tokens; ++p) shares[p] += mass[p] / all;
  }
  return shares;
}

bool Reactivated(const LayerView& view, int64_t window) {
  for (int h = 0; h < view.layer.options.kv_heads; ++h) {
    const HeadRecord& head = view.qevict.heads[view.first_head + h];
    const auto hit = head.hits.find(window);
    if (head.after.windows[window].tier == Tier::kHot ||
        (hit != head.hits.end() && hit->second >= head.before.tokens)) {
      return true;
    }
  }
  return false;
}

void AddEvents(const LayerView& view, v1::ContractRequest& request) {
  const LayerOptions& shape = view.layer.options;
  const TierMap& ours = view.qevict.heads[view.first_head].before;
  const TierMap& theirs = view.ordinary.heads[view.first_head].before;
  const std::vector<float> shares = Shares(view, ours.tokens);
  // The recipe's own accounting, in which bookkeeping is free.
  const int64_t tokens = ours.window_tokens;
  const int64_t numbers = tokens * (shape.head_dim + shape.value_dim);
  const int64_t full = shape.kv_heads * 2 * numbers;
  const int64_t quantized = std::min(
      full, shape.kv_heads * (numbers / 4 + 4 * shape.head_dim + 4 * tokens));
  const auto gone = [&](int64_t w) {
    return w < std::ssize(ours.windows) &&
           ours.windows[w].tier == Tier::kCold &&
           theirs.windows[w].tier == Tier::kCold;
  };
  for (int64_t w = 0, end = 0; w < std::ssize(ours.windows); w = end) {
    // A run of windows that both have deleted is one event.
    for (end = w + 1; gone(w) && gone(end);) ++end;
    const Tier tier = ours.windows[w].tier;
    v1::ContractRequest::Event& event = *request.add_trace();
    event.set_step(request.trace_size() - 1);
    event.set_window_id(absl::StrCat("layers.", view.layer.number, "[",
                                     ours.Start(w), ":", ours.Start(end), "]"));
    event.set_full_bytes(full * (end - w));
    event.set_quantized_bytes(quantized * (end - w));
    event.set_future_attention_mass(
        std::min(1.0, MassOn(shares, ours.Start(w), ours.Start(end))));
    event.set_ordinary_evicted(theirs.windows[w].tier == Tier::kCold);
    event.set_qevict_tier(TierName(tier));
    event.set_reactivated(tier == Tier::kWarm && Reactivated(view, w));
  }
}

// The median time to promote one window of one layer, seen by pinning warm
// windows in copies of the cache. It is 0 if there is none to promote.
absl::StatusOr<double> TimeRecovery(const PolicyRun& run,
                                    const std::vector<ExactHead>& heads) {
  constexpr size_t kSamples = 9;
  const Cache& cache = run.runner.cache();
  std::vector<double> times;
  for (const auto& head : heads) {
    KVTIDE_ASSIGN_OR_RETURN(const TierMap map,
                            run.runner.Map(head.layer, head.kv_head));
    for (int64_t w = 0; w < map.older_windows && times.size() < kSamples; ++w) {
      if (map.windows[w].tier != Tier::kWarm) continue;
      KVTIDE_ASSIGN_OR_RETURN(Cache copy, cache.Fork());
      KVTIDE_RETURN_IF_ERROR(cache.pool().Synchronize());
      const Stopwatch watch;
      absl::Status pinned = copy.Pin(map.Start(w), map.End(w));
      pinned.Update(cache.pool().Synchronize());
      const double ns = watch.ns();
      KVTIDE_RETURN_IF_ERROR(About("cannot time a recovery", pinned));
      const int64_t moves = copy.stats().promotions - cache.stats().promotions;
      times.push_back(ns * cache.options().layers[head.layer].kv_heads / moves);
    }
  }
  return times.empty() ? 0 : Quantile(times, 0.5);
}

}  // namespace

absl::StatusOr<v1::ContractRequest> EmitContract(
    const VerdictSettings& settings, const Trace& trace,
    const Replayed& replayed, const std::string& command) {
  const BudgetRun& run = replayed.budgets.front();
  const PolicyRun* qevict = run.Find("qevict");
  if (qevict == nullptr || replayed.exact.front().block_mass.empty()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the trace is too short for a contract, which needs ", kBlockSteps,
        " decode steps and a budget that holds the recent tokens"));
  }
  const PolicyRun& ordinary = *run.Find(kOrdinary);
  v1::ContractRequest request;
  request.set_contract_version(kContractVersion);
  size_t head = 0;
  for (const TraceLayer& layer : trace.layers) {
    // An event is a window with its bytes, which a sharing layer has none of.
    if (!layer.options.shares_layer.has_value())
      AddEvents({layer, head, replayed.exact, *qevict, ordinary}, request);
    head += layer.options.kv_heads;
  }
  v1::ContractProvenance& pins = *request.mutable_provenance();
  pins.set_artifact_id("sha256:" + settings.sha256);
  pins.set_artifact_version(absl::StrCat("budget ", run.budget, ", position ",
                                         qevict->heads.front().before.tokens));
  pins.set_artifact_sha256(DigestOfTrace(request));
  pins.set_recipe_id(kRecipeId);
  pins.set_recipe_revision(kRecipeRevision);
  pins.set_recipe_source(kRecipeSource);
  pins.set_runtime_id(kRuntimeId);
  pins.set_runtime_version("kvtide-" KVTIDE_VERSION "-" + replayed.kernels);
  if (settings.unobservable) return request;

  KVTIDE_ASSIGN_OR_RETURN(const MappedFile self,
                          MappedFile::Open(system::kOwnProgram));
  KVTIDE_ASSIGN_OR_RETURN(const double recovery_ns,
                          TimeRecovery(*qevict, replayed.exact));
  v1::ContractRequest::Runtime& runtime = *request.mutable_runtime();
  runtime.set_evidence("observed");
  runtime.set_platform(HostPlatform());
  runtime.set_device(HostDevice(replayed.device));
  runtime.set_command(command);
  runtime.set_captured_at(
      absl::FormatTime(absl::RFC3339_sec, absl::Now(), absl::UTCTimeZone()));
  runtime.set_runtime_artifact_sha256(self.Sha256());
  runtime.set_ordinary_latency_ns(Quantile(ordinary.runner.step_ns(), 0.5));
  runtime.set_qevict_latency_ns(Quantile(qevict->runner.step_ns(), 0.5));
  runtime.set_recovery_latency_ns(recovery_ns);
  return request;
}

}  // namespace kvtide::replay
