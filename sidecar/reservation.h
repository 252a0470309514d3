// The room that sequences take on the server.

#ifndef KVTIDE_SIDECAR_RESERVATION_H_
#define KVTIDE_SIDECAR_RESERVATION_H_

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cachemgr/cache.h"
#include "sidecar/quota.h"
#include "sidecar/tenants.h"

namespace kvtide::server {

struct Quotas {
  // The server's.
  Quotas(int64_t memory_bytes, int64_t backing_bytes);
  // A tenant's part of those.
  Quotas(const Allowance& allowance, Quotas& server);

  Quota sessions;
  Quota sequences;
  Quota memory;
  Quota disk;
};

// The most that a cache can come to hold. A fork needs as much as a copy, since
// it may come to share nothing.
struct Needs {
  static Needs Of(const Cache& cache, int64_t more_pinned_tokens = 0);

  int64_t memory_bytes = 0;
  int64_t disk_bytes = 0;
};

// One sequence's, which goes back when this is destroyed.
class Reservation {
 public:
  static absl::StatusOr<Reservation> Take(Quotas& quotas, Needs needs);

  // Takes what it lacks of `wanted`, has `change` made, and keeps what `cache`
  // then needs. If either fails, it is as it was.
  absl::Status Change(const Cache& cache, Needs wanted,
                      absl::FunctionRef<absl::Status()> change);

 private:
  explicit Reservation(Quotas& quotas) : quotas_(&quotas) {}

  Quotas* quotas_;
  Quota::Share slot_;
  Quota::Share memory_;
  Quota::Share disk_;
};

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_RESERVATION_H_
