// Puts a step's tokens into pages. The room must be secured.

#ifndef KVTIDE_CACHEMGR_INTERNAL_STORING_H_
#define KVTIDE_CACHEMGR_INTERNAL_STORING_H_

#include <cstddef>
#include <vector>

#include "cachemgr/internal/head_windows.h"
#include "cachemgr/internal/sequence.h"
#include "kernels/backend.h"

namespace kvtide::internal {

// Before the table grows: adds the moves for the tokens that fall among the
// sinks, or in the window being filled. They overwrite no token that is there.
void AddAppends(Sequence& sequence, const Incoming& incoming,
                std::vector<kernels::Transcoding>& appends);

// After routing: stores the step's new windows, each straight on its rung.
// `staging` has Limits::staging_bytes.
void StoreNewWindows(Sequence& sequence, const Incoming& incoming,
                     std::byte* staging);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_STORING_H_
