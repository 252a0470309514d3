#include "cachemgr/setup.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "cachemgr/cache.h"
#include "cachemgr/internal/checks.h"
#include "eviction/policy.h"
#include "kernels/formats/nvm.h"

namespace kvtide {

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
