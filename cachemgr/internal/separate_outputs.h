#ifndef KVTIDE_CACHEMGR_INTERNAL_SEPARATE_OUTPUTS_H_
#define KVTIDE_CACHEMGR_INTERNAL_SEPARATE_OUTPUTS_H_

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "cachemgr/pool.h"
#include "kernels/backend.h"

namespace kvtide::internal {

// A step reads its inputs until its end. So an output that may overlap any
// input of the batch is written elsewhere, and copied over afterwards.
class SeparateOutputs {
 public:
  explicit SeparateOutputs(kernels::Backend& backend) : backend_(backend) {}
  SeparateOutputs(const SeparateOutputs&) = delete;
  SeparateOutputs& operator=(const SeparateOutputs&) = delete;
  // Copies the outputs that were written.
  ~SeparateOutputs();

  // All of a batch come before any Separate. The shapes must be sound.
  void AddInputs(const AttendRequest& request);
  // Where to write `output`.
  absl::StatusOr<MutableTokens> Separate(const MutableTokens& output);
  // The last that Separate gave will not be written after all.
  void Forget(const MutableTokens& separate);

 private:
  using Range = std::pair<intptr_t, intptr_t>;

  struct Detour {
    MutableTokens separate;
    MutableTokens output;
  };

  bool OverlapsAnInput(const Range& range);

  kernels::Backend& backend_;
  std::vector<Range> inputs_;
  bool sorted_ = false;
  std::vector<Detour> detours_;
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_SEPARATE_OUTPUTS_H_
