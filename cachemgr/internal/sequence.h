// The state behind a Cache, as a set of parts that know little of each other.
// The files beside this one each do one thing to it:
//
//   step        a step of attention, from plan to store
//   edits       truncation, pins and a new budget
//   fork        copies that share their pages
//   routing     asks the policy for moves
//   mover       carries moves out
//   statistics  takes in what attention has found
//   device/     keeps a GPU's copy of the page table, and attends through it

#ifndef KVTIDE_CACHEMGR_INTERNAL_SEQUENCE_H_
#define KVTIDE_CACHEMGR_INTERNAL_SEQUENCE_H_

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "cachemgr/internal/backing/exact_pages.h"
#include "cachemgr/internal/layout.h"
#include "cachemgr/internal/memory/page_memory.h"
#include "cachemgr/internal/page_table.h"
#include "cachemgr/internal/pool_state.h"
#include "eviction/policy.h"
#include "kernels/backend.h"
#include "kernels/page.h"

namespace kvtide::internal {

struct DeviceState;

// Not thread-safe.
struct Sequence {
  // With no tokens. `backing` may be null.
  Sequence(std::shared_ptr<const Layout> shape, const Limits& limits,
           PoolState& pool, std::shared_ptr<BackingStore> backing);
  ~Sequence();

  // One with no tokens and no pins, which may use the same borrowed extents.
  std::unique_ptr<Sequence> Successor() const;

  kernels::Backend& backend() const { return pool.backend(); }
  // The failure of the device, or of this sequence on it.
  absl::Status status() const;
  // What it would take if it shared nothing.
  int64_t used_bytes() const {
    return table.own_bytes() + memory->used_bytes();
  }

  kernels::WindowView View(const LayerLayout& layer, const Storage& storage,
                           const WindowBlocks& blocks, TokenRun run) const {
    const auto page = [&](kernels::Role role) {
      return layer.PageAt(storage, role, memory->Address(blocks[role].codes),
                          memory->Address(blocks[role].scales));
    };
    return {page(kernels::Role::kKeys), page(kernels::Role::kValues),
            run.position, run.tokens};
  }
  // A stored window.
  kernels::WindowView View(const eviction::Move& at) const {
    const LayerLayout& layer = layout->layers[at.layer];
    const eviction::Window& window = table.window(at);
    return View(layer, layer.rungs[window.rung], table.blocks(at),
                table.RunOf(at.layer, window));
  }

  const std::shared_ptr<const Layout> layout;
  PoolState& pool;
  Limits limits;
  PageTable table;
  std::unique_ptr<PageMemory> memory;
  ExactPages exact;
  std::unique_ptr<eviction::Policy> policy;
  absl::Status fault;  // Bad numbers that a device found too late.
  const std::unique_ptr<DeviceState> device;  // Null on the CPU.
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_SEQUENCE_H_
