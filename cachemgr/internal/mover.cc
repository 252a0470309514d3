#include "cachemgr/internal/mover.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/prefetch.h"
#include "cachemgr/internal/room.h"

namespace kvtide::internal {
namespace {

using eviction::kCold;
using eviction::kHot;
using eviction::Move;
using kernels::Role;
using kernels::WindowView;

constexpr int kAlignment = 64;

// Windows that are being recoded through the staging buffer. Only a side whose
// format changes gets a new page.
class Recoding {
 public:
  Recoding(Sequence& sequence, std::byte* staging)
      : sequence_(sequence), table_(sequence.table), staging_(staging) {}

  void Add(const Move& move) {
    const LayerLayout& layer = sequence_.layout->layers[move.layer];
    const eviction::Window& window = table_.window(move);
    const WindowId id = table_.IdOf(move);
    ExactPages& exact = sequence_.exact;
    const bool fetches = window.rung != kHot && exact.Has(id);
    if (staged_bytes_ + After(move).total_bytes() + 5 * kAlignment +
            (fetches ? exact.PageBytes(id.layer) : 0) >
        sequence_.limits.staging_bytes) {
      Flush();
    }
    WindowView from = sequence_.View(move);
    if (window.rung == kHot && !After(move).hot() && exact.Wants(id)) {
      exact.Keep(id, from);
    } else if (fetches) {
      std::byte* page = Stage(exact.PageBytes(id.layer));
      if (exact.Fetch(id, page)) {
        from = exact.ViewAt(id.layer, {from.position, from.tokens}, page);
      } else if (move.rung < window.rung && !MustBeHot(move)) {
        return;
      }
    }
    for (const Role role : kRoles) {
      if (!Changes(move, role)) continue;
      const auto [codes, scales] = After(move).bytes[role];
      pages_.push_back(
          {role == Role::kKeys ? from.keys : from.values,
           layer.PageAt(After(move), role, Stage(codes), Stage(scales)),
           layer.spec.Shape(role, from)});
    }
    moves_.push_back(move);
  }

  void Flush() {
    sequence_.backend().Transcode(pages_);
    std::vector<std::pair<Move, Role>> homeless;  // In the order of the pages.
    for (const Move& move : moves_) {
      for (const Role role : kRoles) {
        if (Changes(move, role)) homeless.emplace_back(move, role);
      }
      Vacate(move);
    }
    Compact(sequence_);
    std::vector<kernels::BlockCopy> copies;
    for (size_t i = 0; i < pages_.size(); ++i) {
      const auto& [move, role] = homeless[i];
      const kernels::PageBytes bytes = After(move).bytes[role];
      WindowBlocks blocks = table_.blocks(move);
      blocks[role] = sequence_.memory->Allocate(bytes);
      table_.SetBlocks(move, blocks);
      const kernels::Page& staged = pages_[i].to;
      copies.push_back(
          {staged.codes, Address(blocks[role].codes), bytes.codes});
      if (bytes.scales == 0) continue;
      copies.push_back(
          {staged.scales, Address(blocks[role].scales), bytes.scales});
    }
    sequence_.backend().Copy(copies);
    table_.NotePeak(sequence_.used_bytes());
    moves_.clear();
    pages_.clear();
    staged_bytes_ = 0;
  }

 private:
  const Storage& Before(const Move& move) const {
    return sequence_.layout->layers[move.layer].rungs[table_.window(move).rung];
  }
  const Storage& After(const Move& move) const {
    return sequence_.layout->layers[move.layer].rungs[move.rung];
  }
  bool Changes(const Move& move, Role role) const {
    return Before(move).formats[role] != After(move).formats[role];
  }
  bool MustBeHot(const Move& move) const {
    const eviction::Window& window = table_.window(move);
    return window.pinned ||
           window.index >= sequence_.layout->geometry.FullWindows(
                               table_.layers()[move.layer].tokens);
  }
  std::byte* Address(Block block) const {
    return sequence_.memory->Address(block);
  }

  std::byte* Stage(int bytes) {
    if (bytes == 0) return nullptr;
    return staging_ +
           std::exchange(staged_bytes_,
                         staged_bytes_ + kernels::RoundUp(bytes, kAlignment));
  }

