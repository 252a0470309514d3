#ifndef KVTIDE_CACHEMGR_INTERNAL_BACKENDS_H_
#define KVTIDE_CACHEMGR_INTERNAL_BACKENDS_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "cachemgr/options.h"
#include "kernels/backend.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/isa.h"

namespace kvtide::internal {

// An empty name gives the fastest that the processor has.
absl::StatusOr<const kernels::Isa*> ChooseIsa(const std::string& name);

// The back end that the options' device and kernels name.
absl::StatusOr<std::unique_ptr<kernels::Backend>> MakeBackend(
    const PoolOptions& options, kernels::Lender lender = nullptr);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_BACKENDS_H_
