// Which windows a sliding layer drops, and how far that lets truncation reach.
// A chunked layer slides too, a chunk at a time.

#ifndef KVTIDE_CACHEMGR_INTERNAL_SLIDING_H_
#define KVTIDE_CACHEMGR_INTERNAL_SLIDING_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "cachemgr/internal/page_table.h"
#include "cachemgr/internal/sequence.h"
#include "eviction/policy.h"

namespace kvtide::internal {

// Once `layer` has `tokens`, it need not keep the windows before this one: they
// are beyond recent_tokens and rewind_tokens from any query's sight.
int32_t FirstReachable(const PageTable& table, int layer, int64_t tokens);

// Notes, and gives the moves for, the windows to drop now that `layer` has
// grown. With `keep_undo`, it keeps those that it had when it was as short as
// the shortest layer, so that a half step can be undone. Without, no layer
// does. Those in a backing store's index go at once.
std::vector<eviction::Move> Slide(Sequence& sequence, int layer,
                                  bool keep_undo);

// Fails if a sliding layer has dropped tokens that the query at `tokens` sees.
absl::Status CheckReach(const PageTable& table, int64_t tokens);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_SLIDING_H_
