#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <iostream>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "replay/cli/commands.h"
#include "replay/contract/emit.h"
#include "replay/io/files.h"
#include "replay/io/proto_json.h"
#include "replay/io/safetensors.h"
#include "replay/report/page.h"
#include "replay/report/table.h"
#include "replay/trace.h"

namespace kvtide::replay {
namespace {

struct OpenFile {
  MappedFile mapping;
  Safetensors contents;
};

absl::StatusOr<OpenFile> Open(const std::string& path) {
  KVTIDE_ASSIGN_OR_RETURN(MappedFile mapping, MappedFile::Open(path));
  KVTIDE_ASSIGN_OR_RETURN(Safetensors contents,
                          ParseSafetensors(mapping.bytes()));
  return OpenFile{std::move(mapping), std::move(contents)};
}

absl::Status CheckOutput(const std::string& path,
                         const std::vector<std::string>& traces) {
  if (path.empty()) return absl::InvalidArgumentError("give a file name");
  for (const std::string& trace : traces) {
    if (std::error_code ignored;
        std::filesystem::equivalent(path, trace, ignored)) {
      return absl::InvalidArgumentError("it is a trace; give another name");
    }
  }
  return CheckWritable(path);
}

// All that can be refused before the first replay begins.
absl::Status Check(const ReplayCommand& command) {
  KVTIDE_RETURN_IF_ERROR(CheckOptions(command.options));
  if (command.contract_path &&
      command.traces.size() * command.options.budgets.size() > 1) {
    return absl::InvalidArgumentError(
        "--emit-contract takes one trace and one budget");
  }
  for (const auto& path : {command.html_path, command.contract_path}) {
    if (!path) continue;
    KVTIDE_RETURN_IF_ERROR(About(*path, CheckOutput(*path, command.traces)));
  }
  for (const std::string& path : command.traces) {
    KVTIDE_RETURN_IF_ERROR(About(path, Open(path).status()));
  }
  return absl::OkStatus();
}

// A pool on the device asked for; or on the CPU, with the reason noted.
absl::StatusOr<Pool> OpenPool(ReplayCommand& command) {
  PoolOptions options = {command.settings.device, command.options.threads};
  if (const auto probe = Pool::Create(options);
      absl::IsUnavailable(probe.status())) {
    const absl::string_view why = probe.status().message();
    command.settings.unobservable =
        std::string(why.substr(0, why.rfind("; use")));
    options.device = "cpu";
  }
  options.kernels = command.kernels;
  return Pool::Create(options);
}

// What the traces have given so far, besides the printed reports.
struct Outputs {
  Page page;
  std::string contract;
};

absl::StatusOr<std::vector<v1::Report>> ReplayFile(const ReplayCommand& command,
                                                   const Pool& pool,
                                                   const std::string& path,
                                                   Outputs& outputs) {
  KVTIDE_ASSIGN_OR_RETURN(const OpenFile file, Open(path));
  VerdictSettings settings = command.settings;
  settings.path = path;
  settings.sha256 = file.mapping.Sha256();
  ReplayOptions options = command.options;
  std::vector<v1::Report> reports;
  absl::StatusOr<Trace> trace = ReadTrace(file.contents);
  if (!trace.ok()) {
    if (command.contract_path) return trace.status();
    std::cerr << "kvtide: " << About(path, trace.status()).message() << '\n';
    for (const std::string& budget : options.budgets) {
      reports.push_back(Unsupported(settings, options, budget, trace.status()));
    }
    outputs.page.Add(reports);
    return reports;
  }
  trace->prompt_tokens = command.prompt_tokens.value_or(trace->prompt_tokens);
  if (trace->prompt_tokens > trace->tokens) {
    return absl::InvalidArgumentError(
        absl::StrCat("--prompt-tokens is ", trace->prompt_tokens,
                     ", but the trace has only ", trace->tokens, " tokens"));
  }
  if (isatty(STDERR_FILENO) != 0) {
    options.progress = [total = trace->tokens](int64_t done) {
      std::cerr << "\r\033[K";
      if (done < total) std::cerr << "replaying: " << 100 * done / total << '%';
    };
  }
  KVTIDE_ASSIGN_OR_RETURN(const Replayed replayed,
                          Replay(*trace, options, pool));
  for (const BudgetRun& run : replayed.budgets) {
    reports.push_back(Judge(settings, options, *trace, replayed, run));
  }
  if (command.html_path) outputs.page.Add(reports, *trace, replayed);
  if (command.contract_path) {
    KVTIDE_ASSIGN_OR_RETURN(
        const v1::ContractRequest request,
        EmitContract(settings, *trace, replayed, command.command_line));
    outputs.contract = ToJson(request, JsonStyle::kOneLine);
  }
  return reports;
}

}  // namespace

absl::StatusOr<int> Run(ReplayCommand command) {
  command.options.policies.push_back(command.settings.candidate);
  if (command.contract_path) command.options.policies.emplace_back("qevict");
  KVTIDE_RETURN_IF_ERROR(Check(command));
  KVTIDE_ASSIGN_OR_RETURN(const Pool pool, OpenPool(command));

  const bool prints = command.html_path != "-" && command.contract_path != "-";
  const char* gap = "";
  int status = 0;
  Outputs outputs;
  for (const std::string& path : command.traces) {
    const auto reports = ReplayFile(command, pool, path, outputs);
    KVTIDE_RETURN_IF_ERROR(About(path, reports.status()));
    for (const v1::Report& report : *reports) {
      if (command.require_integrate &&
          report.verdict().decision() != v1::DECISION_INTEGRATE) {
        status = 1;
      }
      if (!prints) continue;
      KVTIDE_RETURN_IF_ERROR(About(
          "standard output",
          WriteFile("-", command.json
                             ? ToJson(report, JsonStyle::kOneLine)
                             : std::exchange(gap, "\n") + ToText(report))));
    }
  }
  if (const auto& path = command.html_path) {
    KVTIDE_RETURN_IF_ERROR(About(*path, WriteFile(*path, outputs.page.Html())));
  }
  if (const auto& path = command.contract_path) {
    KVTIDE_RETURN_IF_ERROR(About(*path, WriteFile(*path, outputs.contract)));
  }
  return status;
}

}  // namespace kvtide::replay
