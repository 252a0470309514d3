// How both executables read their arguments, and end.

#ifndef KVTIDE_REPLAY_IO_FLAGS_H_
#define KVTIDE_REPLAY_IO_FLAGS_H_

#include <CLI/CLI.hpp>
#include <iostream>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace kvtide::replay {

// Decimal only: CLI11 would read "010" as 8.
inline CLI::Validator AtLeast(int least) {
  const auto check = [least](std::string& text) -> std::string {
    int value = 0;
    if (!absl::SimpleAtoi(text, &value) || value < least) {
      return absl::StrCat(text, " is not a whole number of ", least,
                          " or more");
    }
    text = absl::StrCat(value);
    return "";
  };
  return {check, ""};
}

// Gives the exit status of `run()`, or 0 after --help or --version.
template <typename Run>
absl::StatusOr<int> ParseAndRun(CLI::App& app,
                                const std::vector<std::string>& arguments,
                                Run run) {
  app.set_version_flag("--version", "kvtide " KVTIDE_VERSION);
  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    return absl::InvalidArgumentError(
        absl::StrCat(error.what(), "; see ", app.get_name(), " --help"));
  }
  return run();
}

// An error is told on standard error, and is 2.
inline int ExitStatus(const absl::StatusOr<int>& result) {
  if (result.ok()) return *result;
  std::cerr << "kvtide: " << result.status().message() << '\n';
  return 2;
}

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_IO_FLAGS_H_
