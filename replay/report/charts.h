// Pictures as inline SVG. The page's style sheet gives the colours: a line's by
// the class of its name, and a tier's by hot, warm and cold.

#ifndef KVTIDE_REPLAY_REPORT_CHARTS_H_
#define KVTIDE_REPLAY_REPORT_CHARTS_H_

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"
#include "replay/replay.h"
#include "replay/trace.h"

namespace kvtide::replay {

// Safe as text, and inside a quoted attribute.
std::string EscapeHtml(absl::string_view text);

struct Line {
  std::string name;
  std::vector<std::pair<double, double>> points;  // y is not negative.
};

struct LineChart {
  std::string title;
  std::string x_label;
  std::vector<Line> lines;
};

// Empty if there is no point to draw.
std::string Draw(const LineChart& chart);

// Positions across, and layers with their KV heads down.
std::string DrawTiers(const Trace& trace, const PolicyRun& run);

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_REPORT_CHARTS_H_
