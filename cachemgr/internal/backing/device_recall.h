// Recall for a back end whose kernels cannot do it themselves.

#ifndef KVTIDE_CACHEMGR_INTERNAL_BACKING_DEVICE_RECALL_H_
#define KVTIDE_CACHEMGR_INTERNAL_BACKING_DEVICE_RECALL_H_

#include <cstddef>
#include <cstdint>

#include "cachemgr/internal/step_plan.h"

namespace kvtide::internal {

// The exact pages of recalled windows are attended from scratch of this size.
inline constexpr int64_t kRecallBytes = 4 << 20;

// Once a short step's jobs are submitted: if warm windows drew enough of its
// attention, attends their heads again with the exact pages in their place. It
// waits for the first results. With no exact pages it does nothing.
void RecallOnDevice(StepPlan& plan, std::byte* scratch);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_BACKING_DEVICE_RECALL_H_
