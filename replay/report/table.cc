#include "replay/report/table.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "cachemgr/size.h"
#include "replay/verdict.h"

namespace kvtide::replay {
namespace {

using Metrics = v1::PolicyMetrics;

constexpr char kUndefined[] = "-";

template <auto kHas, auto kGet>
std::string Ratio(const Metrics& metrics) {
  return (metrics.*kHas)() ? absl::StrFormat("%.4f", (metrics.*kGet)())
                           : kUndefined;
}

template <auto kGet>
std::string Bytes(const Metrics& metrics) {
  return FormatBytes(static_cast<int64_t>((metrics.*kGet)()));
}

template <auto kGet>
std::string Count(const Metrics& metrics) {
  return absl::StrCat((metrics.*kGet)());
}

constexpr struct {
  const char* label;
  const char* meaning;
  std::string (*cell)(const Metrics&);
} kRows[] = {
    {"missed mass", "The share of the next 32 steps' attention that is deleted",
     Ratio<&Metrics::has_future_missed_mass, &Metrics::future_missed_mass>},
    {"  in hindsight", "The least possible with as many windows",
     Ratio<&Metrics::has_least_missed_mass, &Metrics::least_missed_mass>},
    {"output error", "Relative to exact attention; it sees quantization too",
     Ratio<&Metrics::has_output_error, &Metrics::output_error>},
    {"  median", "Of each layer at each step",
     Ratio<&Metrics::has_median_output_error, &Metrics::median_output_error>},
    {"  in look-ups", "Of the queries that attend mostly to distant tokens",
     Ratio<&Metrics::has_lookup_error, &Metrics::lookup_error>},
    {"global LIR", "Of the windows long out of the hot tier, those that return",
     Ratio<&Metrics::has_global_lir, &Metrics::global_lir>},
    {"churn", "How much the set of kept windows changes in 32 steps",
     Ratio<&Metrics::has_churn, &Metrics::churn>},
    {"score agreement", "The cosine of warm windows' scores with exact ones",
     Ratio<&Metrics::has_score_agreement, &Metrics::score_agreement>},
    {"peak bytes", "All that the cache held", Bytes<&Metrics::peak_bytes>},
    {"  most hot", "Each of these three peaks at a time of its own",
     Bytes<&Metrics::peak_hot_bytes>},
    {"  most warm", "", Bytes<&Metrics::peak_warm_bytes>},
    {"  most overhead", "", Bytes<&Metrics::peak_overhead_bytes>},
    {"promotions", "Windows moved up", Count<&Metrics::promotions>},
    {"recalls", "Exact pages read back and attended", Count<&Metrics::recalls>},
    {"warm hits", "Warm windows that evict had deleted, and a query wanted",
     Count<&Metrics::warm_hits>},
    {"recovery bytes", "The pages read for those three",
     Bytes<&Metrics::recovery_bytes>},
    {"backing bytes", "The most in the backing store, outside the budget",
     Bytes<&Metrics::peak_backing_bytes>},
};

std::string Counted(uint64_t count, absl::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

}  // namespace

std::vector<std::string> PoliciesInOrder(const v1::Report& report) {
  std::vector<std::string> names;
  for (const auto& [name, metrics] : report.policies()) names.push_back(name);
  std::ranges::sort(names, {}, [&](const std::string& name) {
    return std::tuple(name != report.verdict().provenance().policy(),
                      name == kOrdinary, name);
  });
  return names;
}

std::vector<TableRow> TableRows(const v1::Report& report) {
  const std::vector<std::string> policies = PoliciesInOrder(report);
  std::vector<TableRow> rows;
  for (const auto& [label, meaning, cell] : kRows) {
    rows.push_back({label, meaning});
    for (const std::string& policy : policies) {
      rows.back().cells.push_back(cell(report.policies().at(policy)));
    }
  }
  rows.push_back({"step latency", "The median for a token, as observed"});
  for (const std::string& policy : policies) {
    const auto found = report.latency().find(policy);
    rows.back().cells.push_back(
        found == report.latency().end()
            ? kUndefined
            : absl::StrFormat("%.3f ms", found->second.median_ns() / 1e6));
  }
  return rows;
}

std::string DescribeTrace(const v1::Verdict::Provenance& pins) {
  if (pins.layers() == 0) return "not replayed";
  return absl::StrCat(pins.model(), pins.model().empty() ? "" : ", ",
                      Counted(pins.layers(), "layer"), ", ",
                      Counted(pins.tokens(), "token"), " (",
                      pins.tokens() - pins.prompt_tokens(), " decoded singly)");
}

std::string DescribeBudget(const v1::Verdict::Provenance& pins) {
  if (pins.budget_bytes() == 0) return pins.budget();
  return absl::StrCat(pins.budget(), " (",
                      FormatBytes(static_cast<int64_t>(pins.budget_bytes())),
                      ")");
}

std::string ToText(const v1::Report& report) {
  const v1::Verdict& verdict = report.verdict();
  const v1::Verdict::Provenance& pins = verdict.provenance();
  std::string text = absl::StrCat(
      absl::Utf8SafeCEscape(pins.trace()), ": ",
      absl::Utf8SafeCEscape(DescribeTrace(pins)),
      "\nBudget: ", absl::Utf8SafeCEscape(DescribeBudget(pins)), "\n\n");
  const auto add_row = [&](const TableRow& row) {
    absl::StrAppendFormat(&text, "%-16s", row.label);
    for (const std::string& cell : row.cells) {
      absl::StrAppendFormat(&text, " %11s", cell);
    }
    text += "\n";
  };
  if (!report.policies().empty()) {
    add_row({.cells = PoliciesInOrder(report)});
    std::ranges::for_each(TableRows(report), add_row);
    text += "\n";
  }
  for (const std::string& note : report.notes()) text += note + "\n";
  absl::StrAppend(&text, "Verdict: ", Headline(verdict), " (", verdict.reason(),
                  ")\n", verdict.explanation(), "\n");
  if (!report.has_closeness()) return text;
  return absl::StrCat(text, Headline(report.closeness()), ". ",
                      report.closeness().explanation(), "\n");
}

}  // namespace kvtide::replay
