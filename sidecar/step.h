#ifndef KVTIDE_SIDECAR_STEP_H_
#define KVTIDE_SIDECAR_STEP_H_

#include "absl/status/statusor.h"
#include "kvtide/v1/sidecar.pb.h"
#include "sidecar/metrics.h"
#include "sidecar/quota.h"
#include "sidecar/session.h"

namespace kvtide::server {

// Serves one request of a step stream. Outputs are kept for a retry as far as
// `retry_room` allows. Only a request with too many entries fails as a whole.
absl::StatusOr<v1::StepResponse> RunStep(Session& session,
                                         const v1::StepRequest& request,
                                         Quota& retry_room, Metrics& metrics);

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_STEP_H_
