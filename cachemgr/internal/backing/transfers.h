// Windows on their way between a sequence's pages and its backing store.

#ifndef KVTIDE_CACHEMGR_INTERNAL_BACKING_TRANSFERS_H_
#define KVTIDE_CACHEMGR_INTERNAL_BACKING_TRANSFERS_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "cachemgr/internal/head_windows.h"
#include "cachemgr/internal/sequence.h"

namespace kvtide::internal {

// Gives the store the exact pages of windows that are still in the caller's
// memory, while it has room. They pass through the staging buffer.
void KeepIncoming(Sequence& sequence, const Incoming& incoming,
                  std::span<const eviction::Move> windows, std::byte* staging);

// Before a policy's moves are applied: puts in the index each window that they
// delete, if the store has its exact page or has room for it. `incoming` is
// null outside a step.
void IndexDeleted(Sequence& sequence, const Incoming* incoming,
                  std::span<const eviction::Move> moves, std::byte* staging);

// The indexed windows that are in steady demand, up to about `bytes` of them.
std::vector<WindowId> InDemand(const Sequence& sequence, int64_t bytes);

// What indexed windows will be charged once they are restored.
int64_t RestoredBytes(const Layout& layout, std::span<const WindowId> ids);

// Makes an indexed window hot again, unless its page turns out to be lost.
// There must be room for it.
void Restore(Sequence& sequence, const WindowId& id);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_BACKING_TRANSFERS_H_
