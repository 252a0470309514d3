#include "cachemgr/setup.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "cachemgr/cache.h"
#include "cachemgr/internal/cache_state.h"
#include "cachemgr/internal/checks.h"
#include "eviction/policy.h"
#include "kernels/formats/nvm.h"

namespace kvtide {
namespace {

using internal::CacheState;
using internal::Sequence;

// Of a window in every head, with the codes that it keeps if it was promoted.
int64_t HotBytes(const Sequence& sequence, int layer) {
  const internal::LayerLayout& costs = sequence.layout->layers[layer];
  const int64_t kept =
      sequence.policy->SlotsOf(layer).warm == 0
          ? 0
          : costs.rung_bytes.back() + internal::kKeptEntryBytes;
  return costs.kv_heads * (costs.rung_bytes[eviction::kHot] + kept);
}

}  // namespace

std::vector<std::string> PolicyNames() {
  std::vector<std::string> names;
  for (const eviction::PolicyKind& kind : eviction::PolicyKinds()) {
    names.emplace_back(kind.name);
  }
  return names;
}

PolicyTraits TraitsOf(absl::string_view policy) {
  const auto kind = eviction::PolicyNamed(policy);
  if (!kind.ok()) return {};
  return {(*kind)->accounting != eviction::Accounting::kSlots,
          (*kind)->accounting == eviction::Accounting::kKeepsAll,
          (*kind)->takes_backing_and_profile};
}

absl::Status CheckWithoutModel(CacheOptions options, const Pool& pool) {
  // As many layers as kv_types can list, of a size that all formats and devices
  // take.
  options.layers.assign(kMaxLayers,
                        {.query_heads = 1, .kv_heads = 1, .head_dim = 64});
  options.max_tokens = 1;
  if (options.profile.has_value()) {
    options.profile =
        Profile{.model_id = options.model_id,
                .layers = std::vector(
                    kMaxLayers, LayerProfile{64, std::vector<HeadWeights>(1)}),
                .kv_types = options.profile->kv_types};
  }
  absl::Status status = Cache::Create(options, pool).status();
  if (!absl::IsOutOfRange(status)) return status;
  // Only the model can tell whether the budget is too small.
  options.budget = "1TiB";
  return Cache::Create(options, pool).status();
}

absl::Status CheckUsable(const Cache& cache) {
  return CacheState::Of(cache).Use(
      [](Sequence& /*sequence*/) { return absl::OkStatus(); });
}

int64_t MostBytesUnpinned(const Cache& cache) {
  const auto most = [](Sequence& sequence) -> absl::StatusOr<int64_t> {
    const internal::Layout& layout = *sequence.layout;
    if (layout.hard_budget()) return sequence.limits.budget_bytes;
    int64_t bytes = layout.fixed_bytes;
    for (int l = 0; l < std::ssize(layout.layers); ++l) {
      const auto [hot, warm] = sequence.policy->SlotsOf(l);
      const internal::LayerLayout& layer = layout.layers[l];
      // One window is being filled, and one may be waiting for a routing.
      bytes +=
          (hot + layout.geometry.RecentWindows() + 2) * HotBytes(sequence, l) +
          warm * layer.kv_heads * layer.rung_bytes.back();
    }
    return bytes;
  };
  return CacheState::Of(cache).Use(most).value_or(0);
}

int64_t MostBytesPinned(const Cache& cache, int64_t more_tokens) {
  const auto most = [&](Sequence& sequence) -> absl::StatusOr<int64_t> {
    const internal::Layout& layout = *sequence.layout;
    if (layout.hard_budget()) return 0;
    const internal::Pins pins = sequence.table.pins();
    // A pin of more than the budget is refused.
    const int64_t more = std::min(
        more_tokens <= 0 ? 0 : more_tokens / layout.geometry.window_tokens + 2,
        sequence.limits.budget_bytes / layout.hot_window_bytes);
    const int64_t windows = internal::CountPinned(pins, {0, INT32_MAX}) + more;
    int64_t bytes = windows * int64_t{sizeof(internal::WindowRange)};
    for (int l = 0; l < std::ssize(layout.layers); ++l)
      bytes += windows * HotBytes(sequence, l);
    return bytes;
  };
  return CacheState::Of(cache).Use(most).value_or(0);
}

std::string WarningAbout(const CacheOptions& options) {
  const int64_t entries = std::ranges::count(options.kv_types, ',') + 1;
  const int64_t layers =
      std::ranges::count_if(options.layers, [](const LayerOptions& layer) {
        return !layer.shares_layer.has_value();
      });
  if (entries == 1 || entries >= layers) return "";
  return absl::StrCat("kv_types has ", entries, " entries for ", layers,
                      " layers, so the last covers the rest");
}

absl::StatusOr<std::vector<float>> FitNvm4Levels(std::span<const float> values,
                                                 int dim) {
  KVTIDE_RETURN_IF_ERROR(
      internal::CheckRange("value_dim", dim, 1, kernels::kMaxDim));
  const auto levels = kernels::FitValueLevels(values, dim);
  return std::vector<float>(levels.begin(), levels.end());
}

}  // namespace kvtide
