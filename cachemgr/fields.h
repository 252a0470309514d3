// Internal: the fields of the public structs, by name. Snapshots, the Python
// bindings and the sidecar's messages all go by these tables, so a new option
// or statistic is a row here. A name never changes once it is released.

#ifndef KVTIDE_CACHEMGR_FIELDS_H_
#define KVTIDE_CACHEMGR_FIELDS_H_

#include <tuple>
#include <utility>

#include "cachemgr/options.h"
#include "cachemgr/profile.h"
#include "cachemgr/stats.h"

namespace kvtide {

template <typename Struct>
inline constexpr auto kFields = nullptr;

template <>
inline constexpr auto kFields<LayerOptions> =
    std::tuple{std::pair("query_heads", &LayerOptions::query_heads),
               std::pair("kv_heads", &LayerOptions::kv_heads),
               std::pair("head_dim", &LayerOptions::head_dim),
               std::pair("value_dim", &LayerOptions::value_dim),
               std::pair("scale", &LayerOptions::scale),
               std::pair("soft_cap", &LayerOptions::soft_cap),
               std::pair("sliding_window", &LayerOptions::sliding_window),
               std::pair("sink_logits", &LayerOptions::sink_logits),
               std::pair("rope_frequencies", &LayerOptions::rope_frequencies),
               std::pair("attention_chunk", &LayerOptions::attention_chunk),
               std::pair("latent", &LayerOptions::latent),
               std::pair("shares_layer", &LayerOptions::shares_layer)};

template <>
inline constexpr auto kFields<CacheOptions> =
    std::tuple{std::pair("layers", &CacheOptions::layers),
               std::pair("budget", &CacheOptions::budget),
               std::pair("max_tokens", &CacheOptions::max_tokens),
               std::pair("policy", &CacheOptions::policy),
               std::pair("hot_dtype", &CacheOptions::hot_dtype),
               std::pair("sink_tokens", &CacheOptions::sink_tokens),
               std::pair("recent_tokens", &CacheOptions::recent_tokens),
               std::pair("kv_types", &CacheOptions::kv_types),
               std::pair("model_id", &CacheOptions::model_id),
               std::pair("backing", &CacheOptions::backing),
               std::pair("backing_limit", &CacheOptions::backing_limit),
               std::pair("profile", &CacheOptions::profile),
               std::pair("nvm_noise", &CacheOptions::nvm_noise),
               std::pair("rewind_tokens", &CacheOptions::rewind_tokens)};

template <>
inline constexpr auto kFields<Profile> =
    std::tuple{std::pair("model_id", &Profile::model_id),
               std::pair("layers", &Profile::layers),
               std::pair("kv_types", &Profile::kv_types),
               std::pair("nvm4_levels", &Profile::nvm4_levels)};

template <>
inline constexpr auto kFields<LayerProfile> =
    std::tuple{std::pair("head_dim", &LayerProfile::head_dim),
               std::pair("heads", &LayerProfile::heads)};

template <>
inline constexpr auto kFields<HeadWeights> =
    std::tuple{std::pair("keys", &HeadWeights::keys),
               std::pair("values", &HeadWeights::values),
               std::pair("deletion", &HeadWeights::deletion),
               std::pair("lookup", &HeadWeights::lookup)};

template <>
inline constexpr auto kFields<CacheStats> = std::tuple{
    std::pair("tokens_seen", &CacheStats::tokens_seen),
    std::pair("sealed_tokens", &CacheStats::sealed_tokens),
    std::pair("budget_bytes", &CacheStats::budget_bytes),
    std::pair("used_bytes", &CacheStats::used_bytes),
    std::pair("peak_bytes", &CacheStats::peak_bytes),
    std::pair("hot_bytes", &CacheStats::hot_bytes),
    std::pair("warm_bytes", &CacheStats::warm_bytes),
    std::pair("overhead_bytes", &CacheStats::overhead_bytes),
    std::pair("scratch_bytes", &CacheStats::scratch_bytes),
    std::pair("hot_windows", &CacheStats::hot_windows),
    std::pair("warm_windows", &CacheStats::warm_windows),
    std::pair("cold_windows", &CacheStats::cold_windows),
    std::pair("demotions", &CacheStats::demotions),
    std::pair("promotions", &CacheStats::promotions),
    std::pair("promoted_bytes", &CacheStats::promoted_bytes),
    std::pair("backing_bytes", &CacheStats::backing_bytes),
    std::pair("backing_limit_bytes", &CacheStats::backing_limit_bytes),
    std::pair("recalls", &CacheStats::recalls),
    std::pair("backing_read_bytes", &CacheStats::backing_read_bytes),
    std::pair("backing_faults", &CacheStats::backing_faults),
    std::pair("whole_tokens", &CacheStats::whole_tokens),
    std::pair("indexed_windows", &CacheStats::indexed_windows),
    std::pair("index_bytes", &CacheStats::index_bytes),
    std::pair("index_limit_bytes", &CacheStats::index_limit_bytes),
    std::pair("lossless_tokens", &CacheStats::lossless_tokens)};

// Calls `visit(name, pointer to member)` for each field, in order.
template <typename Struct, typename Visit>
void ForEachField(Visit visit) {
  std::apply([&](auto... field) { (visit(field.first, field.second), ...); },
             kFields<Struct>);
}

}  // namespace kvtide

#endif  // KVTIDE_CACHEMGR_FIELDS_H_
