#ifndef KVTIDE_CACHEMGR_INTERNAL_BACKING_EXACT_PAGES_H_
#define KVTIDE_CACHEMGR_INTERNAL_BACKING_EXACT_PAGES_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "cachemgr/internal/backing/store.h"
#include "cachemgr/internal/backing/window_index.h"
#include "cachemgr/internal/layout.h"
#include "cachemgr/internal/page_table.h"
#include "kernels/backend.h"
#include "kernels/page.h"

namespace kvtide::internal {

// The hot pages that one sequence's windows had before they were demoted, each
// as its keys and then its values. A copy of this object shares the records.
// With a null store there is never room for one. Each window that has a page
// here is either in the page table or in the index.
class ExactPages {
 public:
  struct Entry {
    int32_t index = 0;  // The window's.
    std::shared_ptr<BackingStore::Record> record;
    int64_t recalls = 0;
  };

  struct Counts {
    int64_t recalls = 0;
    int64_t read_bytes = 0;
    int64_t faults = 0;
  };

  ExactPages(const Layout& layout, kernels::Backend& backend,
             std::shared_ptr<BackingStore> store, const Limits& limits);

  const std::shared_ptr<BackingStore>& store() const { return store_; }
  Counts& counts() { return counts_; }
  const Counts& counts() const { return counts_; }
  int64_t bytes() const { return bytes_; }
  int64_t scratch_bytes() const;
  void RaiseLimits(const Limits& limits);

  // Whether the windows that the policy deletes go to the index.
  bool indexes() const;
  const WindowIndex& index() const { return index_; }
  WindowIndex& index() { return index_; }
  int64_t index_limit_bytes() const;

  int PageBytes(int layer) const {
    return layout_->layers[layer].hot().total_bytes();
  }
  // For one more page: within this sequence's limit, and the pool's as well.
  bool WithinLimit(int layer) const;
  bool HasRoom(int layer) const;
  const Entry* Find(const WindowId& id) const;
  bool Has(const WindowId& id) const { return Find(id) != nullptr; }
  // Whether Keep would take the window.
  bool Wants(const WindowId& id) const { return HasRoom(id.layer) && !Has(id); }
  std::vector<WindowId> List() const;

  // A window as it would lie in PageBytes of the back end's memory.
  kernels::WindowView ViewAt(int layer, TokenRun run, std::byte* memory) const;
  // The same of a page that has been read. It must not be written to.
  kernels::WindowView ViewOf(int layer, TokenRun run,
                             std::span<const std::byte> page) const {
    return ViewAt(layer, run, const_cast<std::byte*>(page.data()));
  }

  // Starts to copy a hot window out of the back end's memory. Commit must come
  // before any other call that names it.
  void Keep(const WindowId& id, const kernels::WindowView& hot);
  void Commit();
  // From a snapshot.
  void Adopt(const WindowId& id, std::span<const std::byte> page,
             int64_t recalls);
  // Adds a whole window to the index, if it has an exact page.
  void Index(const WindowId& id);

  // These two are thread-safe. A page that turns out to be lost stays listed
  // until DropLost.
  std::optional<std::span<const std::byte>> Peek(
      const WindowId& id, std::span<std::byte> room) const;
  void ReadAhead(const WindowId& id) const;
  void CountRecalls(const WindowId& id, int count);

  // These fail if the window has no exact page, or it turns out to be lost.
  // What Read gives lasts until the next call.
  std::optional<std::span<const std::byte>> Read(const WindowId& id);
  // Puts it in the back end's memory.
  bool Fetch(const WindowId& id, std::byte* memory);
  // Says that a device has work that may read any page where it lies.
  void NoteDeviceReads() { fetching_ = true; }

  void Drop(const WindowId& id);
  // Those of one head's indexed windows that lie in `range`.
  void DropIndexed(int layer, int head, WindowRange range);
  // Drops the pages that have been lost since.
  void DropLost();
  // Waits for the back end to have read what was fetched. The records can then
  // be let go, and their places written to.
  void AwaitFetches();

 private:
  // Where the window's entry is, or would be.
  std::vector<Entry>::iterator Place(const WindowId& id);

  const Layout* layout_;
  kernels::Backend* backend_;
  std::shared_ptr<BackingStore> store_;
  int64_t limit_bytes_ = 0;
  // By layer and head, in order of index. Empty if there is no store.
  std::vector<std::vector<std::vector<Entry>>> entries_;
  std::vector<std::pair<WindowId, std::vector<std::byte>>> leaving_;
  int64_t leaving_bytes_ = 0;
  WindowIndex index_;
  std::vector<std::byte> room_;
  int64_t bytes_ = 0;
  int64_t pages_ = 0;
  int64_t losses_seen_ = 0;
  bool fetching_ = false;
  Counts counts_;
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_BACKING_EXACT_PAGES_H_
