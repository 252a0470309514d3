// kvtide-replay [replay] TRACE..., and kvtide-replay adjudicate FILE...

#include <CLI/CLI.hpp>
#include <cmath>
#include <cstdint>
#include <new>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "replay/cli/commands.h"
#include "replay/io/flags.h"

namespace kvtide::replay {
namespace {

std::string CheckError(const std::string& text) {
  double value = 0;
  return absl::SimpleAtod(text, &value) && std::isfinite(value) && value >= 0
             ? ""
             : text + " is not a number of 0 or more, like 0.1";
}

// May be repeated, or have commas.
void AddList(CLI::App& app, const std::string& flag,
             std::vector<std::string>& items, const std::string& help) {
  app.add_option(flag, items, help)
      ->delimiter(',')
      ->allow_extra_args(false)
      ->transform([](const std::string& item) {
        return std::string(absl::StripAsciiWhitespace(item));
      });
}

void DefineCacheOptions(CLI::App& app, ReplayCommand& command) {
  ReplayOptions& options = command.options;
  app.option_defaults()->group("Cache options");
  app.add_option_function<std::string>(
      "--hot-dtype",
      [&](const std::string& name) {
        const absl::StatusOr<DType> dtype = DTypeNamed("hot_dtype", name);
        if (!dtype.ok()) {
          throw CLI::ValidationError(std::string(dtype.status().message()));
        }
        options.hot_dtype = *dtype;
      },
      "f16, bf16 or f32 (default: f16; bf16 for a bf16 trace)");
  app.add_option("--sink-tokens", options.sink_tokens,
                 "first tokens kept hot (default: 4; qevict: 5)")
      ->transform(AtLeast(0));
  app.add_option("--recent-tokens", options.recent_tokens,
                 "newest tokens kept hot (default: 32)")
      ->transform(AtLeast(0));
  app.add_option("--kv-types", options.kv_types,
                 "formats for the fixed policy, such as tide8/tide4");
  app.add_option(
      "--backing", options.backing,
      "memory or a folder: where adaptive and fixed keep exact pages");
  app.add_option("--backing-limit", options.backing_limit,
                 "a size or a share (default: 16 times the budget)");
  app.add_option_function<std::string>(
      "--profile",
      [&](const std::string& path) {
        absl::StatusOr<ProfileFile> profile = ReadProfile(path);
        if (!profile.ok())
          throw CLI::ValidationError(path,
                                     std::string(profile.status().message()));
        options.profile = *std::move(profile);
      },
      "a file from kvtide calibrate, for adaptive and fixed");
  app.add_option("--nvm-noise", options.nvm_noise,
                 "for nvm4, such as storage=3%,seed=1");
  app.add_option("--threads", options.threads,
                 "(default: one a processor, at most 8)")
      ->transform(AtLeast(1));
  app.add_option(
      "--kernels", command.kernels,
      "such as avx2, neon or reference (default: the fastest available)");
}

void Define(CLI::App& app, ReplayCommand& command) {
  app.description(
      "Replay a recorded trace, and get a verdict: integrate, abstain or "
      "delegate.");
  app.footer(
      "example:\n  kvtide replay trace.safetensors --budget 20%,10% --html "
      "report.html\n\nThe exit status is 0 for any verdict, 1 if --require is "
      "not met, and 2 for bad input.");
  command.options.budgets = {"10%"};
  command.options.policies = {"adaptive", "qevict", "recent"};
  app.add_option("trace", command.traces, "safetensors files")->required();
  AddList(app, "--budget", command.options.budgets,
          "sizes, or shares of the trace's 16-bit cache (default: 10%)");
  app.add_option("--policy", command.settings.candidate,
                 "the candidate to judge against evict (default: adaptive)");
  AddList(app, "--compare", command.options.policies,
          "policies to show beside it (default: adaptive,qevict,recent)");
  app.add_option("--max-error", command.settings.max_error,
                 "abstain if its output error is over this")
      ->check(CheckError);
  app.add_option_function<std::string>(
         "--require", [&](const auto&) { command.require_integrate = true; },
         "exit with 1 unless every verdict is this")
      ->check(CLI::IsMember({"integrate"}));
  app.add_option(
         "--device", command.settings.device,
         "where to run and observe latency: cpu (the default), cuda or cuda:N")
      ->transform([](const auto& name) { return absl::AsciiStrToLower(name); });
  app.add_option("--prompt-tokens", command.prompt_tokens,
                 "tokens to give in chunks (default: the trace's, or all but "
                 "256)")
      ->transform(AtLeast(0));
  app.add_option("--chunk", command.options.chunk,
                 "prompt tokens a call (default: 128)")
      ->transform(AtLeast(1));
  app.add_option("--seed", command.settings.seed,
                 "for the bootstrap (default: 0)")
      ->transform(AtLeast(0));
  app.add_flag("--json", command.json,
               "print a line of JSON for each trace and budget");
  app.add_option("--html", command.html_path, "write a self-contained page")
      ->type_name("FILE");
  app.add_option("--emit-contract", command.contract_path,
                 "write a qevicteval/v1 request; - is standard output")
      ->type_name("FILE");
  DefineCacheOptions(app, command);
}

void Define(CLI::App& app, AdjudicateCommand& command) {
  app.description("Judge a qevicteval/v1 request, and print the result.");
  app.footer(
      "example:\n  kvtide adjudicate --check fixtures/*.json\n\nThe exit "
      "status is 0 for any result, 1 if --check finds a mismatch, and 2 for "
      "bad "
      "input.");
  app.add_option("file", command.files,
                 "requests or fixtures, as JSON; - is standard input")
      ->required();
  auto* check = app.add_flag("--check", command.check,
                             "compare fixtures with their stored results");
  app.add_flag("--json", command.json, "print each result on one line")
      ->excludes(check);
}

template <typename Command>
absl::StatusOr<int> CarryOut(const std::string& name,
                             const std::vector<std::string>& arguments,
                             Command command) {
  CLI::App app("", name);
  Define(app, command);
  return ParseAndRun(app, arguments, [&] { return Run(command); });
}

absl::StatusOr<int> Main(std::vector<std::string> arguments) {
  const std::string first = arguments.empty() ? "" : arguments.front();
  if (first == "adjudicate" || first == "replay") {
    arguments.erase(arguments.begin());
  }
  if (first == "adjudicate") {
    return CarryOut("kvtide adjudicate", arguments, AdjudicateCommand());
  }
  return CarryOut("kvtide replay", arguments,
                  ReplayCommand{.command_line = "kvtide replay " +
                                                absl::StrJoin(arguments, " ")});
}

}  // namespace
}  // namespace kvtide::replay

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  absl::StatusOr<int> status;
  try {
    status = kvtide::replay::Main({argv + 1, argv + argc});
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError(
        "out of memory; give fewer budgets or policies, or a smaller --chunk");
  }
  return kvtide::replay::ExitStatus(status);
}
