#ifndef KVTIDE_SIDECAR_TENANTS_H_
#define KVTIDE_SIDECAR_TENANTS_H_

#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "sidecar/snapshot_store.h"

namespace kvtide::server {

// Who may call. With no tokens anyone may, and all are one tenant.
class Tenants {
 public:
  // One token a line. Blank lines, and those that begin with #, are skipped.
  static absl::StatusOr<Tenants> Parse(absl::string_view text);

  bool empty() const { return digests_.empty(); }

  // `authorization` is that header's value.
  absl::StatusOr<Tenant> Identify(absl::string_view authorization) const;

 private:
  // Only digests are compared, so the time taken tells nothing of a token.
  std::set<std::string> digests_;
};

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_TENANTS_H_
