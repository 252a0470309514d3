// A step's attention, on a back end whose pages are in the host's memory.

#ifndef KVTIDE_CACHEMGR_INTERNAL_HOST_ATTENTION_H_
#define KVTIDE_CACHEMGR_INTERNAL_HOST_ATTENTION_H_

#include <span>

#include "cachemgr/internal/step_plan.h"
#include "kernels/backend.h"

namespace kvtide::internal {

// Before the tables grow: attends, recalls, and fills each plan's reports. It
// also stores the tokens that continue a window or a page of sinks.
void AttendOnHost(kernels::Backend& backend, std::span<StepPlan> steps);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_HOST_ATTENTION_H_
