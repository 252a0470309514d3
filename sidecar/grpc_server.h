#ifndef KVTIDE_SIDECAR_GRPC_SERVER_H_
#define KVTIDE_SIDECAR_GRPC_SERVER_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sidecar/handlers.h"
#include "sidecar/tenants.h"

namespace kvtide::server {

struct Listeners {
  std::vector<std::string> addresses;
  // PEM, for the TCP addresses. Empty for no TLS.
  std::string certificate;
  std::string key;
};

// Serves sidecar.proto, health checks and reflection, with a thread for each
// call. Destroying it refuses new calls, and waits for those under way.
class GrpcServer {
 public:
  // The components and the tenants must outlive it.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(
      const Listeners& listeners, const Components& components,
      const Tenants& tenants);

  virtual ~GrpcServer() = default;

  // With the port that was chosen in place of a 0.
  virtual std::vector<std::string> addresses() const = 0;
};

// Whether a server answers at an address that has no TLS. It needs no token.
absl::Status Probe(const std::string& address);

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_GRPC_SERVER_H_
