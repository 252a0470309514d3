// The server's end of a client's socket pair; see StepOverSocket in
// sidecar.proto.

#ifndef KVTIDE_SIDECAR_STEP_SOCKET_H_
#define KVTIDE_SIDECAR_STEP_SOCKET_H_

#include <cstddef>
#include <functional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/descriptor.h"
#include "kvtide/v1/sidecar.pb.h"

namespace kvtide::server {

// Reads and writes as a gRPC stream does: false means that it has ended.
class StepSocket {
 public:
  // A wait ends soon after `cancelled` turns true.
  static absl::StatusOr<StepSocket> Open(Descriptor socket,
                                         std::function<bool()> cancelled);

  bool Read(v1::StepRequest* request);
  bool Write(const v1::StepResponse& response);

  // What was wrong with a request, if that is why it ended.
  const absl::Status& status() const { return status_; }

 private:
  StepSocket(Descriptor socket, std::function<bool()> cancelled)
      : socket_(std::move(socket)), cancelled_(std::move(cancelled)) {}

  bool Await(short event) const;  // NOLINT(google-runtime-int): as poll has it.
  bool ReceiveAtLeast(size_t bytes);

  Descriptor socket_;
  std::function<bool()> cancelled_;
  std::string received_;
  absl::Status status_;
};

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_STEP_SOCKET_H_
