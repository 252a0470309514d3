#include "replay/report/page.h"

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "replay/report/charts.h"
#include "replay/report/table.h"
#include "replay/verdict.h"

namespace kvtide::replay {
namespace {

constexpr char kHead[] = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>kvtide replay</title>
<style>
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #1c2430; background: #fff;
       font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; margin: 2rem 0 0; }
h2 { font-size: 1.2rem; margin: 2rem 0 .5rem; padding-top: 1rem; border-top: 1px solid #d9dee6; }
h3 { font-size: 1rem; margin: 1.2rem 0 .2rem; }
p { margin: .3rem 0; }
.quiet { color: #5b6675; font-size: .87rem; }
.verdict { margin: .7rem 0; padding: .5rem 1rem; border-left: 5px solid; border-radius: 4px;
           background: #f4f6f9; }
.verdict strong { font-size: 1.2rem; text-transform: capitalize; margin-right: .4rem; }
.verdict p { color: #1c2430; }
.integrate { color: #14753c; } .abstain { color: #946200; }
.delegate { color: #2458a6; } .unsupported { color: #b3261e; }
.figures { display: grid; gap: .5rem 1.5rem; margin-top: .5rem;
           grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr)); }
figure { margin: 0; } figcaption { font-weight: 600; }
svg text { font-size: 12px; fill: #5b6675; } .rule { stroke: #e3e7ed; }
.line { fill: currentColor; } .line polyline { fill: none; stroke: currentColor; stroke-width: 2; }
.adaptive { color: #0072b2; } .qevict { color: #d55e00; } .evict { color: #444; }
.recent { color: #cc79a7; } .fixed { color: #009e73; }
.hot { color: #d1452b; } .warm { color: #f4bd58; } .cold { color: #e4ebf3; }
.hot, .warm, .cold { fill: currentColor; }
.key { display: inline-block; width: .8em; height: .8em; margin: 0 .3em 0 .9em; border-radius: 2px;
       background: currentColor; }
.key:first-child { margin-left: 0; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: pre; }
th, td { padding: .12rem .7rem; text-align: right; border-bottom: 1px solid #eef1f5; }
th[scope=row], td.quiet { text-align: left; font-weight: 400; }
th[scope=row] { padding-left: 0; }
</style>
)";

std::string Legend(const std::vector<std::string>& names) {
  std::string keys;
  for (const std::string& name : names) {
    absl::StrAppendFormat(&keys, R"(<span class="key %1$s"></span>%1$s)",
                          EscapeHtml(name));
  }
  return absl::StrCat("<p>", keys, "</p>");
}

std::string Figures(const std::string& figures) {
  return absl::StrCat(R"(<div class="figures">)", figures, "</div>\n");
}

std::string Quiet(const std::string& text) {
  return absl::StrCat(R"(<p class="quiet">)", EscapeHtml(text), "</p>\n");
}

std::string Banner(const v1::Report& report) {
  const v1::Verdict& verdict = report.verdict();
  const std::string closeness =
      !report.has_closeness()
          ? ""
          : absl::StrCat("<p><em>", Headline(report.closeness()), ".</em> ",
                         EscapeHtml(report.closeness().explanation()), "</p>");
  return absl::StrFormat(
      R"(<div class="verdict %1$s"><strong>%1$s</strong> )"
      R"(<span class="quiet">%2$s at %3$s &middot; %4$s</span><p>%5$s</p>%6$s</div>)",
      Headline(verdict), EscapeHtml(verdict.provenance().policy()),
      EscapeHtml(DescribeBudget(verdict.provenance())), verdict.reason(),
      EscapeHtml(verdict.explanation()), closeness);
}

std::string Table(const v1::Report& report) {
  std::string html = R"(<div class="scroll"><table><tr><td></td>)";
  for (const std::string& policy : PoliciesInOrder(report)) {
    absl::StrAppend(&html, R"(<th scope="col">)", EscapeHtml(policy), "</th>");
  }
  html += "<td></td></tr>\n";
  for (const TableRow& row : TableRows(report)) {
    absl::StrAppend(&html, R"(<tr><th scope="row">)", row.label, "</th>");
    for (const std::string& cell : row.cells) html += "<td>" + cell + "</td>";
    absl::StrAppend(&html, R"(<td class="quiet">)", row.meaning,
                    "</td></tr>\n");
  }
  return html + "</table></div>\n";
}

std::string AgainstBudget(std::span<const v1::Report> reports) {
  constexpr char kAcross[] = "budget, MiB";
  LineChart error = {"Output error against budget", kAcross};
  LineChart mass = {"Missed mass against budget", kAcross};
  const std::vector<std::string> policies =
      PoliciesInOrder(*std::ranges::max_element(
          reports, {}, [](const v1::Report& r) { return r.policies_size(); }));
  for (const std::string& policy : policies) {
    error.lines.push_back({policy});
    mass.lines.push_back({policy});
    for (const v1::Report& report : reports) {
      const auto found = report.policies().find(policy);
      if (found == report.policies().end()) continue;
      const v1::PolicyMetrics& metrics = found->second;
      const double budget =
          report.verdict().provenance().budget_bytes() / 0x1p20;
      if (metrics.has_output_error()) {
        error.lines.back().points.emplace_back(budget, metrics.output_error());
      }
      if (metrics.has_future_missed_mass()) {
        mass.lines.back().points.emplace_back(budget,
                                              metrics.future_missed_mass());
      }
    }
  }
  return Legend(policies) + Figures(Draw(error) + Draw(mass));
}

std::string OverTime(const v1::Report& report) {
  LineChart error = {"Output error over time", "position"};
  LineChart mass = {"Missed mass over time", "position"};
  for (const std::string& policy : PoliciesInOrder(report)) {
    error.lines.push_back({policy});
    mass.lines.push_back({policy});
    for (const auto& block : report.policies().at(policy).blocks()) {
      error.lines.back().points.emplace_back(block.position(),
                                             block.output_error());
      if (!block.has_future_missed_mass()) continue;
      mass.lines.back().points.emplace_back(block.position(),
                                            block.future_missed_mass());
    }
  }
  return Legend(PoliciesInOrder(report)) + Figures(Draw(error) + Draw(mass));
}

}  // namespace

void Page::Add(std::span<const v1::Report> reports) {
  const v1::Verdict::Provenance& pins = reports.front().verdict().provenance();
  absl::StrAppend(&body_, "<h1>", EscapeHtml(pins.trace()), "</h1>\n<p>",
                  EscapeHtml(DescribeTrace(pins)), "</p>\n",
                  Quiet(absl::StrCat("SHA-256 ", pins.trace_sha256())));
  for (const v1::Report& report : reports) body_ += Banner(report);
}

void Page::Add(std::span<const v1::Report> reports, const Trace& trace,
               const Replayed& replayed) {
  Add(reports);
  body_ += AgainstBudget(reports);
  for (size_t b = 0; b < reports.size(); ++b) {
    const v1::Report& report = reports[b];
    if (report.policies().empty()) continue;
    std::string maps;
    for (const std::string& policy : PoliciesInOrder(report)) {
      maps += DrawTiers(trace, *replayed.budgets[b].Find(policy));
    }
    absl::StrAppend(
        &body_, "<h2>Budget ",
        EscapeHtml(DescribeBudget(report.verdict().provenance())), "</h2>\n",
        OverTime(report), "<h3>Tiers at the end, by layer and position</h3>",
        Legend({"hot", "warm", "cold"}), Figures(maps), Table(report));
    for (const std::string& note : report.notes()) body_ += Quiet(note);
    body_ += Quiet("Evidence: " + report.verdict().evidence().envelope() + ".");
  }
}

std::string Page::Html() const {
  return absl::StrCat(
      kHead, body_,
      Quiet("kvtide " KVTIDE_VERSION
            ". A replay uses the recorded queries, so it cannot see how an "
            "error would have changed the later ones."),
      "</html>\n");
}

}  // namespace kvtide::replay
