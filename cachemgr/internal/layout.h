// Everything that follows from a cache's options: formats, sizes, costs and
// limits.

#ifndef KVTIDE_CACHEMGR_INTERNAL_LAYOUT_H_
#define KVTIDE_CACHEMGR_INTERNAL_LAYOUT_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "cachemgr/internal/memory/slab_plan.h"
#include "cachemgr/options.h"
#include "eviction/policy.h"
#include "kernels/attention.h"
#include "kernels/device_table.h"
#include "kernels/format.h"
#include "kernels/formats/nvm.h"
#include "kernels/page.h"
#include "kernels/rope.h"

namespace kvtide::internal {

inline constexpr std::array kRoles = {kernels::Role::kKeys,
                                      kernels::Role::kValues};

// Something for the keys of a window, and the same for its values.
template <typename T>
struct ByRole {
  bool operator==(const ByRole&) const = default;

  T& operator[](kernels::Role role) {
    return role == kernels::Role::kKeys ? keys : values;
  }
  const T& operator[](kernels::Role role) const {
    return role == kernels::Role::kKeys ? keys : values;
  }

  T keys{};
  T values{};
};

// How a window is held on one rung.
struct Storage {
  bool hot() const { return IsHot(formats.keys) && IsHot(formats.values); }
  int kind() const { return kernels::KindOf(formats.keys, formats.values); }
  int total_bytes() const {
    return bytes.keys.codes + bytes.keys.scales + bytes.values.codes +
           bytes.values.scales;
  }

  ByRole<kernels::Format> formats;
  ByRole<kernels::PageBytes> bytes;
};

// A layer that has pages of its own. Inside the manager only those are counted.
struct LayerLayout {
  kernels::Page PageAt(const Storage& storage, kernels::Role role,
                       std::byte* codes, std::byte* scales = nullptr) const {
    const kernels::Format format = storage.formats[role];
    const int64_t dim = spec.dim(role);
    return {codes, scales,
            IsHot(format) ? dim * ElementBytes(HotDType(format)) : 0, format};
  }
  // The part of a page that so many tokens fill.
  kernels::PageBytes UsedBytes(const Storage& storage, kernels::Role role,
                               int tokens) const {
    return kernels::BytesOf(storage.formats[role], spec.Shape(role, 0, tokens));
  }
  const Storage& hot() const { return rungs[eviction::kHot]; }
  // Of a window in every head, on the rung that costs the most.
  int64_t DearestWindows() const {
    return kv_heads * std::max(rung_bytes.front(), rung_bytes.back());
  }

  int kv_heads = 0;
  int group = 0;  // Query heads for each KV head.
  kernels::AttentionSpec spec;
  Storage sinks;        // One page of them.
  int16_t number = 0;   // Among the layers of the options.
  int16_t readers = 1;  // It, and the layers that share it.
  std::vector<Storage> rungs;
  // What a window on each rung is charged: its blocks and its table entry.
  std::vector<int64_t> rung_bytes;
};

// What a layer of the options does.
struct LayerUse {
  int layer = 0;       // Whose pages it attends.
  bool stores = true;  // If not, a later one that shares those pages does.
};

// Immutable, and shared by a cache and its forks.
struct Layout {
  bool hard_budget() const {
    return accounting != eviction::Accounting::kSlots;
  }
  int sink_pages() const {
    return kernels::CeilDiv(geometry.sink_tokens, geometry.window_tokens);
  }

  // With the defaults filled in. The budget may have been changed since.
  CacheOptions options;
  eviction::Geometry geometry;
  eviction::Accounting accounting{};
  std::unique_ptr<const eviction::Policy> new_policy;
  std::vector<std::unique_ptr<const kernels::Rope>> ropes;  // All different.
  kernels::Nvm nvm;
  std::vector<LayerLayout> layers;
  std::vector<LayerUse> uses;
  SlabPlan slabs;

  // The most that a demotion writes, for each byte that it frees.
  double most_written_for_freed = 0;
  // The memory of an empty cache.
  int64_t bookkeeping_bytes = 0;
  // What is charged before any window: that, the sinks, and the slabs' slack.
  int64_t fixed_bytes = 0;
  int64_t hot_window_bytes = 0;  // Of one in every layer and head.
  // The least budget: that, and the recent windows of every layer.
  int64_t minimum_bytes = 0;
};

// What may change while a cache lives.
struct Limits {
  bool operator==(const Limits&) const = default;

  int64_t budget_bytes = 0;
  int64_t backing_bytes = 0;
  // Recoded pages wait in scratch of this size until the pages that they
  // replace have made room. Each batch of them costs a compaction.
  int64_t staging_bytes = 0;
};

// Checks the options, for a pool with extents of the given size.
absl::StatusOr<std::shared_ptr<const Layout>> MakeLayout(CacheOptions options,
                                                         int64_t extent_bytes);

// Whether caches with these would behave alike, however their options were
// written and wherever their backing stores are.
bool MeanTheSame(const Layout& a, const Layout& b);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_LAYOUT_H_