  // Puts the window on its new rung, without the pages that change.
  void Vacate(const Move& move) {
    WindowBlocks blocks = table_.blocks(move);
    if (move.rung == kHot && !MustBeHot(move) &&
        !sequence_.layout->hard_budget()) {
      table_.KeepCodes(table_.IdOf(move), {std::exchange(blocks, kNoBlocks),
                                           table_.window(move).rung});
    }
    for (const Role role : kRoles) {
      if (!Changes(move, role)) continue;
      sequence_.memory->Free(std::exchange(blocks[role], {}),
                             Before(move).bytes[role]);
    }
    table_.SetBlocks(move, blocks);
    table_.SetRung(move);
  }

  Sequence& sequence_;
  PageTable& table_;
  std::byte* const staging_;
  int64_t staged_bytes_ = 0;
  std::vector<Move> moves_;
  std::vector<kernels::Transcoding> pages_;
};

// Gives a window other blocks, which need no writing.
void Exchange(Sequence& sequence, const Move& move,
              const WindowBlocks& blocks) {
  PageTable& table = sequence.table;
  Free(sequence, table.blocks(move),
       sequence.layout->layers[move.layer].rungs[table.window(move).rung]);
  table.SetBlocks(move, blocks);
  table.SetRung(move);
}

void EraseAll(PageTable& table, std::vector<Move>& deleted) {
  std::ranges::sort(deleted, {}, [](const Move& move) {
    return std::tuple(move.layer, move.head, move.slot);
  });
  for (auto first = deleted.begin(); first != deleted.end();) {
    const auto end = std::find_if(first, deleted.end(), [&](const Move& move) {
      return move.layer != first->layer || move.head != first->head;
    });
    table.Erase({std::exchange(first, end), end});
  }
}

}  // namespace

void ApplyMoves(Sequence& sequence, std::span<const Move> moves,
                std::byte* staging) {
  if (moves.empty()) return;
  PageTable& table = sequence.table;
  // The moves lie all over a table that is larger than the processor's cache.
  for (const Move& move : moves) Prefetch(std::span(&table.blocks(move), 1));
  std::vector<Move> recodings;
  std::vector<Move> deleted;
  for (const Move& move : moves) {
    const WindowId id = table.IdOf(move);
    if (move.rung == kCold) {
      DropKeptCodes(sequence, id);
      if (sequence.exact.index().Find(id) == nullptr) sequence.exact.Drop(id);
      Exchange(sequence, move, kNoBlocks);
      deleted.push_back(move);
    } else if (table.blocks(move) == kNoBlocks) {
      table.SetRung(move);  // It is still in the caller's memory.
    } else if (const auto kept = table.TakeKeptCodes(id)) {
      Exchange(sequence, {move.layer, move.head, move.slot, kept->rung},
               kept->blocks);
    } else {
      recodings.push_back(move);
    }
  }
  // Windows that shrink make the room for those that grow.
  std::stable_partition(
      recodings.begin(), recodings.end(), [&](const Move& move) {
        const auto& bytes = sequence.layout->layers[move.layer].rung_bytes;
        return bytes[move.rung] <= bytes[table.window(move).rung];
      });
  Recoding recoding(sequence, staging);
  for (const Move& move : recodings) recoding.Add(move);
  recoding.Flush();
  sequence.exact.Commit();
  EraseAll(table, deleted);
}

void DropKeptCodes(Sequence& sequence, const WindowId& id) {
  if (const auto kept = sequence.table.TakeKeptCodes(id)) {
    Free(sequence, kept->blocks,
         sequence.layout->layers[id.layer].rungs[kept->rung]);
  }
}

void AddTranscodings(const LayerLayout& layer, const WindowView& from,
                     WindowView to,
                     std::vector<kernels::Transcoding>& transcodings) {
  to.keys.codes += (from.position - to.position) * to.keys.row_bytes;
  to.values.codes += (from.position - to.position) * to.values.row_bytes;
  transcodings.push_back(
      {from.keys, to.keys, layer.spec.Shape(Role::kKeys, from)});
  transcodings.push_back(
      {from.values, to.values, layer.spec.Shape(Role::kValues, from)});
}

}  // namespace kvtide::internal
