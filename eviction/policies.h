// The factories behind the table in policy.cc.

#ifndef KVTIDE_EVICTION_POLICIES_H_
#define KVTIDE_EVICTION_POLICIES_H_

#include <memory>

#include "absl/status/statusor.h"
#include "eviction/policy.h"

namespace kvtide::eviction {

using MadePolicy = absl::StatusOr<std::unique_ptr<Policy>>;

MadePolicy MakeAdaptive(const PolicyOptions& options);
MadePolicy MakeQEvict(const PolicyOptions& options);
MadePolicy MakeEvict(const PolicyOptions& options);
MadePolicy MakeRecent(const PolicyOptions& options);
MadePolicy MakeFixed(const PolicyOptions& options);

}  // namespace kvtide::eviction

#endif  // KVTIDE_EVICTION_POLICIES_H_
