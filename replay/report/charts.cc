#include "replay/report/charts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace kvtide::replay {
namespace {

// Every picture is this size, with its plot between these edges.
constexpr double kWidth = 480;
constexpr double kHeight = 270;
constexpr double kLeft = 46;
constexpr double kRight = kWidth - 18;
constexpr double kTop = 10;
constexpr double kBottom = kHeight - 42;

// Maps a range of values onto an edge of the plot.
struct Axis {
  // Widened to whole steps of 1, 2 or 5 times a power of ten.
  static Axis Rounded(double low, double high, double from, double to) {
    if (high <= low) high = low + 1;
    Axis axis = {low, high, from, to};
    axis.low = std::floor(low / axis.step) * axis.step;
    axis.high = std::ceil(high / axis.step) * axis.step;
    return axis;
  }

  static double StepFor(double span) {
    const double unit = std::pow(10, std::floor(std::log10(span / 6)));
    for (const double multiple : {1, 2, 5}) {
      if (multiple * unit * 6 >= span) return multiple * unit;
    }
    return 10 * unit;
  }

  double At(double value) const {
    return std::lerp(from, to, (value - low) / (high - low));
  }

  std::vector<double> Ticks() const {
    std::vector<double> ticks;
    for (int i = 0; i <= (high - low) / step + 1e-6; ++i) {
      ticks.push_back(low + i * step);
    }
    return ticks;
  }

  double low;
  double high;
  double from;
  double to;
  double step = StepFor(high - low);
};

std::string Label(double x, double y, absl::string_view anchor,
                  absl::string_view text) {
  return absl::StrFormat(
      R"(<text x="%.1f" y="%.1f" text-anchor="%s">%s</text>)", x, y, anchor,
      EscapeHtml(text));
}

std::string Figure(absl::string_view title, const Axis& x,
                   absl::string_view x_label, std::string plot) {
  for (const double tick : x.Ticks()) {
    plot += Label(x.At(tick), kBottom + 17, "middle",
                  absl::StrFormat("%.8g", tick));
  }
  return absl::StrFormat(
      R"(<figure><figcaption>%1$s</figcaption><svg viewBox="0 0 %2$g %3$g" )"
      R"(role="img" aria-label="%1$s">%4$s%5$s</svg></figure>)",
      EscapeHtml(title), kWidth, kHeight, plot,
      Label((kLeft + kRight) / 2, kHeight - 6, "middle", x_label));
}

std::string DrawLine(Line line, const Axis& x, const Axis& y) {
  constexpr size_t kMostMarkers = 32;
  std::ranges::sort(line.points);
  const std::string name = EscapeHtml(line.name);
  std::string corners;
  std::string markers;
  for (const auto& [u, v] : line.points) {
    absl::StrAppendFormat(&corners, "%.1f,%.1f ", x.At(u), y.At(v));
    if (line.points.size() > kMostMarkers) continue;
    absl::StrAppendFormat(
        &markers,
        R"(<circle cx="%.1f" cy="%.1f" r="3.5"><title>%s: %.4f</title></circle>)",
        x.At(u), y.At(v), name, v);
  }
  return absl::StrFormat(R"(<g class="line %s"><polyline points="%s"/>%s</g>)",
                         name, corners, markers);
}

// Adds one head's row of cells to the outlines of the hot and the warm tier. A
// cell shows the position at its middle.
void AddTierRow(const TierMap& map, int64_t columns, int64_t row,
                std::array<std::string, 2>& outlines) {
  const auto tier_at = [&](int64_t column) {
    return map.At((2 * column + 1) * map.tokens / (2 * columns));
  };
  for (int64_t start = 0, end = 0; start < columns; start = end) {
    const Tier tier = tier_at(start);
    while (end < columns && tier_at(end) == tier) ++end;
    if (tier == Tier::kCold) continue;
    absl::StrAppend(&outlines[tier == Tier::kHot ? 0 : 1], "M", start, " ", row,
                    "H", end, "v1H", start, "z");
  }
}

}  // namespace

std::string EscapeHtml(absl::string_view text) {
  return absl::StrReplaceAll(text, {{"&", "&amp;"},
                                    {"<", "&lt;"},
                                    {">", "&gt;"},
                                    {"\"", "&quot;"},
                                    {"'", "&#39;"}});
}

std::string Draw(const LineChart& chart) {
  std::vector<double> across;
  double highest = 0;
  for (const Line& line : chart.lines) {
    for (const auto& [u, v] : line.points) {
      across.push_back(u);
      highest = std::max(highest, v);
    }
  }
  if (across.empty()) return "";
  const auto [first, last] = std::ranges::minmax(across);
  const Axis x = first < last ? Axis::Rounded(first, last, kLeft, kRight)
                              : Axis::Rounded(0, 2 * last, kLeft, kRight);
  const Axis y = Axis::Rounded(0, highest, kBottom, kTop);
  std::string plot;
  for (const double tick : y.Ticks()) {
    absl::StrAppendFormat(
        &plot, R"(<path class="rule" d="M%g %.1fH%g"/>%s)", kLeft, y.At(tick),
        kRight, Label(kLeft - 8, y.At(tick) + 4, "end", absl::StrCat(tick)));
  }
  // The first line is drawn last, and so on top.
  for (auto line = chart.lines.rbegin(); line != chart.lines.rend(); ++line) {
    plot += DrawLine(*line, x, y);
  }
  return Figure(chart.title, x, chart.x_label, plot);
}

std::string DrawTiers(const Trace& trace, const PolicyRun& run) {
  constexpr int64_t kMostColumns = 400;
  constexpr int64_t kMostLabels = 10;
  const int64_t tokens = run.heads.front().after.tokens;
  if (tokens == 0) return "";
  const int64_t columns = std::min(tokens, kMostColumns);
  const int64_t rows = std::ssize(run.heads);
  std::array<std::string, 2> outlines;
  for (int64_t row = 0; row < rows; ++row) {
    AddTierRow(run.heads[row].after, columns, row, outlines);
  }
  std::string plot = absl::StrFormat(
      R"(<svg x="%g" y="%g" width="%g" height="%g" viewBox="0 0 %d %d" )"
      R"(preserveAspectRatio="none" shape-rendering="crispEdges">)"
      R"(<rect class="cold" width="100%%" height="100%%"/>)"
      R"(<path class="hot" d="%s"/><path class="warm" d="%s"/></svg>)",
      kLeft, kTop, kRight - kLeft, kBottom - kTop, columns, rows, outlines[0],
      outlines[1]);

  const Axis y = {0, static_cast<double>(rows), kTop, kBottom};
  const int64_t every = (std::ssize(trace.layers) - 1) / kMostLabels + 1;
  double row = 0;
  for (int64_t l = 0; l < std::ssize(trace.layers); ++l) {
    const double heads = trace.layers[l].options.kv_heads;
    if (l % every == 0) {
      plot += Label(kLeft - 8, y.At(row + heads / 2) + 4, "end",
                    absl::StrCat("L", trace.layers[l].number));
    }
    row += heads;
  }
  return Figure(run.runner.policy(),
                {0, static_cast<double>(tokens), kLeft, kRight}, "position",
                plot);
}

}  // namespace kvtide::replay
