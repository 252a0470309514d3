#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "replay/cli/commands.h"
#include "replay/contract/adjudicate.h"
#include "replay/io/files.h"
#include "replay/io/proto_json.h"

namespace kvtide::replay {
namespace {

// Appends what is to be printed for one file, and tells whether it passes.
absl::StatusOr<bool> Judge(const AdjudicateCommand& command,
                           const std::string& path, std::string& output) {
  KVTIDE_ASSIGN_OR_RETURN(const std::string json,
                          ReadFile(path, kMaxRequestBytes));
  if (!command.check) {
    KVTIDE_ASSIGN_OR_RETURN(const auto result, Adjudicate(json));
    const bool one_line = command.json || command.files.size() > 1;
    output +=
        ToJson(result, one_line ? JsonStyle::kOneLine : JsonStyle::kIndented);
    return true;
  }
  KVTIDE_ASSIGN_OR_RETURN(const auto differences, CheckFixture(json));
  absl::StrAppend(&output, differences.empty() ? "ok " : "MISMATCH ",
                  absl::Utf8SafeCEscape(path), "\n");
  for (const std::string& line : differences) output += "  " + line + "\n";
  return differences.empty();
}

}  // namespace

absl::StatusOr<int> Run(const AdjudicateCommand& command) {
  std::string output;
  int status = 0;
  for (const std::string& path : command.files) {
    const absl::StatusOr<bool> passed = Judge(command, path, output);
    KVTIDE_RETURN_IF_ERROR(
        About(path == "-" ? "standard input" : path, passed.status()));
    if (!*passed) status = 1;
  }
  KVTIDE_RETURN_IF_ERROR(About("standard output", WriteFile("-", output)));
  return status;
}

}  // namespace kvtide::replay
