// The changes to a sequence other than a step. See Cache for their contracts:
// each that fails has changed nothing.

#ifndef KVTIDE_CACHEMGR_INTERNAL_EDITS_H_
#define KVTIDE_CACHEMGR_INTERNAL_EDITS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "cachemgr/internal/layout.h"
#include "cachemgr/internal/sequence.h"

namespace kvtide::internal {

absl::Status Truncate(Sequence& sequence, int64_t tokens);
absl::Status Pin(Sequence& sequence, int64_t start, int64_t end);
absl::Status Unpin(Sequence& sequence, int64_t start, int64_t end);
// The backing store's limit may only rise.
absl::Status SetLimits(Sequence& sequence, const Limits& limits);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_EDITS_H_
