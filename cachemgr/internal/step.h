#ifndef KVTIDE_CACHEMGR_INTERNAL_STEP_H_
#define KVTIDE_CACHEMGR_INTERNAL_STEP_H_

#include <span>

#include "absl/status/status.h"
#include "cachemgr/internal/pool_state.h"
#include "cachemgr/internal/sequence.h"
#include "cachemgr/pool.h"

namespace kvtide::internal {

struct StepEntry {
  Sequence* sequence = nullptr;
  AttendRequest request;
  absl::Status status;  // An entry that has failed already is passed over.
};

// Attends one layer for a batch of the pool's sequences, and stores its tokens.
// See Pool::Attend.
void RunStep(PoolState& pool, int layer, std::span<StepEntry> batch);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_STEP_H_
