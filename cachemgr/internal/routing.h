#ifndef KVTIDE_CACHEMGR_INTERNAL_ROUTING_H_
#define KVTIDE_CACHEMGR_INTERNAL_ROUTING_H_

#include <cstddef>

#include "cachemgr/internal/head_windows.h"
#include "cachemgr/internal/sequence.h"
#include "eviction/policy.h"

namespace kvtide::internal {

// Shows the policy the whole sequence, and carries out its moves; see
// ApplyMoves. Windows go to a backing store's index here, and come back from
// it. `incoming` is null outside a step.
void Route(Sequence& sequence, eviction::Step step, const Incoming* incoming,
           std::byte* staging);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_ROUTING_H_
