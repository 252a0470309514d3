// The record of a sequence's living windows. Plain data: a deleted window has
// no entry, and a copy of the table is a copy of the record.

#ifndef KVTIDE_CACHEMGR_INTERNAL_PAGE_TABLE_H_
#define KVTIDE_CACHEMGR_INTERNAL_PAGE_TABLE_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <vector>

#include "cachemgr/internal/arena.h"
#include "cachemgr/internal/layout.h"
#include "eviction/policy.h"

namespace kvtide::internal {

using WindowBlocks = std::array<Block, kParts>;
inline constexpr WindowBlocks kNoBlocks = {kNoBlock, kNoBlock, kNoBlock,
                                           kNoBlock};

inline constexpr int64_t kEntryBytes =
    sizeof(eviction::Window) + sizeof(WindowBlocks);

struct HeadTable {
  // The place of the first window whose index is at least `index`.
  int SlotOf(int32_t index) const {
    return static_cast<int>(
        std::partition_point(
            windows.begin(), windows.end(),
            [&](const eviction::Window& w) { return w.index < index; }) -
        windows.begin());
  }

  // Two columns of one table, in order of index, with no spare capacity. Within
  // a step, a window that is still in the caller's memory has kNoBlocks.
  std::vector<eviction::Window> windows;
  std::vector<WindowBlocks> blocks;
  std::vector<WindowBlocks> sinks;
};

struct LayerTable {
  int64_t tokens = 0;
  int64_t sealed = 0;  // The least length that truncation can reach.
  std::vector<HeadTable> heads;
};

// The windows [first, end).
struct WindowRange {
  int32_t first = 0;
  int32_t end = 0;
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
  WindowBlocks blocks = kNoBlocks;
  eviction::Rung rung = eviction::kHot;
};

// A tree node is its value, three pointers and a colour.
inline constexpr int64_t kKeptEntryBytes =
    sizeof(WindowId) + sizeof(KeptCodes) + 4 * sizeof(void*);

struct PageTable {
  int64_t MostTokens() const {
    int64_t tokens = 0;
    for (const LayerTable& layer : layers)
      tokens = std::max(tokens, layer.tokens);
    return tokens;
  }

  int64_t Sealed() const {
    int64_t sealed = 0;
    for (const LayerTable& layer : layers)
      sealed = std::max(sealed, layer.sealed);
    return sealed;
  }

  std::vector<LayerTable> layers;
  std::vector<WindowRange> pins;  // In order, and apart.
  std::map<WindowId, KeptCodes> kept_codes;

  int64_t stored_windows = 0;  // Those with blocks.
  int64_t window_bytes = 0;    // What all windows and kept codes are charged.
  int64_t peak_bytes = 0;
  int64_t peak_windows = 0;  // Listed at once, the caller's included.
  int64_t demotions = 0;
  int64_t promotions = 0;
  int64_t promoted_bytes = 0;
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_PAGE_TABLE_H_
