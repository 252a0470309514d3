#ifndef KVTIDE_CACHEMGR_INTERNAL_BACKING_EXACT_PAGES_H_
#define KVTIDE_CACHEMGR_INTERNAL_BACKING_EXACT_PAGES_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "cachemgr/internal/backing/store.h"
#include "cachemgr/internal/layout.h"
#include "cachemgr/internal/page_table.h"
#include "kernels/backend.h"
#include "kernels/page.h"

namespace kvtide::internal {

struct BackingCounts {
  int64_t recalls = 0;
  int64_t read_bytes = 0;
  int64_t faults = 0;
};

// The hot pages that one sequence's windows had before they were demoted, each
// as its keys and then its values. A copy of this object shares the records.
// With a null store there is never room for one.
class ExactPages {
 public:
  struct Entry {
    std::shared_ptr<BackingStore::Record> record;
    int64_t recalls = 0;
  };

  ExactPages(const Layout& layout, kernels::Backend& backend,
             std::shared_ptr<BackingStore> store)
      : layout_(&layout), backend_(&backend), store_(std::move(store)) {}

  const std::shared_ptr<BackingStore>& store() const { return store_; }
  const std::map<WindowId, Entry>& entries() const { return entries_; }
  BackingCounts& counts() { return counts_; }
  const BackingCounts& counts() const { return counts_; }
  int64_t bytes() const { return bytes_; }
  int64_t scratch_bytes() const;

  int PageBytes(int layer) const {
    return layout_->layers[layer].rungs[eviction::kHot].total_bytes();
  }
  bool HasRoom(int layer) const;
  bool Has(const WindowId& id) const { return entries_.contains(id); }
  // Whether Keep would take the window.
  bool Wants(const WindowId& id) const { return HasRoom(id.layer) && !Has(id); }

  // The window as it would lie in PageBytes of the back end's memory.
  kernels::WindowView ViewAt(const WindowId& id, std::byte* memory) const;

  // Starts to copy a hot window out of the back end's memory. Commit must come
  // before any other call that names it.
  void Keep(const WindowId& id, const kernels::WindowView& hot);
  void Commit();
  // From a snapshot.
  void Adopt(const WindowId& id, std::span<const std::byte> page,
             int64_t recalls);

  // These give nothing if the window has no exact page, or it turns out to be
  // lost. What Read gives lasts until the next call.
  std::optional<std::span<const std::byte>> Read(const WindowId& id);
  std::optional<kernels::WindowView> Fetch(const WindowId& id,
                                           std::byte* memory);
  // A Fetch that is counted as a recall.
  std::optional<kernels::WindowView> Recall(const WindowId& id,
                                            std::byte* memory);

  void Drop(const WindowId& id);
  // Drops the pages whose writing has failed since.
  void DropLost();

 private:
  const Layout* layout_;
  kernels::Backend* backend_;
  std::shared_ptr<BackingStore> store_;
  std::map<WindowId, Entry> entries_;
  std::vector<std::pair<WindowId, std::vector<std::byte>>> leaving_;
  std::vector<std::byte> room_;
  int64_t bytes_ = 0;
  int64_t losses_seen_ = 0;
  BackingCounts counts_;
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_BACKING_EXACT_PAGES_H_
