#ifndef KVTIDE_SIDECAR_TENANTS_H_
#define KVTIDE_SIDECAR_TENANTS_H_

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvtide::server {

// The most that one tenant may take of what the server has.
struct Allowance {
  // `text` is like "memory=1GiB, sessions=8". What it leaves out is as in
  // `base`.
  static absl::StatusOr<Allowance> Parse(absl::string_view text,
                                         Allowance base);
  bool operator==(const Allowance& other) const = default;

  int64_t memory_bytes = INT64_MAX;
  int64_t store_bytes = INT64_MAX;
  int64_t backing_bytes = INT64_MAX;
  int64_t sessions = INT64_MAX;
  int64_t sequences = INT64_MAX;
};

struct Tenant {
  bool operator==(const Tenant& other) const { return id == other.id; }

  std::string id;  // Sixteen hexadecimal digits.
  Allowance allowance;
};

// Who may call. With no tokens anyone may, and all are one tenant.
class Tenants {
 public:
  explicit Tenants(Allowance usual) : usual_(usual) {}

  // One token a line, which an allowance may follow. Blank lines, and those
  // that begin with #, are skipped.
  absl::Status AddTokens(absl::string_view text);

  // `authorization` is that header's value.
  absl::StatusOr<Tenant> Identify(absl::string_view authorization) const;

 private:
  Allowance usual_;
  // Only digests are compared, so the time taken tells nothing of a token.
  std::map<std::string, Allowance> by_digest_;
};

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_TENANTS_H_
