#ifndef KVTIDE_CACHEMGR_INTERNAL_DEVICE_MIRROR_H_
#define KVTIDE_CACHEMGR_INTERNAL_DEVICE_MIRROR_H_

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "cachemgr/internal/device/segments.h"
#include "cachemgr/internal/journal.h"
#include "cachemgr/internal/sequence.h"
#include "kernels/device_attention.h"

namespace kvtide::internal {

// Keeps a device's copy of a sequence's page table in step with it. A head's
// entries there are its pages of sinks, and then its windows, slot for slot.
class Mirror {
 public:
  explicit Mirror(Sequence& sequence);

  // Makes sure of the memory for Update.
  absl::Status Reserve(int layer, int64_t tokens);
  // Adds the edits that bring a layer up to date, and that list the windows
  // that it will begin on the way to `tokens`. They must be made before the
  // next call. If it is not to grow and has a copy, this needs no memory.
  void Update(int layer, int64_t tokens,
              std::vector<kernels::TableEdit>& edits);
  // Unlists those windows again, for a layer that has not grown after all.
  void Retract(int layer);

  // Empty until a layer is first updated.
  std::span<const kernels::TableRef> tables(int layer) const {
    return layers_[layer].tables;
  }
  // Sets the job's `tables`, `kinds` and `plain_format`.
  void Describe(int layer, kernels::LayerJob& job) const;

  int64_t scratch_bytes() const { return segments_.allocated_bytes(); }

 private:
  struct Layer {
    std::vector<kernels::TableRef> tables;                    // By head.
    std::vector<std::vector<kernels::TableEntry*>> segments;  // The same.
    int entries = 0;
    std::optional<kernels::Format> plain_format;
  };

  // What one head's edit points to.
  struct Lists {
    std::vector<kernels::TableEntry> changed;
    std::vector<kernels::TableEntry> added;
  };

  // Whether the layer's entries are as many as they will be at `tokens`.
  bool ListsAll(int layer, int64_t tokens) const;
  int EntriesAt(int layer, int head, int64_t tokens) const;
  kernels::TableEntry EntryOf(int layer, const Journal::Change& window) const;
  void ListWhole(int layer, Journal& journal);
  void ListChanges(int layer, Journal& journal);
  void ListNew(int layer, int head, int64_t tokens);
  // Gives the head the segments for so many entries, and completes `edit`.
  void Resize(Layer& layer, int head, int entries, kernels::TableEdit& edit);

  Sequence& sequence_;
  Segments segments_;
  std::vector<Layer> layers_;
  std::vector<Lists> lists_;  // By head.
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_DEVICE_MIRROR_H_
