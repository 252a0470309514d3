// Which window of a sequence is on which rung, in which blocks, and what they
// are charged. It holds only numbers: a deleted window has no entry, and a copy
// of the table is a copy of the record.

#ifndef KVTIDE_CACHEMGR_INTERNAL_PAGE_TABLE_H_
#define KVTIDE_CACHEMGR_INTERNAL_PAGE_TABLE_H_

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "cachemgr/internal/journal.h"
#include "cachemgr/internal/layout.h"
#include "cachemgr/internal/memory/block_owners.h"
#include "cachemgr/internal/memory/relocation.h"
#include "cachemgr/internal/memory/slab_plan.h"
#include "cachemgr/internal/pins.h"
#include "eviction/policy.h"

namespace kvtide::internal {

inline constexpr int64_t kEntryBytes =
    sizeof(eviction::Window) + sizeof(WindowBlocks);

struct HeadTable {
  // The place of the first window whose index is at least `index`.
  int SlotOf(int32_t index) const;
  // That of the window itself, if it is living.
  std::optional<int> Find(int32_t index) const;

  // Two columns of one table, in order of index. Within a step, a window that
  // is still in the caller's memory has kNoBlocks.
  std::vector<eviction::Window> windows;
  std::vector<WindowBlocks> blocks;
  std::vector<WindowBlocks> sinks;
};

struct LayerTable {
  int64_t tokens = 0;
  // No token from here on has been demoted or deleted.
  int64_t sealed = 0;
  // In a sliding layer, the windows before this one have been dropped.
  int32_t slid_windows = 0;
  // If it is not 0, no head lacks the last of so many windows.
  int32_t listed_windows = 0;
  std::vector<HeadTable> heads;
};

struct WindowId {
  auto operator<=>(const WindowId&) const = default;  // NOLINT

  int layer = 0;
  int head = 0;
  int32_t index = 0;
};

// The warm form that a promoted window keeps, so that demoting it again adds no
// error.
struct KeptCodes {
  WindowBlocks blocks;
  eviction::Rung rung = eviction::kHot;
};

// A tree node is its value, three pointers and a colour.
inline constexpr int64_t kKeptEntryBytes =
    sizeof(WindowId) + sizeof(KeptCodes) + 4 * sizeof(void*);

// The tokens of a window or a page of sinks, in consecutive rows from the
// first.
struct TokenRun {
  int64_t position = 0;
  int tokens = 0;
};

class PageTable {
 public:
  struct Counts {
    int64_t peak_bytes = 0;
    int64_t peak_windows = 0;  // Listed at once, the caller's included.
    int64_t demotions = 0;
    int64_t promotions = 0;
    int64_t promoted_bytes = 0;
  };

  explicit PageTable(const Layout& layout);
  // From a snapshot: these have no blocks yet.
  PageTable(const Layout& layout, std::vector<LayerTable> layers,
            std::vector<WindowRange> pins,
            std::map<WindowId, KeptCodes> kept_codes, const Counts& counts);

  const Layout& layout() const { return *layout_; }
  const std::vector<LayerTable>& layers() const { return layers_; }
  const HeadTable& head(int layer, int head) const {
    return layers_[layer].heads[head];
  }
  // The window that a move names, wherever the move would take it.
  const eviction::Window& window(const eviction::Move& at) const {
    return head(at.layer, at.head).windows[at.slot];
  }
  const WindowBlocks& blocks(const eviction::Move& at) const {
    return head(at.layer, at.head).blocks[at.slot];
  }
  WindowId IdOf(const eviction::Move& at) const {
    return {at.layer, at.head, window(at).index};
  }
  Pins pins() const { return pins_; }
  const std::map<WindowId, KeptCodes>& kept_codes() const { return kept_; }
  const Counts& counts() const { return counts_; }

  int64_t MostTokens() const;
  int64_t FewestTokens() const;
  int64_t Sealed() const;

