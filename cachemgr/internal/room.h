// Keeps a sequence's memory and its page table in step with each other.
//
// A call that writes pages begins with SecureRoom, after which it cannot fail,
// and ends with ReleaseRoom.

#ifndef KVTIDE_CACHEMGR_INTERNAL_ROOM_H_
#define KVTIDE_CACHEMGR_INTERNAL_ROOM_H_

#include "absl/status/status.h"
#include "cachemgr/internal/budget.h"
#include "cachemgr/internal/sequence.h"

namespace kvtide::internal {

absl::Status SecureRoom(Sequence& sequence, const Room& room);
// Also notes the peak, and keeps freed slabs from lifting the memory that is
// really held above it.
void ReleaseRoom(Sequence& sequence);

WindowBlocks Allocate(Sequence& sequence, const Storage& storage);
void Free(Sequence& sequence, const WindowBlocks& blocks,
          const Storage& storage);

// It must come between a Free and the next Allocate.
void Compact(Sequence& sequence);
// Gives the pool back what the sequence no longer needs. It ends a reservation.
void Shrink(Sequence& sequence);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_ROOM_H_
