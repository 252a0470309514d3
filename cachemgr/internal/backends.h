#ifndef KVTIDE_CACHEMGR_INTERNAL_BACKENDS_H_
#define KVTIDE_CACHEMGR_INTERNAL_BACKENDS_H_

#include <memory>

#include "absl/status/statusor.h"
#include "cachemgr/options.h"
#include "kernels/backend.h"

namespace kvtide::internal {

// The back end that the options' device and kernels name.
absl::StatusOr<std::unique_ptr<kernels::Backend>> MakeBackend(
    const PoolOptions& options);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_BACKENDS_H_
