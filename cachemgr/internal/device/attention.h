// A step's attention, on a back end whose pages are in a device's memory.

#ifndef KVTIDE_CACHEMGR_INTERNAL_DEVICE_ATTENTION_H_
#define KVTIDE_CACHEMGR_INTERNAL_DEVICE_ATTENTION_H_

#include <span>

#include "absl/status/status.h"
#include "cachemgr/internal/step_plan.h"
#include "kernels/device_attention.h"

namespace kvtide::internal {

// The last part of planning: secures the memory of the device's tables.
absl::Status ReserveOnDevice(const StepPlan& step);

// As AttendOnHost, but the statistics stay on the device.
void AttendOnDevice(kernels::DeviceAttention& device,
                    std::span<StepPlan> steps);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_DEVICE_ATTENTION_H_
