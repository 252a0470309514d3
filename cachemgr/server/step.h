#ifndef KVTIDE_CACHEMGR_SERVER_STEP_H_
#define KVTIDE_CACHEMGR_SERVER_STEP_H_

#include "absl/status/statusor.h"
#include "cachemgr/server/limits.h"
#include "cachemgr/server/metrics.h"
#include "cachemgr/server/session.h"
#include "kvtide/v1/sidecar.pb.h"

namespace kvtide::server {

// Serves one request of a step stream. Outputs are kept for a retry as far as
// `retry_room` allows. Only a request with too many entries fails as a whole.
absl::StatusOr<v1::StepResponse> RunStep(Session& session,
                                         const v1::StepRequest& request,
                                         Quota& retry_room, Metrics& metrics);

}  // namespace kvtide::server

#endif  // KVTIDE_CACHEMGR_SERVER_STEP_H_
