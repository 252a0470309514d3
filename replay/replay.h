// Plays a trace through several policies and budgets, beside exact attention.

#ifndef KVTIDE_REPLAY_REPLAY_H_
#define KVTIDE_REPLAY_REPLAY_H_

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cachemgr/options.h"
#include "kvtide/v1/verdict.pb.h"
#include "replay/cache_runner.h"
#include "replay/io/profile.h"
#include "replay/metrics.h"
#include "replay/statistics.h"
#include "replay/tier_map.h"
#include "replay/trace.h"

namespace kvtide::replay {

// The policy that every other is judged against. It is always played.
inline constexpr char kOrdinary[] = "evict";

struct ReplayOptions {
  std::vector<std::string> policies;  // In the order of the results.
  std::vector<std::string> budgets;   // A percentage is of the whole trace.
  int64_t chunk = 128;                // Prompt tokens a call.
  std::optional<DType> hot_dtype;     // By default the trace's.
  std::optional<int> sink_tokens;
  int recent_tokens = CacheOptions().recent_tokens;
  std::string kv_types;  // For the fixed policy.
  std::string backing;   // For adaptive and fixed.
  std::string backing_limit;
  std::optional<ProfileFile> profile;  // Likewise.
  std::string nvm_noise;               // For the fixed policy.
  int threads = 0;  // For exact attention, as in PoolOptions.
  std::function<void(int64_t tokens_done)> progress;
};

// One KV head of the trace, and the mass that exact attention gave each of its
// positions, summed over the query heads.
struct ExactHead {
  int layer = 0;  // In Trace::layers.
  int kv_head = 0;
  std::vector<float> mass_so_far;
  std::vector<float> block_mass;  // In the last full block.
  // For each step of the latest block, the squared norm of the outputs.
  std::array<double, kBlockSteps> energy{};
};

// The same head under one policy.
struct HeadRecord {
  TierMap before;  // As the last full block began,
  TierMap after;   // and as it ended.
  Mean least_missed_mass;
  Mean churn;
  Mean score_agreement;
  Episodes episodes;
  std::map<int64_t, int64_t> hits;  // Window to the position of its last hit.
  int64_t hit_bytes = 0;
  int64_t lookups = 0;
  RelativeError lookup_error;
  // Of the latest block.
  std::optional<double> missed_mass;
  std::array<double, kBlockSteps> squared_error{};
};

struct PolicyRun {
  CacheRunner runner;
  std::vector<HeadRecord> heads;  // One for each ExactHead.
  Mean missed_mass;
  RelativeError output_error;
  std::vector<double> layer_errors;  // For each step and layer.
  v1::PolicyMetrics metrics;
};

struct BudgetRun {
  // Null if the policy was not played.
  const PolicyRun* Find(const std::string& policy) const;

  std::string budget;
  // A policy is left out if this percentage of so short a trace is under its
  // minimum; all are, if that is so of kOrdinary.
  std::vector<PolicyRun> policies;
  std::vector<std::string> left_out;
  std::string warning;  // About the options.
};

// Refers to the trace.
struct Replayed {
  std::vector<ExactHead> exact;
  std::vector<BudgetRun> budgets;
  std::string kernels;
  std::string device;
};

// Fails for what is wrong with the options whatever the trace.
absl::Status CheckOptions(const ReplayOptions& options);

// Equal calls give equal metrics, whatever the threads.
absl::StatusOr<Replayed> Replay(const Trace& trace,
                                const ReplayOptions& options, const Pool& pool);

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_REPLAY_H_
