// Turns a replay into kvtide.verdict/v1.

#ifndef KVTIDE_REPLAY_VERDICT_H_
#define KVTIDE_REPLAY_VERDICT_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "kvtide/v1/verdict.pb.h"
#include "replay/replay.h"
#include "replay/trace.h"

namespace kvtide::replay {

struct VerdictSettings {
  std::string path;
  std::string sha256;
  std::string candidate = "adaptive";
  std::string device = "cpu";
  // If the replay had to run on the CPU instead: why.
  std::optional<std::string> unobservable;
  std::optional<double> max_error;
  uint64_t seed = 0;
};

// The report on one budget of a replay.
v1::Report Judge(const VerdictSettings& settings, const ReplayOptions& options,
                 const Trace& trace, const Replayed& replayed,
                 const BudgetRun& run);

// The report on a trace that ReadTrace refused with `fault`.
v1::Report Unsupported(const VerdictSettings& settings,
                       const ReplayOptions& options, const std::string& budget,
                       const absl::Status& fault);

// Fills in the metrics, and decides from them: all that Judge does short of
// evidence and provenance. The two must have the same blocks.
void Decide(const VerdictSettings& settings, const v1::PolicyMetrics& candidate,
            const v1::PolicyMetrics& ordinary, v1::Verdict& verdict);

// "integrate", "abstain", "delegate" or "unsupported".
std::string Headline(const v1::Verdict& verdict);
std::string Headline(const v1::Closeness& closeness);

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_VERDICT_H_
