// How the statistics of attention come back from a back end.

#ifndef KVTIDE_KERNELS_REPORTS_H_
#define KVTIDE_KERNELS_REPORTS_H_

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/attention.h"

namespace kvtide::kernels {

struct WindowMoments {
  float key_variance = 0;  // About the window's mean key; mean over channels.
  float value_energy = 0;  // Mean of v^2.
};

// What was found while a layer grew from `start` tokens to `end`. It holds one
// of the two lists.
struct LayerReport {
  int layer = 0;
  int64_t start = 0;
  int64_t end = 0;
  std::vector<HeadReport> heads;
  std::vector<WindowMoments> moments;  // [heads, windows that became full]
};

// The reports of one sequence, in order. A back end may give them some steps
// late, and may join a layer's steps in one. It must not outlive its back end.
// Not thread-safe.
class ReportQueue {
 public:
  virtual ~ReportQueue() = default;

  // Points the jobs of one step, one for each head, at a report. While
  // `arrangement` stays the same, no stored page of the sequence has moved.
  virtual void Expect(int layer, int64_t arrangement,
                      std::span<HeadJob> heads) = 0;
  // Gives the place for the results of Backend::Measure.
  virtual std::span<WindowMoments> ExpectMoments(LayerReport blank) = 0;

  // For these two, the back end must have been given all the expected work.
  // Take gives the oldest report if it has arrived, and never waits.
  virtual std::optional<LayerReport> Take() = 0;
  // Waits until all have arrived.
  virtual void Await() = 0;
};

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_REPORTS_H_
