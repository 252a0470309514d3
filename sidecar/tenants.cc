#include "sidecar/tenants.h"

#include <algorithm>
#include <regex>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"
#include "cachemgr/size.h"
#include "replay/io/sha256.h"

namespace kvtide::server {
namespace {

constexpr size_t kLeastTokenBytes = 16;
constexpr size_t kTenantDigits = 16;
constexpr size_t kMostAllowanceBytes = 1000;

struct Field {
  absl::string_view name;
  int64_t Allowance::*member;
  bool is_size;
};

constexpr Field kFields[] = {{"memory", &Allowance::memory_bytes, true},
                             {"store", &Allowance::store_bytes, true},
                             {"backing", &Allowance::backing_bytes, true},
                             {"sessions", &Allowance::sessions, false},
                             {"sequences", &Allowance::sequences, false}};

absl::StatusOr<int64_t> ParseAmount(const Field& field,
                                    const std::string& text) {
  if (field.is_size) return ParseBytes(field.name, text);
  if (int64_t count = 0; absl::SimpleAtoi(text, &count) && count >= 0)
    return count;
  return absl::InvalidArgumentError(absl::StrCat(
      field.name, " is \"", text, "\", but must be a whole number"));
}

std::string DigestOf(absl::string_view token) {
  replay::Hasher hasher;
  hasher.Add(token);
  return hasher.Finish();
}

}  // namespace

absl::StatusOr<Allowance> Allowance::Parse(absl::string_view text,
                                           Allowance base) {
  // The text is not repeated, as it may be a token.
  absl::Status malformed = absl::InvalidArgumentError(
      "a quota must be like memory=1GiB, and name each of memory, store, "
      "backing, sessions and sequences at most once");
  if (text.size() > kMostAllowanceBytes) return malformed;
  const std::regex form(
      R"([\s,;]*(\w+)\s*=\s*([^\s,;=]*(?: +[a-z]+\b(?!\s*=))?)[\s,;]*)");
  std::set<const Field*> seen;
  std::smatch parts;
  for (std::string rest =
           absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
       !rest.empty(); rest = parts.suffix()) {
    if (!std::regex_search(rest, parts, form,
                           std::regex_constants::match_continuous))
      return malformed;
    const Field* field = std::ranges::find(kFields, parts.str(1), &Field::name);
    if (field == std::end(kFields) || !seen.insert(field).second)
      return malformed;
    KVTIDE_ASSIGN_OR_RETURN(base.*field->member, ParseAmount(*field, parts[2]));
  }
  return base;
}

absl::Status Tenants::AddTokens(absl::string_view text) {
  int number = 0;
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    line = absl::StripAsciiWhitespace(line);
    if (line.empty() || line.front() == '#') continue;
    const auto bad = [&](absl::string_view why) {
      return absl::InvalidArgumentError(absl::StrCat("line ", number, why));
    };
    const absl::string_view token = line.substr(0, line.find_first_of(" \t"));
    if (token.size() < kLeastTokenBytes ||
        !std::ranges::all_of(token, absl::ascii_isgraph)) {
      return bad(absl::StrCat(" must be a token of ", kLeastTokenBytes,
                              " or more ASCII characters with no spaces"));
    }
    const auto allowance = Allowance::Parse(line.substr(token.size()), usual_);
    if (!allowance.ok())
      return bad(
          absl::StrCat(", after its token: ", allowance.status().message()));
    if (by_digest_.emplace(DigestOf(token), *allowance).first->second !=
        *allowance)
      return bad(" repeats a token with other quotas");
  }
  return by_digest_.empty() ? absl::InvalidArgumentError("it has no token")
                            : absl::OkStatus();
}

absl::StatusOr<Tenant> Tenants::Identify(
    absl::string_view authorization) const {
  constexpr absl::string_view kScheme = "Bearer ";
  if (by_digest_.empty())
    return Tenant{std::string(kTenantDigits, '0'), usual_};
  if (absl::StartsWithIgnoreCase(authorization, kScheme)) {
    const auto found =
        by_digest_.find(DigestOf(authorization.substr(kScheme.size())));
    if (found != by_digest_.end())
      return Tenant{found->first.substr(0, kTenantDigits), found->second};
  }
  return absl::UnauthenticatedError(
      "this server needs a bearer token that it knows");
}

}  // namespace kvtide::server
