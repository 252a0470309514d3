#ifndef KVTIDE_REPLAY_CONTRACT_EMIT_H_
#define KVTIDE_REPLAY_CONTRACT_EMIT_H_

#include <string>

#include "absl/status/statusor.h"
#include "kvtide/v1/qevicteval.pb.h"
#include "replay/replay.h"
#include "replay/trace.h"
#include "replay/verdict.h"

namespace kvtide::replay {

// A request that describes qevict and ordinary eviction as the last full block
// of a replay began. If the device can be observed, it pins the latencies to
// this machine, this executable and `command`.
absl::StatusOr<v1::ContractRequest> EmitContract(
    const VerdictSettings& settings, const Trace& trace,
    const Replayed& replayed, const std::string& command);

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_CONTRACT_EMIT_H_
