#include "cachemgr/internal/backing/device_recall.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "cachemgr/internal/backing/head_recaller.h"
#include "cachemgr/internal/statistics.h"
#include "kernels/format.h"

namespace kvtide::internal {
namespace {

constexpr int64_t kMostRecallingTokens = 32;
static_assert(kMostRecalls * kernels::kTileFloats * 2 * sizeof(float) <=
              kRecallBytes);

// Waits for the jobs just submitted. Earlier reports are taken in as usual.
kernels::LayerReport AwaitReport(Sequence& sequence) {
  sequence.reports->Await();
  kernels::LayerReport latest;
  while (auto next = sequence.reports->Take()) {
    Observe(sequence, std::exchange(latest, *std::move(next)));
  }
  return latest;
}

// The most wanted first.
std::vector<int> WantedSlots(const StepPlan& plan, int head,
                             const kernels::HeadReport& report) {
  const Sequence& sequence = *plan.sequence;
  const int layer = plan.incoming.layer;
  const auto& windows = sequence.table.head(layer, head).windows;
  std::vector<std::pair<float, int>> wanted;
  for (int slot = 0; slot < std::ssize(windows); ++slot) {
    const eviction::Window& window = windows[slot];
    if (window.rung == eviction::kHot) continue;
    const float urge = report.windows[plan.windows[head].IndexOf(slot)].peak /
                       sequence.policy->RecallShare(window.rung);
    if (urge > 1 && sequence.exact.Has({layer, head, window.index}))
      wanted.emplace_back(-urge, slot);
  }
  std::ranges::sort(wanted);
  std::vector<int> slots(std::min<size_t>(
      wanted.size(), MostRecalls(plan.incoming.rows.keys.tokens)));
  for (size_t i = 0; i < slots.size(); ++i) slots[i] = wanted[i].second;
  return slots;
}

// What these heads find takes the place of what they found before.
void AttendAgain(StepPlan& plan, const std::vector<int>& heads,
                 kernels::LayerReport& report) {
  if (heads.empty()) return;
  Sequence& sequence = *plan.sequence;
  std::vector<kernels::HeadJob> jobs;
  jobs.reserve(heads.size());
  for (const int head : heads) jobs.push_back(plan.jobs[head]);
  sequence.reports->Expect(plan.incoming.layer, sequence.arrangement, jobs);
  sequence.backend().Attend(jobs);
  kernels::LayerReport again = AwaitReport(sequence);
  for (size_t i = 0; i < heads.size(); ++i) {
    report.heads[heads[i]] = std::move(again.heads[i]);
  }
}

}  // namespace

void RecallOnDevice(StepPlan& plan, std::byte* scratch) {
  Sequence& sequence = *plan.sequence;
  ExactPages& exact = sequence.exact;
  exact.DropLost();
  if (exact.bytes() == 0 ||
      plan.incoming.rows.keys.tokens > kMostRecallingTokens)
    return;
  kernels::LayerReport& report = plan.report.emplace(AwaitReport(sequence));
  const int layer = plan.incoming.layer;
  const int64_t page_bytes = exact.PageBytes(layer);
  std::vector<int> heads;
  int64_t used = 0;
  for (int h = 0; h < std::ssize(plan.jobs); ++h) {
    const std::vector<int> slots = WantedSlots(plan, h, report.heads[h]);
    if (used + std::ssize(slots) * page_bytes > kRecallBytes) {
      AttendAgain(plan, std::exchange(heads, {}), report);
      used = 0;
    }
    const int64_t used_before = used;
    for (const int slot : slots) {
      const eviction::Window& window = sequence.table.window({layer, h, slot});
      if (!exact.Recall({layer, h, window.index}, scratch + used)) continue;
      plan.windows[h].Replace(
          slot, exact.ViewAt(layer, sequence.table.RunOf(layer, window),
                             scratch + used));
      used += page_bytes;
    }
    if (used > used_before) heads.push_back(h);
  }
  AttendAgain(plan, heads, report);
}

}  // namespace kvtide::internal
