// The checks on what callers pass in.

#ifndef KVTIDE_CACHEMGR_INTERNAL_CHECKS_H_
#define KVTIDE_CACHEMGR_INTERNAL_CHECKS_H_

#include <array>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "cachemgr/internal/layout.h"
#include "cachemgr/options.h"
#include "cachemgr/pool.h"
#include "cachemgr/snapshot.h"
#include "eviction/policy.h"
#include "kernels/backend.h"

namespace kvtide::internal {

inline constexpr int64_t kMaxTokens = int64_t{1} << 30;

absl::Status CheckRange(absl::string_view field, int64_t value, int64_t least,
                        int64_t most);

absl::Status CheckPoolOptions(const PoolOptions& options);

// The defaults must be filled in.
absl::Status CheckCacheOptions(const CacheOptions& options,
                               const eviction::PolicyKind& policy);

LayerOptions WithDefaults(LayerOptions layer);

// Checks that a snapshot with these options is for that model.
absl::Status CheckModel(const CacheOptions& options,
                        const ExpectedModel& expected);

// Here and in the next, `layer` is the caller's number for it.
absl::Status CheckHead(const Layout& layout, int layer, int kv_head);

// Checks the layer's number and the request's shapes.
absl::Status CheckShapes(const Layout& layout, int layer,
                         const AttendRequest& request);

// Checks that a step's numbers are finite, and small enough to store.
using Magnitudes = std::array<float, kernels::kInputs>;
absl::Status CheckMagnitudes(const Layout& layout, int layer,
                             const Magnitudes& magnitudes);

// The same, as far as the back end can tell before the step.
absl::Status CheckValues(const Layout& layout, int layer,
                         const AttendRequest& request,
                         kernels::Backend& backend);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_CHECKS_H_
