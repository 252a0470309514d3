// Everything that follows from a cache's options: formats, sizes and costs.

#ifndef KVTIDE_CACHEMGR_INTERNAL_LAYOUT_H_
#define KVTIDE_CACHEMGR_INTERNAL_LAYOUT_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "cachemgr/internal/arena.h"
#include "cachemgr/options.h"
#include "eviction/policy.h"
#include "kernels/attention.h"
#include "kernels/formats/nvm.h"
#include "kernels/page.h"
#include "kernels/rope.h"

namespace kvtide::internal {

inline constexpr std::array kRoles = {kernels::Role::kKeys,
                                      kernels::Role::kValues};

// A window is up to four blocks: key codes, key scales, value codes and value
// scales.
inline constexpr int kParts = 4;
constexpr int CodesPart(kernels::Role role) {
  return 2 * static_cast<int>(role);
}
constexpr int ScalesPart(kernels::Role role) { return CodesPart(role) + 1; }

// How a window is held on one rung.
struct Storage {
  kernels::Format format(kernels::Role role) const {
    return formats[static_cast<int>(role)];
  }
  bool hot() const {
    return kernels::IsHot(formats[0]) && kernels::IsHot(formats[1]);
  }
  int total_bytes() const { return bytes[0] + bytes[1] + bytes[2] + bytes[3]; }

  std::array<kernels::Format, 2> formats{};  // By role.
  std::array<int, kParts> bytes{};
};

using PartAddresses = std::array<std::byte*, kParts>;

struct LayerLayout {
  kernels::WindowView View(const Storage& storage, const PartAddresses& parts,
                           int64_t position, int tokens) const {
    const auto page = [&](kernels::Role role, int64_t dim) {
      const kernels::Format format = storage.format(role);
      return kernels::Page{
          parts[CodesPart(role)], parts[ScalesPart(role)],
          IsHot(format) ? dim * ElementBytes(HotDType(format)) : 0, format};
    };
    return {page(kernels::Role::kKeys, spec.key_dim),
            page(kernels::Role::kValues, spec.value_dim), position, tokens};
  }

  int kv_heads = 0;
  int group = 0;  // Query heads for each KV head.
  kernels::AttentionSpec spec;
  Storage sinks;  // One page of them.
  std::vector<Storage> rungs;
  // What a window on each rung is charged: its blocks and its table entry.
  std::vector<int64_t> rung_bytes;
};

// Immutable, and shared by a cache and its forks.
struct Layout {
  bool hard_budget() const {
    return accounting != eviction::Accounting::kSlots;
  }
  int sink_pages() const {
    return kernels::CeilDiv(geometry.sink_tokens, geometry.window_tokens);
  }

  CacheOptions options;  // With the defaults filled in.
  eviction::Geometry geometry;
  eviction::Accounting accounting{};
  std::unique_ptr<const eviction::Policy> new_policy;
  std::vector<std::unique_ptr<const kernels::Rope>> ropes;  // All different.
  kernels::Nvm nvm;
  std::vector<LayerLayout> layers;
  SlabPlan slabs;

  int64_t budget_bytes = 0;
  int64_t backing_limit_bytes = 0;
  // The memory of an empty cache.
  int64_t bookkeeping_bytes = 0;
  // What is charged before any window: that, the sinks, and the slabs' slack.
  int64_t fixed_bytes = 0;
  // The least budget: that, and the recent windows of every layer.
  int64_t minimum_bytes = 0;
};

// Checks the options, for a pool with extents of the given size.
absl::StatusOr<std::shared_ptr<const Layout>> MakeLayout(CacheOptions options,
                                                         int64_t extent_bytes);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_LAYOUT_H_
