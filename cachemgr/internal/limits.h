// What the words of a budget mean, in bytes.

#ifndef KVTIDE_CACHEMGR_INTERNAL_LIMITS_H_
#define KVTIDE_CACHEMGR_INTERNAL_LIMITS_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "cachemgr/internal/layout.h"
#include "cachemgr/options.h"

namespace kvtide::internal {

// Reads and checks the budget and backing_limit of `options`, which are
// otherwise the layout's.
absl::StatusOr<Limits> LimitsOf(const Layout& layout,
                                const CacheOptions& options);

// See CacheStats::lossless_tokens. The bytes are the budget's, less its pins'.
int64_t LosslessTokens(const Layout& layout, int64_t bytes);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_LIMITS_H_
