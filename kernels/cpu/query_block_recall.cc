// How a query block puts exact pages in the place of coarse ones.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/query_block.h"

namespace kvtide::kernels {
namespace {

// Setting up a patch costs about as much as attending this many windows.
constexpr int kPatchWindows = 16;
// Taking out more than this many times what remains would leave mostly the
// rounding errors.
constexpr float kMostCancellation = 8;

float Total(const SpanTask& task, int row, float max) {
  float total = 0;
  for (size_t w = 0; w < task.windows.size(); ++w) {
    const WindowSums& sums = task.sums[w * task.rows() + row];
    total += sums.sum * std::exp(sums.max - max);
  }
  return total;
}

}  // namespace

bool QueryBlock::Recall(const Isa& isa, RowState* state, Workspace& workspace) {
  Recaller& recaller = *job_->recaller;
  const float least = recaller.least_share();
  std::vector<Wishes::Wish> wishes;
  for (int w = 0; w < windows_; ++w) {
    if (masses_[w].peak > least && placements_[w].coarse)
      wishes.push_back({w, placements_[w].position, masses_[w]});
  }
  if (wishes.empty()) return false;
  const std::vector<RecalledWindow> recalled =
      recaller.Recall({position(), tokens_, wishes},
                      workspace.Take<std::byte>(recaller.RoomBytes(tokens_)));
  if (recalled.empty()) return false;
  if (windows_ <= 2 * std::ssize(recalled) + kPatchWindows ||
      !Patch(recalled, isa, state, workspace)) {
    for (int span = 0; span < spans_; ++span)
      AttendSpan(span, isa, workspace, recalled);
  }
  return true;
}

// Attends only the recalled windows, in both their forms, and adds the
// difference to the first span.
bool QueryBlock::Patch(std::span<const RecalledWindow> recalled, const Isa& isa,
                       RowState* state, Workspace& workspace) {
  const int rows = this->rows();
  const int width = value_width();
  const int64_t count = std::ssize(recalled);
  const std::span views(workspace.Take<WindowView>(2 * count), 2 * count);
  for (int i = 0; i < count; ++i) {
    View(recalled[i].window, views.subspan(i, 1));
    views[count + i] = recalled[i].exact;
  }
  const auto attend = [&](std::span<const WindowView> windows) {
    SpanTask task = TaskFor(windows);
    task.output = workspace.Take<float>(rows * width);
    task.max = workspace.Take<float>(rows);
    task.sums = workspace.Take<WindowSums>(count * rows);
    const Workspace::Loan loan(workspace);
    isa.attend(task, workspace);
    return task;
  };
  const SpanTask coarse = attend(views.first(count));
  const SpanTask exact = attend(views.last(count));

  for (int r = 0; r < rows; ++r) {
    const float max = std::max(state[r].max, exact.max[r]);
    const float out = Total(coarse, r, max);
    const float left = state[r].total * std::exp(state[r].max - max) - out;
    if (out > kMostCancellation * (left + Total(exact, r, max))) return false;
  }
  for (int r = 0; r < rows; ++r) {
    const float max = std::max({maxima_[r], coarse.max[r], exact.max[r]});
    const float kept = std::exp(maxima_[r] - max);
    const float out = std::exp(coarse.max[r] - max);
    const float in = std::exp(exact.max[r] - max);
    for (int c = r * width; c < (r + 1) * width; ++c) {
      outputs_[c] =
          kept * outputs_[c] - out * coarse.output[c] + in * exact.output[c];
    }
    maxima_[r] = max;
  }
  for (int i = 0; i < count; ++i) {
    std::copy_n(exact.sums + i * rows, rows,
                sums_ + int64_t{recalled[i].window} * rows);
  }
  return true;
}

}  // namespace kvtide::kernels
