#include "cachemgr/internal/fork.h"

#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "cachemgr/internal/room.h"
#include "cachemgr/internal/statistics.h"

namespace kvtide::internal {
namespace {

using kernels::BlockCopy;

// Gives `page` blocks of its own in `to`, and adds the copies that fill them.
void AddCopy(const PageMemory& from, PageMemory& to, PageBlocks& page,
             const kernels::PageBytes& size, const kernels::PageBytes& used,
             std::vector<BlockCopy>& copies) {
  const PageBlocks old = std::exchange(page, to.Allocate(size));
  if (used.codes > 0) {
    copies.push_back(
        {from.Address(old.codes), to.Address(page.codes), used.codes});
  }
  if (used.scales > 0) {
    copies.push_back(
        {from.Address(old.scales), to.Address(page.scales), used.scales});
  }
}

// The table's blocks are in `from`; it gets copies of them in `to`.
absl::Status CopyAll(PageTable& table, const PageMemory& from, PageMemory& to,
                     kernels::Backend& backend) {
  KVTIDE_RETURN_IF_ERROR(to.ReserveTotal(table.charged_bytes()));
  std::vector<BlockCopy> copies;
  table.ForEachWindow([&](const LayerLayout& /*layer*/, const Storage& storage,
                          WindowBlocks& blocks, TokenRun /*run*/) {
    for (const kernels::Role role : kRoles) {
      AddCopy(from, to, blocks[role], storage.bytes[role], storage.bytes[role],
              copies);
    }
  });
  backend.Copy(copies);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Sequence>> Fork(Sequence& parent) {
  KVTIDE_RETURN_IF_ERROR(ObserveAll(parent));
  if (parent.memory->left_alone()) Shrink(parent);
  auto fork = std::make_unique<Sequence>(parent.layout, parent.limits,
                                         parent.pool, parent.exact.store());
  fork->table = parent.table;
  fork->table.NoteAllChanged();
  fork->exact = parent.exact;
  fork->policy = parent.policy->Clone();
  if (parent.memory->used_bytes() == 0) return fork;
  if (parent.memory->borrowed().empty()) {
    fork->memory->Share(*parent.memory);
    KVTIDE_RETURN_IF_ERROR(SecureRoom(
        *fork, {fork->table.charged_bytes(),
                OpenPageBytes(*fork->layout, fork->table.FewestTokens())}));
    UnshareOpenPages(*fork);
  } else {
    KVTIDE_RETURN_IF_ERROR(
        CopyAll(fork->table, *parent.memory, *fork->memory, parent.backend()));
  }
  ReleaseRoom(*fork);
  KVTIDE_RETURN_IF_ERROR(parent.status());
  return fork;
}

absl::Status BorrowExtents(Sequence& sequence,
                           std::span<std::byte* const> extents) {
  if (!sequence.memory->shared()) return sequence.memory->Borrow(extents);
  KVTIDE_RETURN_IF_ERROR(ObserveAll(sequence));
  auto own =
      std::make_unique<PageMemory>(sequence.layout->slabs, sequence.pool);
  KVTIDE_RETURN_IF_ERROR(own->Borrow(extents));
  KVTIDE_RETURN_IF_ERROR(
      CopyAll(sequence.table, *sequence.memory, *own, sequence.backend()));
  sequence.memory = std::move(own);
  sequence.table.NoteAllChanged();
  ReleaseRoom(sequence);
  return absl::OkStatus();
}

void UnshareOpenPages(Sequence& sequence) {
  PageMemory& memory = *sequence.memory;
  if (!memory.shared()) return;
  const Layout& layout = *sequence.layout;
  PageTable& table = sequence.table;
  std::vector<BlockCopy> copies;
  for (int l = 0; l < std::ssize(layout.layers); ++l) {
    const LayerLayout& layer = layout.layers[l];
    const int64_t tokens = table.layers()[l].tokens;
    const auto unshared = [&](const Storage& storage, WindowBlocks blocks,
                              TokenRun run) {
      for (const kernels::Role role : kRoles) {
        if (!memory.IsShared(blocks[role])) continue;
        memory.Free(blocks[role], storage.bytes[role]);
        AddCopy(memory, memory, blocks[role], storage.bytes[role],
                layer.UsedBytes(storage, role, run.tokens), copies);
      }
      return blocks;
    };
    for (int h = 0; h < layer.kv_heads; ++h) {
      const HeadTable& head = table.head(l, h);
      for (int page = 0; tokens < layout.geometry.sink_tokens &&
                         page < std::ssize(head.sinks);
           ++page) {
        table.SetSinks(
            l, h, page,
            unshared(layer.sinks, head.sinks[page], table.SinkRun(l, page)));
      }
      if (const auto slot = head.Find(layout.geometry.FullWindows(tokens))) {
        table.SetBlocks({l, h, *slot},
                        unshared(layer.hot(), head.blocks[*slot],
                                 table.RunOf(l, head.windows[*slot])));
      }
    }
  }
  if (copies.empty()) return;
  sequence.backend().Copy(copies);
  Compact(sequence);
}

int64_t OpenPageBytes(const Layout& layout, int64_t fewest_tokens) {
  int64_t bytes =
      fewest_tokens < layout.geometry.sink_tokens ? layout.fixed_bytes : 0;
  for (const LayerLayout& layer : layout.layers) {
    bytes += layer.kv_heads * layer.rung_bytes[eviction::kHot];
  }
  return bytes;
}

}  // namespace kvtide::internal
