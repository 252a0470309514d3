#include "eviction/policy.h"

#include <string>

#include "absl/status/status.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace kvtide::eviction {

// Defined in the other files of this folder.
PolicyFactory MakeAdaptive, MakeQEvict, MakeEvict, MakeRecent, MakeFixed;

namespace {

constexpr PolicyKind kPolicies[] = {
    {"adaptive", 32, 4, Accounting::kMakesRoom, true, MakeAdaptive},
    {"qevict", 8, 5, Accounting::kSlots, false, MakeQEvict},
    {"evict", 8, 5, Accounting::kSlots, false, MakeEvict},
    {"recent", 32, 4, Accounting::kMakesRoom, false, MakeRecent},
    {"fixed", 32, 4, Accounting::kKeepsAll, true, MakeFixed},
};

}  // namespace

std::span<const PolicyKind> PolicyKinds() { return kPolicies; }

absl::StatusOr<const PolicyKind*> PolicyNamed(absl::string_view name) {
  std::string known;
  for (const PolicyKind& kind : kPolicies) {
    if (name == kind.name) return &kind;
    absl::StrAppend(&known, known.empty() ? "" : ", ", kind.name);
  }
  return absl::InvalidArgumentError(absl::StrCat("unknown policy \"",
                                                 absl::Utf8SafeCEscape(name),
                                                 "\"; use one of ", known));
}

}  // namespace kvtide::eviction
