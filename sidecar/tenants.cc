#include "sidecar/tenants.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "replay/io/sha256.h"

namespace kvtide::server {
namespace {

constexpr size_t kLeastTokenBytes = 16;
constexpr size_t kTenantDigits = 16;

std::string DigestOf(absl::string_view token) {
  replay::Hasher hasher;
  hasher.Add(token);
  return hasher.Finish();
}

}  // namespace

absl::StatusOr<Tenants> Tenants::Parse(absl::string_view text) {
  Tenants tenants;
  int number = 0;
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    line = absl::StripAsciiWhitespace(line);
    if (line.empty() || line.front() == '#') continue;
    if (line.size() < kLeastTokenBytes ||
        !std::ranges::all_of(line, absl::ascii_isgraph)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "line ", number, " must be a token of ", kLeastTokenBytes,
          " or more ASCII characters with no spaces"));
    }
    tenants.digests_.insert(DigestOf(line));
  }
  if (tenants.empty()) return absl::InvalidArgumentError("it has no token");
  return tenants;
}

absl::StatusOr<Tenant> Tenants::Identify(
    absl::string_view authorization) const {
  constexpr absl::string_view kScheme = "Bearer ";
  if (empty()) return Tenant(kTenantDigits, '0');
  if (absl::StartsWithIgnoreCase(authorization, kScheme)) {
    const std::string digest = DigestOf(authorization.substr(kScheme.size()));
    if (digests_.contains(digest)) return digest.substr(0, kTenantDigits);
  }
  return absl::UnauthenticatedError(
      "this server needs a bearer token that it knows");
}

}  // namespace kvtide::server
