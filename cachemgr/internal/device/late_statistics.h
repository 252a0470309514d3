#ifndef KVTIDE_CACHEMGR_INTERNAL_DEVICE_LATE_STATISTICS_H_
#define KVTIDE_CACHEMGR_INTERNAL_DEVICE_LATE_STATISTICS_H_

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "cachemgr/internal/checks.h"
#include "cachemgr/internal/device/mirror.h"
#include "cachemgr/internal/sequence.h"
#include "cachemgr/internal/statistics.h"

namespace kvtide::internal {

// What a device has found in a sequence, on its way to the page table and the
// policy. If it shows numbers that the cache refuses, the sequence fails.
class LateStatistics {
 public:
  LateStatistics(Sequence& sequence, Mirror& mirror);
  LateStatistics(const LateStatistics&) = delete;
  LateStatistics& operator=(const LateStatistics&) = delete;
  ~LateStatistics();

  void NoteQueries(int layer, int64_t tokens) { queries_[layer] += tokens; }
  // Sends for the moments of windows that a step has filled, and for the
  // magnitudes of its layer's inputs.
  void Measure(Filled filled, std::span<const kernels::WindowView> windows);

  // It never waits.
  void TakeArrived();
  // It waits for the device, if anything is still there.
  void TakeAll();

 private:
  struct Awaited {
    Filled filled;
    Magnitudes magnitudes{};
    int64_t mark = 0;
  };

  // Tells whether the sequence is still sound.
  bool Check(int layer, const Magnitudes& magnitudes);
  void Credit(int layer, int head, std::span<const kernels::Drawn> drawn);

  Sequence& sequence_;
  Mirror& mirror_;
  std::vector<int64_t> queries_;  // By layer, since it was last collected.
  std::deque<Awaited> awaited_;   // Oldest first.
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_DEVICE_LATE_STATISTICS_H_
