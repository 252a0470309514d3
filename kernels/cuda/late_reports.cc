#include "kernels/cuda/late_reports.h"

#include <utility>

namespace kvtide::kernels::cuda {

LateReports::~LateReports() {
  const std::lock_guard lock(mutex_);
  // The queue may still be due to write into them.
  if (!ended_.empty()) queue_.Wait(queue_.Mark());
  ended_.clear();
  open_.clear();
}

void LateReports::Expect(int layer, int64_t arrangement,
                         std::span<HeadJob> heads) {
  const std::lock_guard lock(mutex_);
  const HeadJob& job = heads.front();
  const bool single = job.queries.tokens == 1;
  if (const auto open = open_.find(layer);
      open != open_.end() &&
      !(single && open->second.report.end == job.position &&
        open->second.arrangement == arrangement)) {
    End(layer);
    SendForEnded();  // So that its memory can serve the new table.
  }
  Pending& pending = open_[layer];
  if (pending.table == nullptr) {
    pending = {{.layer = layer, .start = job.position},
               arrangement,
               std::make_unique<DeviceTable>(queue_, scratch_bytes_, heads)};
  }
  pending.table->Bind(heads);
  pending.report.end = job.position + job.queries.tokens;
  const int64_t in_windows = pending.report.end - job.spec->sink_tokens;
  if (!single || in_windows <= 0 || in_windows % job.spec->window_tokens == 0) {
    End(layer);
  }
}

std::span<WindowMoments> LateReports::ExpectMoments(LayerReport blank) {
  return ended_.emplace_back(Pending{std::move(blank)}).report.moments;
}

void LateReports::End(int layer) {
  ended_.push_back(std::move(open_.extract(layer).mapped()));
}

void LateReports::SendForEnded() {
  auto first = ended_.end();
  while (first != ended_.begin() && !first[-1].arrives.has_value()) --first;
  if (first == ended_.end()) return;
  for (auto next = first; next != ended_.end(); ++next) {
    if (next->table != nullptr) next->table->Close();
  }
  const WorkQueue::Ticket ticket = queue_.Mark();
  for (; first != ended_.end(); ++first) first->arrives = ticket;
}

std::optional<LayerReport> LateReports::Take() {
  if (ended_.empty()) return std::nullopt;
  const std::lock_guard lock(mutex_);
  SendForEnded();
  Pending& oldest = ended_.front();
  if (!queue_.Reached(oldest.arrives.value_or(0))) return std::nullopt;
  LayerReport report = std::move(oldest.report);
  if (oldest.table != nullptr) report.heads = oldest.table->TakeReports();
  ended_.pop_front();
  return report;
}

void LateReports::Await() {
  const std::lock_guard lock(mutex_);
  while (!open_.empty()) End(open_.begin()->first);
  SendForEnded();
  if (!ended_.empty()) queue_.Wait(ended_.back().arrives.value_or(0));
}

}  // namespace kvtide::kernels::cuda
