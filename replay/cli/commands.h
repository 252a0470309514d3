// The commands of kvtide-replay, once their arguments are parsed. Each gives
// its exit status, or the error that makes it 2.

#ifndef KVTIDE_REPLAY_CLI_COMMANDS_H_
#define KVTIDE_REPLAY_CLI_COMMANDS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "replay/replay.h"
#include "replay/verdict.h"

namespace kvtide::replay {

struct ReplayCommand {
  std::vector<std::string> traces;
  VerdictSettings settings;  // Less its path and digest.
  // Its policies are those to show beside the candidate.
  ReplayOptions options;
  std::string kernels;
  std::optional<int64_t> prompt_tokens;
  bool require_integrate = false;
  bool json = false;
  std::optional<std::string> html_path;
  std::optional<std::string> contract_path;
  std::string command_line;
};

absl::StatusOr<int> Run(ReplayCommand command);

struct AdjudicateCommand {
  std::vector<std::string> files;
  bool check = false;
  bool json = false;
};

absl::StatusOr<int> Run(const AdjudicateCommand& command);

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_CLI_COMMANDS_H_
