#ifndef KVTIDE_CACHEMGR_INTERNAL_PAGE_STORE_H_
#define KVTIDE_CACHEMGR_INTERNAL_PAGE_STORE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "cachemgr/internal/arena.h"
#include "cachemgr/internal/backing/exact_pages.h"
#include "cachemgr/internal/layout.h"
#include "cachemgr/internal/page_table.h"
#include "cachemgr/internal/pool_state.h"
#include "eviction/policy.h"
#include "kernels/backend.h"
#include "kernels/page.h"
#include "kernels/tokens.h"

namespace kvtide::internal {

// The tokens that a step adds to one layer, in the caller's memory.
struct Incoming {
  int64_t end() const { return position + rows.keys.tokens; }

  // The positions [start, start + tokens) of one head.
  kernels::WindowView View(int head, int64_t start, int tokens) const {
    return {kernels::CallerPage(rows.keys, start - position, head),
            kernels::CallerPage(rows.values, start - position, head), start,
            tokens};
  }

  int layer = 0;
  int64_t position = 0;
  KeyValues rows;
};

// The pages of one sequence and their table. It carries out moves, by
// submitting them to the back end, and decides none. Only the methods that give
// a status can fail; the others need the room to have been reserved.
//
// A step is TopUp, Admit, any number of Apply, then Place.
class PageStore {
 public:
  // `backing` may be null.
  PageStore(const Layout& layout, PoolState& pool,
            std::shared_ptr<BackingStore> backing);

  const Layout& layout() const { return layout_; }
  const PageTable& table() const { return table_; }
  const Arena& arena() const { return arena_; }
  Arena& arena() { return arena_; }
  const ExactPages& exact() const { return exact_; }
  ExactPages& exact() { return exact_; }

  // Views stay valid for as long as this count stays the same.
  int64_t rearrangements() const { return rearrangements_; }

  // The most that the listed windows can take, stored or not.
  int64_t charged_bytes() const;
  // What the stored ones do take.
  int64_t used_bytes() const;

  // Makes sure of the memory for a charge of `bytes`.
  absl::Status Reserve(int64_t bytes) { return arena_.Reserve(bytes); }
  // Makes this empty store a copy of `other`.
  absl::Status CopyFrom(const PageStore& other);

  // The same from a snapshot: takes a table that has no blocks, and then gives
  // them out, for the caller to fill.
  void Adopt(PageTable table);
  absl::Status AllocateAdopted();
  std::byte* Address(Block block) const { return arena_.Address(block); }

  // A listed window; `incoming` is needed only if it is not stored yet.
  kernels::WindowView View(int layer, int head, int slot,
                           const Incoming* incoming = nullptr) const;
  // Appends the sinks and windows of a head, in order.
  void AppendViews(int layer, int head,
                   std::vector<kernels::WindowView>& views) const;

  // For updating statistics.
  std::span<eviction::Window> windows(int layer, int head) {
    return table_.layers[layer].heads[head].windows;
  }

  // Adds the moves that store the tokens which fall among the sinks, or in the
  // window being filled. They overwrite no token that is there.
  void TopUp(const Incoming& incoming,
             std::vector<kernels::Transcoding>& appends);
  // Lists the other windows as hot, without storing them.
  void Admit(const Incoming& incoming, int64_t sealed);
  // Sets Window::backed, for a policy to go by.
  void MarkBacked();
  // Moves windows, which changes the slots of those after a deleted one. Memory
  // stays within the greater of the charges before and after. A promotion whose
  // exact page turns out to be lost is left out, unless its window is pinned.
  void Apply(std::span<const eviction::Move> moves);
  // Stores the listed windows that remain, each straight on its rung.
  void Place(const Incoming& incoming);

  void SetPins(std::vector<WindowRange> pins);
  // `tokens` must not fall inside a window that is not hot.
  void Truncate(int64_t tokens);

 private:
  // The windows that are being recoded through the staging buffer.
  struct Batch {
    std::vector<eviction::Move> moves;
    std::vector<kernels::Transcoding> transcodings;
    std::vector<kernels::BlockCopy> copies;  // Each part, with no target yet.
    int64_t staged_bytes = 0;
  };

  HeadTable& HeadOf(const eviction::Move& move) {
    return table_.layers[move.layer].heads[move.head];
  }
  kernels::WindowView View(const LayerLayout& layer, const Storage& storage,
                           const WindowBlocks& blocks, int64_t position,
                           int tokens) const;
  WindowBlocks Allocate(const Storage& storage);
  void Free(const WindowBlocks& blocks, const Storage& storage);

  void TopUpHead(const Incoming& incoming, int head,
                 std::vector<kernels::Transcoding>& transcodings);
  void SetRung(const eviction::Move& move);
  void Delete(const eviction::Move& move);
  bool RestoreKeptCodes(const eviction::Move& move);
  WindowId IdOf(const eviction::Move& move) {
    return {move.layer, move.head, HeadOf(move).windows[move.slot].index};
  }
  void KeepIncoming(const Incoming& incoming);
  void Stage(const eviction::Move& move, Batch& batch);
  void Flush(Batch& batch);
  void Compact();
  void Settle();

  const Layout& layout_;
  PoolState& pool_;
  Arena arena_;
  PageTable table_;
  ExactPages exact_;
  int64_t rearrangements_ = 0;
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_PAGE_STORE_H_
