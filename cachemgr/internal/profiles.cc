#include "cachemgr/internal/profiles.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace kvtide::internal {
namespace {

// Levels are in standard deviations of a rotated row.
constexpr float kMostLevel = 16;

bool IsSound(const HeadWeights& head) {
  const auto in_range = [](float weight) {
    return weight >= 1e-6F && weight <= 1e6F;
  };
  return in_range(head.keys) && in_range(head.values) &&
         in_range(head.deletion);
}

bool HasSoundLookup(const HeadWeights& head) {
  return head.lookup >= 0 && head.lookup <= 1e6F;
}

bool AreSound(const std::vector<float>& levels) {
  return levels.size() == kernels::Nvm().value_levels.size() &&
         std::ranges::all_of(
             levels, [](float l) { return std::fabs(l) <= kMostLevel; }) &&
         std::ranges::is_sorted(levels);
}

template <typename... Parts>
absl::Status ForAnotherModel(const Parts&... how) {
  return absl::FailedPreconditionError(
      absl::StrCat("the profile is for another model: ", how...,
                   "; run kvtide probe or calibrate on this one"));
}

}  // namespace

absl::Status CheckProfile(const CacheOptions& options) {
  if (!options.profile.has_value()) return absl::OkStatus();
  const Profile& profile = *options.profile;
  if (!options.model_id.empty() && options.model_id != profile.model_id) {
    return ForAnotherModel(
        "it is of \"", absl::Utf8SafeCEscape(profile.model_id), "\", not \"",
        absl::Utf8SafeCEscape(options.model_id), "\"");
  }
  std::vector<LayerOptions> layers = options.layers;
  std::erase_if(layers, [](const LayerOptions& layer) {
    return layer.shares_layer.has_value();
  });
  if (profile.layers.size() != layers.size()) {
    return ForAnotherModel("it has ", profile.layers.size(), " layers, not ",
                           layers.size());
  }
  for (size_t l = 0; l < profile.layers.size(); ++l) {
    const auto& [head_dim, heads] = profile.layers[l];
    const LayerOptions& layer = layers[l];
    if (std::ssize(heads) != layer.kv_heads || head_dim != layer.head_dim) {
      return ForAnotherModel("its layer ", l, " has ", heads.size(),
                             " KV heads of size ", head_dim, ", not ",
                             layer.kv_heads, " of ", layer.head_dim);
    }
    if (!std::ranges::all_of(heads, IsSound)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the profile's weights for layer ", l, " must be from 1e-6 to 1e6"));
    }
    if (!std::ranges::all_of(heads, HasSoundLookup)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the profile's lookups for layer ", l, " must be from 0 to 1e6"));
    }
  }
  if (!profile.nvm4_levels.empty() && !AreSound(profile.nvm4_levels)) {
    return absl::InvalidArgumentError(
        "the profile's nvm4_levels must be 16 ascending numbers from -16 to "
        "16");
  }
  return absl::OkStatus();
}

void AddProfile(const CacheOptions& options, eviction::PolicyOptions& policy) {
  if (!options.profile.has_value()) return;
  bool weighs = false;
  for (const LayerProfile& layer : options.profile->layers) {
    auto& weights = policy.weights.emplace_back();
    auto& lookups = policy.lookups.emplace_back();
    for (const HeadWeights& head : layer.heads) {
      weights.push_back({head.keys, head.values, head.deletion});
      lookups.push_back(head.lookup);
      weighs |= head.keys != 1 || head.values != 1 || head.deletion != 1;
    }
  }
  // Weights are charged to the budget, and a probe must not raise its minimum.
  if (!weighs) policy.weights.clear();
}

absl::StatusOr<kernels::Nvm> NvmOf(const CacheOptions& options) {
  kernels::Nvm nvm;
  KVTIDE_ASSIGN_OR_RETURN(nvm.noise, kernels::ParseNvmNoise(options.nvm_noise));
  if (options.profile.has_value())
    std::ranges::copy(options.profile->nvm4_levels, nvm.value_levels.begin());
  return nvm;
}

}  // namespace kvtide::internal
