// Puts a step's tokens into pages. The room must be secured.

#ifndef KVTIDE_CACHEMGR_INTERNAL_STORING_H_
#define KVTIDE_CACHEMGR_INTERNAL_STORING_H_

#include <cstddef>

#include "cachemgr/internal/head_windows.h"
#include "cachemgr/internal/sequence.h"

namespace kvtide::internal {

// Stores the pages of sinks that the step begins.
void StoreNewSinks(Sequence& sequence, const Incoming& incoming);

// After routing: stores the step's new windows, each straight on its rung.
// `staging` has Limits::staging_bytes.
void StoreNewWindows(Sequence& sequence, const Incoming& incoming,
                     std::byte* staging);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_STORING_H_
