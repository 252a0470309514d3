#ifndef KVTIDE_CACHEMGR_INTERNAL_HEAD_WINDOWS_H_
#define KVTIDE_CACHEMGR_INTERNAL_HEAD_WINDOWS_H_

#include <cstdint>
#include <span>

#include "absl/container/inlined_vector.h"
#include "cachemgr/internal/sequence.h"
#include "kernels/attention.h"
#include "kernels/page.h"
#include "kernels/tokens.h"

namespace kvtide::internal {

// Adds to each window what it has drawn.
void AddMasses(std::span<const kernels::WindowMass> masses,
               std::span<eviction::Window> windows);

// The tokens that a step adds to one layer, in the caller's memory.
struct Incoming {
  int64_t end() const { return position + rows.keys.tokens; }

  kernels::WindowView View(int head, TokenRun run) const {
    return {kernels::CallerPage(rows.keys, run.position - position, head),
            kernels::CallerPage(rows.values, run.position - position, head),
            run.position, run.tokens};
  }

  int layer = 0;
  int64_t position = 0;
  KeyValues rows;
};

// What one KV head attends: its sinks, its stored windows, and the incoming
// tokens cut where windows end. It reads the page table in place, and so lasts
// until that changes.
class HeadWindows final : public kernels::WindowList {
 public:
  HeadWindows(Sequence& sequence, int head, const Incoming& incoming);

  int size() const override {
    return sinks_ + stored_ + static_cast<int>(incoming_.size());
  }
  void View(int first, std::span<kernels::WindowView> views) const override;

  // With a backing store the step may be attended again, so none are.
  int tallied() const override {
    return sequence_.exact.store() == nullptr ? sinks_ + stored_ : 0;
  }
  void Tally(int first,
             std::span<const kernels::WindowMass> masses) const override;

 private:
  Sequence& sequence_;
  int layer_;
  int head_number_;
  const HeadTable& head_;
  int sinks_;
  int stored_;
  absl::InlinedVector<kernels::WindowView, 1> incoming_;
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_HEAD_WINDOWS_H_
