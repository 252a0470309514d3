#ifndef KVTIDE_CACHEMGR_INTERNAL_STRETCH_H_
#define KVTIDE_CACHEMGR_INTERNAL_STRETCH_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "cachemgr/internal/page_store.h"
#include "cachemgr/pool.h"
#include "eviction/policy.h"
#include "kernels/attention.h"
#include "kernels/backend.h"

namespace kvtide::internal {

// Steps of one layer whose statistics come back from the back end together. On
// the CPU that is every step. On a device it is a run of single tokens in one
// window, so that such a step costs the host the same at any length; unless it
// may recall.
class Stretch {
 public:
  Stretch(const PageStore& pages, const Incoming& first);

  // Whether another step could follow at all, and whether this one does.
  bool MayGoOn() const;
  bool GoesOnWith(const Incoming& incoming) const;

  // Appends a step's jobs, before its tokens are stored.
  void AddJobs(const Incoming& incoming, const AttendRequest& request,
               kernels::Backend& backend, std::vector<kernels::HeadJob>& jobs);
  // Once the jobs are submitted: if warm windows drew enough of a short step's
  // attention, attends their heads again with the exact pages in their place.
  // On a device this waits for the first results.
  void Recall(ExactPages& exact, const eviction::Policy& policy,
              PoolState& pool);
  // Measures the windows that the step has filled, once they are listed.
  void MeasureFilled(const Incoming& incoming, kernels::Backend& backend);

  void Close();
  // After Close: whether the statistics are in. It never waits.
  bool Arrived();
  // Adds them to the windows and tells the policy; or, if they show that the
  // steps were given numbers that the cache refuses, returns that error.
  absl::Status TakeIn(PageStore& pages, eviction::Policy& policy) const;

 private:
  struct Head {
    std::vector<kernels::WindowView> views;
    int lasting = 0;  // See HeadJob.
    kernels::HeadReport report;
  };

  void ListWindows(const Incoming& incoming, int head);
  std::vector<int> WantedSlots(int head, const eviction::Policy& policy) const;
  void Await(kernels::Backend& backend);
  void AttendAgain(std::vector<kernels::HeadJob> jobs,
                   kernels::Backend& backend);

  const PageStore& pages_;
  const int layer_;
  const int64_t start_;  // The positions so far.
  int64_t end_;
  const bool by_single_tokens_;
  const bool recalls_;
  const int64_t rearrangements_;
  std::vector<Head> heads_;
  std::vector<kernels::HeadJob> jobs_;           // Kept only if it recalls.
  std::vector<kernels::WindowMoments> moments_;  // [heads, filled windows]
  std::unique_ptr<kernels::Ledger> ledger_;
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_STRETCH_H_
