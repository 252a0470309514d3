// Attention with nothing compressed, straight from a trace. It shares no
// arithmetic with the cache that it is the yardstick for.

#ifndef KVTIDE_REPLAY_EXACT_H_
#define KVTIDE_REPLAY_EXACT_H_

#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "replay/trace.h"

namespace kvtide::replay {

// One query head at one position.
struct ExactRow {
  int64_t position;
  int query_head;                  // In the layer.
  std::span<const float> weights;  // For the positions up to its own.
  std::span<const float> output;   // Empty unless asked for.
};

enum class Wanted { kWeights, kWeightsAndOutput };

// Calls `visit` for the queries at [first, end) of each query head that shares
// `kv_head`, in order of position and then of head. Its memory is that of one
// head's keys and values, as floats.
void AttendExactly(const TraceLayer& layer, int kv_head, int64_t first,
                   int64_t end, Wanted wanted,
                   absl::FunctionRef<void(const ExactRow&)> visit);

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_EXACT_H_
