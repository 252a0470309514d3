// What has changed in one layer of a page table, for a device's copy to follow.

#ifndef KVTIDE_CACHEMGR_INTERNAL_JOURNAL_H_
#define KVTIDE_CACHEMGR_INTERNAL_JOURNAL_H_

#include <array>
#include <cstdint>
#include <vector>

#include "cachemgr/internal/layout.h"
#include "cachemgr/internal/memory/slab_plan.h"
#include "eviction/policy.h"
#include "kernels/device_table.h"

namespace kvtide::internal {

using WindowBlocks = ByRole<PageBlocks>;
inline constexpr WindowBlocks kNoBlocks;

struct Journal {
  // What a window, or a page of sinks, has become.
  struct Change {
    int head;
    int32_t position;
    eviction::Rung rung;
    WindowBlocks blocks;
  };

  void Note(const Change& change) {
    if (all) return;
    if (!changes.empty() && changes.back().head == change.head &&
        changes.back().position == change.position)
      changes.pop_back();
    changes.push_back(change);
  }

  // Anything may have changed, statistics too. The device's must have been
  // collected before.
  bool all = true;
  // Oldest first. New windows are not among them until they change.
  std::vector<Change> changes;
  // The layer's windows of each kind. That of the plain kind means nothing.
  std::array<int, kernels::kKinds> kinds{};
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_JOURNAL_H_
