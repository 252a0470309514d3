// Forks, and the few pages that are copied so that the rest can be shared.

#ifndef KVTIDE_CACHEMGR_INTERNAL_FORK_H_
#define KVTIDE_CACHEMGR_INTERNAL_FORK_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cachemgr/internal/sequence.h"

namespace kvtide::internal {

// It shares its parent's pages, unless those lie in borrowed extents, which may
// go when the parent does.
absl::StatusOr<std::unique_ptr<Sequence>> Fork(Sequence& parent);

// Borrowed extents are for one sequence alone, so it stops sharing first.
absl::Status BorrowExtents(Sequence& sequence,
                           std::span<std::byte* const> extents);

// Appending writes in place. So this copies the pages that have room for more
// tokens, if they may be shared. That writes at most OpenPageBytes, for which
// the room must be secured.
void UnshareOpenPages(Sequence& sequence);
int64_t OpenPageBytes(const Layout& layout, int64_t fewest_tokens);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_FORK_H_
