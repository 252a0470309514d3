// What a cache takes from its profile.

#ifndef KVTIDE_CACHEMGR_INTERNAL_PROFILES_H_
#define KVTIDE_CACHEMGR_INTERNAL_PROFILES_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cachemgr/options.h"
#include "eviction/policy.h"
#include "kernels/formats/nvm.h"

namespace kvtide::internal {

// Whether the profile, if there is one, is sound and is for these layers.
absl::Status CheckProfile(const CacheOptions& options);

// Gives a policy the weights and look-ups, if there is a profile.
void AddProfile(const CacheOptions& options, eviction::PolicyOptions& policy);

absl::StatusOr<kernels::Nvm> NvmOf(const CacheOptions& options);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_PROFILES_H_
