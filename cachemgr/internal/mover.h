#ifndef KVTIDE_CACHEMGR_INTERNAL_MOVER_H_
#define KVTIDE_CACHEMGR_INTERNAL_MOVER_H_

#include <cstddef>
#include <span>
#include <vector>

#include "cachemgr/internal/sequence.h"
#include "eviction/policy.h"
#include "kernels/backend.h"

namespace kvtide::internal {

// Moves windows to other rungs, in a few batches of the back end's, which
// changes the slots of those after a deleted one. The room must be secured,
// and `staging` has Limits::staging_bytes.
// Memory stays within the greater of the charges before and after.
//
// A promotion whose exact page turns out to be lost is left out, unless its
// window is pinned or has room for more tokens.
void ApplyMoves(Sequence& sequence, std::span<const eviction::Move> moves,
                std::byte* staging);

// Frees the codes that a promoted window has kept, if it has.
void DropKeptCodes(Sequence& sequence, const WindowId& id);

// Codes the tokens of `from` into `to`, which may begin earlier if it is hot.
void AddTranscodings(const LayerLayout& layer, const kernels::WindowView& from,
                     kernels::WindowView to,
                     std::vector<kernels::Transcoding>& transcodings);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_MOVER_H_
