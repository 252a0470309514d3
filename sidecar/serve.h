#ifndef KVTIDE_SIDECAR_SERVE_H_
#define KVTIDE_SIDECAR_SERVE_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cachemgr/options.h"
#include "sidecar/stores/store.h"

namespace kvtide::server {

// The flags, as they were typed.
struct Flags {
  std::vector<std::string> listen;
  std::string memory = "1GiB";
  std::string lease = "30s";
  StoreOptions store;  // But for its time to live.
  std::string store_size = "16GiB";
  std::string ttl = "24h";
  std::string backing;
  std::string backing_size = "64GiB";
  std::string token_file;
  std::string tenant_quota;
  std::string tls_cert;
  std::string tls_key;
  std::string metrics;
  bool public_metrics = false;
  PoolOptions pool;
};

// Serves until SIGTERM or SIGINT, and gives the exit status: 1 if a sequence
// could then not be parked. Call it before starting any thread.
absl::StatusOr<int> Serve(const Flags& flags);

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_SERVE_H_
