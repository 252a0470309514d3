// Any bytes are refused, or else replay to finite figures.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "replay/io/proto_json.h"
#include "replay/io/safetensors.h"
#include "replay/replay.h"
#include "replay/report/page.h"
#include "replay/trace.h"
#include "replay/verdict.h"

namespace kvtide::replay {

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto file =
      ParseSafetensors({reinterpret_cast<const char*>(data), size});
  if (!file.ok()) return 0;
  const auto trace = ReadTrace(*file);
  if (!trace.ok()) return 0;
  const ReplayOptions options = {.policies = {"qevict"},
                                 .budgets = {"60%"},
                                 .sink_tokens = 1,
                                 .recent_tokens = 8,
                                 .threads = 1};
  const Replayed replayed =
      Replay(*trace, options, Pool::Create({.threads = 1}).value()).value();
  const v1::Report report =
      Judge({}, options, *trace, replayed, replayed.budgets.front());
  for (const auto& [policy, metrics] : report.policies()) {
    if (!std::isfinite(metrics.output_error() + metrics.future_missed_mass() +
                       metrics.score_agreement())) {
      std::abort();
    }
  }
  ToJson(report, JsonStyle::kOneLine);
  Page().Add({&report, 1}, *trace, replayed);
  return 0;
}

}  // namespace kvtide::replay
