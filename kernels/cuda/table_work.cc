#include "kernels/cuda/table_work.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "kernels/cuda/batch.h"

namespace kvtide::kernels::cuda {
namespace {

// A longer edit takes several launches.
constexpr size_t kMostEntries = LaunchData::kBytes / 16 / sizeof(TableEntry);

constexpr int64_t CollectedBytes(int entries) {
  return RoundUp<int64_t>(sizeof(CollectedRoot) + entries * sizeof(Drawn), 64);
}
static_assert(CollectedBytes(kMostSegments * kSegmentEntries) <=
              TableWork::kCollectedBytes);

std::span<const TableEntry> TakeFirst(std::span<const TableEntry>& entries,
                                      size_t most) {
  const auto first = entries.first(std::min(most, entries.size()));
  entries = entries.subspan(first.size());
  return first;
}

}  // namespace

TableWork::TableWork(WorkQueue& queue, LaunchData& data)
    : queue_(queue), data_(data) {
  const auto memory = queue_.AllocatePinned(kCollectedBytes);
  if (queue_.Check(memory.status())) collected_ = *memory;
}

TableWork::~TableWork() {
  if (collected_ != nullptr) queue_.FreePinned(collected_);
}

void TableWork::Edit(std::span<const TableEdit> edits) {
  Batch<cuda::Edit> batch(queue_, data_, Kernel::kEdit);
  for (TableEdit left : edits) {
    for (;;) {
      const auto changed = TakeFirst(left.changed, kMostEntries);
      const auto added = TakeFirst(left.added, kMostEntries - changed.size());
      const cuda::Edit edit = {
          .before = left.before,
          .is_new = left.is_new,
          .first_segment = left.first_segment,
          .segment_count = static_cast<int>(left.segments.size()),
          .changed_count = static_cast<int>(changed.size()),
          .erased_count = static_cast<int>(
              std::ranges::count(changed, 0, &TableEntry::tokens)),
          .added_count = static_cast<int>(added.size()),
          .segments = data_.Add(left.segments),
          .changed = data_.Add(changed),
          .added = data_.Add(added)};
      batch.Add(edit);
      if (left.changed.empty() && left.added.empty()) break;
      batch.Launch();
      left.before.entries += edit.added_count - edit.erased_count;
      left.is_new = false;
      left.segments = {};
    }
  }
  batch.Launch();
}

void TableWork::Collect(std::span<const TableRef> tables,
                        DeviceAttention::Take take) {
  std::vector<Collection> round;
  for (size_t first = 0; first < tables.size(); first += round.size()) {
    round.clear();
    Batch<Collection> batch(queue_, data_, Kernel::kCollect);
    int64_t used = 0;
    for (const TableRef& table : tables.subspan(first)) {
      if (used + CollectedBytes(table.entries) > kCollectedBytes) break;
      auto* root = reinterpret_cast<CollectedRoot*>(collected_ + used);
      round.push_back({table, root, reinterpret_cast<Drawn*>(root + 1)});
      batch.Add(round.back());
      used += CollectedBytes(table.entries);
    }
    batch.Launch();
    queue_.Wait(queue_.Mark());
    if (!queue_.status().ok()) return;
    for (size_t i = 0; i < round.size(); ++i) {
      const auto& [table, root, drawn] = round[i];
      take(static_cast<int>(first + i), root->totals,
           std::bit_cast<std::array<float, kInputs>>(root->magnitudes),
           std::span(drawn, table.entries));
    }
  }
}

}  // namespace kvtide::kernels::cuda
