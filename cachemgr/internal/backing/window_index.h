#ifndef KVTIDE_CACHEMGR_INTERNAL_BACKING_WINDOW_INDEX_H_
#define KVTIDE_CACHEMGR_INTERNAL_BACKING_WINDOW_INDEX_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "cachemgr/internal/layout.h"
#include "cachemgr/internal/page_table.h"
#include "kernels/backend.h"
#include "kernels/page.h"

namespace kvtide::internal {

// The windows of a sequence that have left its page table for its backing
// store. Each has a *sketch* in the host's memory, outside the budget: its keys
// as tide2, and its mean value; or a whole latent as tide2. A copy of this
// object shares the sketches.
class WindowIndex {
 public:
  struct Entry {
    // As eviction::Window::demand, when the layer has `tokens`.
    int Demand(int64_t tokens) const;
    // Queries from `position` on have given it most of a head's attention.
    void Want(int64_t position, int queries);

    int32_t index = 0;
    float key_noise = 0;
    float value_noise = 0;
    int64_t wanted_until = 0;  // Where its demand will have fallen to nothing.
    std::shared_ptr<std::byte[]> sketch;
  };

  WindowIndex(const Layout& layout, kernels::Backend& backend);

  // If not, the back end cannot attend sketches, and entries have none.
  bool searchable() const { return backend_->on_host() != nullptr; }
  int64_t bytes() const { return bytes_; }
  int64_t EntryBytes(int layer) const;

  // In order of index.
  std::span<const Entry> entries(int layer, int head) const;
  const Entry* Find(const WindowId& id) const;
  Entry* Find(const WindowId& id);
  std::vector<WindowId> List(WindowRange range) const;
  kernels::WindowView View(int layer, const Entry& entry) const;

  // `exact` is a whole window, in the host's memory.
  Entry& Add(const WindowId& id, const kernels::WindowView& exact);
  void Erase(const WindowId& id);

 private:
  void Sketch(int layer, const kernels::WindowView& exact, Entry& entry) const;

  const Layout* layout_;
  kernels::Backend* backend_;
  // By layer and head. Empty until the first is added.
  std::vector<std::vector<std::vector<Entry>>> entries_;
  int64_t bytes_ = 0;
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_BACKING_WINDOW_INDEX_H_