  // A coded window is whole, even while truncation is reopening it.
  TokenRun RunOf(int layer, const eviction::Window& window) const {
    const int64_t start = layout_->geometry.Start(window.index);
    int64_t end = start + layout_->geometry.window_tokens;
    if (window.rung == eviction::kHot)
      end = std::min(end, layers_[layer].tokens);
    return {start + window.skipped,
            static_cast<int>(end - start) - window.skipped};
  }
  TokenRun SinkRun(int layer, int page) const;

  // The most that the listed windows can take, stored or not.
  int64_t charged_bytes() const {
    return layout_->fixed_bytes + window_bytes_ + PinBytes(pins_);
  }
  // The memory of the table itself, and of the sequence's other objects.
  int64_t own_bytes() const;

  // For updating statistics.
  std::span<eviction::Window> statistics(int layer, int head) {
    return layers_[layer].heads[head].windows;
  }

  // The windows that a head would list on the layer's way to `tokens`.
  WindowRange Begun(int layer, int head, int64_t tokens) const;
  // If not, no head would list any.
  bool MayBegin(int layer, int64_t tokens) const {
    return layout_->geometry.Windows(tokens) > layers_[layer].listed_windows;
  }
  // Takes a layer to `tokens`, and lists its new windows as hot and not stored.
  // Tells whether there are any.
  bool Grow(int layer, int64_t tokens);
  // The length below which Grow would seal the layer.
  int64_t SealedAt(int layer, int64_t tokens) const;
  // Takes every layer back to at most `tokens`. The windows that would be left
  // with none must have been deleted.
  void Shorten(int64_t tokens);
  void NoteSlid(int layer, int32_t windows);

  void AddSinks(int layer, int head, const WindowBlocks& blocks);
  void SetSinks(int layer, int head, int page, const WindowBlocks& blocks);
  // Lists a whole window again, as hot and not stored, and gives its place.
  eviction::Move Insert(const WindowId& id);
  void SetBlocks(const eviction::Move& at, const WindowBlocks& blocks);
  // A deleted window keeps its slot until Erase.
  void SetRung(const eviction::Move& move);
  // Some windows of one head, in order.
  void Erase(std::span<const eviction::Move> deleted);

  void KeepCodes(const WindowId& id, const KeptCodes& codes);
  std::optional<KeptCodes> TakeKeptCodes(const WindowId& id);

  void SetPins(std::vector<WindowRange> pins);
  void NotePeak(int64_t used_bytes) {
    counts_.peak_bytes = std::max(counts_.peak_bytes, used_bytes);
  }
  void ForgetPeak() { counts_.peak_bytes = 0; }

  // No journal is kept until one is asked for.
  Journal& journal(int layer) {
    if (journals_.empty()) journals_.resize(layers_.size());
    return journals_[layer];
  }
  void NoteAllChanged() {
    journals_.clear();
    owners_.reset();
  }
  Journal::Change ChangeAt(const eviction::Move& at) const;

  void Relocate(const Relocation& relocation);
  // Visits all that has blocks or awaits them: for each layer and head the
  // sinks and then the windows, and then the kept codes. What `visit` changes
  // enters no journal.
  void ForEachWindow(
      absl::FunctionRef<void(const LayerLayout& layer, const Storage& storage,
                             WindowBlocks& blocks, TokenRun run)>
          visit);

 private:
  int64_t KeptCharge(int layer, eviction::Rung rung) const;
  void Note(const eviction::Move& at);
  // Of the blocks that a window has had since `old`.
  void NoteOwner(const eviction::Move& at, const WindowBlocks& old);
  void ListOwners();
  // Tells whether `owners_` knew of the block.
  bool RelocateByOwner(const BlockMove& move);
  void RelocateBySearch(const RelocationMap& moved);

  const Layout* layout_;
  std::vector<LayerTable> layers_;
  std::vector<WindowRange> pins_;
  std::map<WindowId, KeptCodes> kept_;
  int64_t stored_windows_ = 0;  // Those with blocks.
  int64_t window_bytes_ = 0;    // What all windows and kept codes are charged.
  Counts counts_;
  std::vector<Journal> journals_;  // By layer.
  // Kept only with journals, since it is outside the budget. It lacks hot
  // pages, which seldom move, and what it says is checked.
  std::optional<BlockOwners> owners_;
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_PAGE_TABLE_H_
