// The C interface's structs, as the library's.

#ifndef KVTIDE_C_STRUCTS_H_
#define KVTIDE_C_STRUCTS_H_

#include <cstddef>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "c/kvtide.h"
#include "cachemgr/options.h"
#include "cachemgr/pool.h"
#include "cachemgr/stats.h"

namespace kvtide::c {

absl::Status CheckNotNull(const char* name, const void* pointer);

// Takes null for the defaults.
absl::StatusOr<Pool> CreatePool(const kvtide_pool_options* given);

absl::StatusOr<CacheOptions> ToOptions(const kvtide_cache_options* given);

absl::Status CheckRequests(const kvtide_request* requests, size_t count);
absl::StatusOr<AttendRequest> ToRequest(const kvtide_request& given,
                                        Cache* cache,
                                        const LayerOptions& layer);

absl::Status WriteStats(const CacheStats& stats, kvtide_stats* to);

}  // namespace kvtide::c

#endif  // KVTIDE_C_STRUCTS_H_
