// What a kernel needs of a backing store, to recall windows as it attends.

#ifndef KVTIDE_KERNELS_RECALLER_H_
#define KVTIDE_KERNELS_RECALLER_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/attention.h"
#include "kernels/page.h"

namespace kvtide::kernels {

// The coarse windows that a block of queries has given much attention.
struct Wishes {
  struct Wish {
    int window;  // The kernel's own number for it.
    int64_t position;
    WindowMass drawn;
  };

  int64_t position;  // Of the first query.
  int tokens;
  std::span<const Wish> windows;
};

struct RecalledWindow {
  int window;
  WindowView exact;
};

// One KV head's part of a store. As a list, it is the windows that have left
// the cache's memory, as the store's index knows them; they are attended beside
// the job's own. Thread-safe.
class Recaller : public WindowList {
 public:
  // A window to which no query head gives this share need not be wished for.
  virtual float least_share() const = 0;
  virtual int64_t RoomBytes(int tokens) const = 0;

  // Grants some of the wishes, by their contents alone. The pages lie in `room`
  // or in the store, and last while both do.
  virtual std::vector<RecalledWindow> Recall(const Wishes& wishes,
                                             std::byte* room) = 0;
};

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_RECALLER_H_
