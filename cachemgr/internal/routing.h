#ifndef KVTIDE_CACHEMGR_INTERNAL_ROUTING_H_
#define KVTIDE_CACHEMGR_INTERNAL_ROUTING_H_

#include <cstddef>

#include "cachemgr/internal/sequence.h"
#include "eviction/policy.h"

namespace kvtide::internal {

// Shows the policy the whole sequence, and carries out its moves; see
// ApplyMoves.
void Route(Sequence& sequence, const eviction::Step& step, std::byte* staging);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_ROUTING_H_
