#include "sidecar/messages.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>

#include "base/status_macros.h"
#include "cachemgr/fields.h"
#include "sidecar/limits.h"

namespace kvtide::server {
namespace {

constexpr char kDiskBacking[] = "disk";

absl::StatusOr<std::string> BackingFor(const std::string& asked,
                                       const std::string& directory) {
  if (asked.empty() || asked == kMemoryBacking) return asked;
  if (asked != kDiskBacking) {
    return absl::InvalidArgumentError(
        "on a sidecar, backing must be \"memory\" or \"disk\": the server "
        "chooses the directory");
  }
  if (!directory.empty()) return directory;
  return absl::FailedPreconditionError(
      "backing is \"disk\", but the server has no directory; start it with "
      "--backing, or use \"memory\"");
}

Profile ProfileFrom(const v1::Profile& message) {
  Profile profile = {.model_id = message.model_id(),
                     .kv_types = message.kv_types(),
                     .nvm4_levels = {message.nvm4_levels().begin(),
                                     message.nvm4_levels().end()}};
  for (const v1::Profile::Layer& layer : message.layers()) {
    profile.layers.push_back({.head_dim = layer.head_dim()});
    for (const v1::Profile::Head& head : layer.heads()) {
      profile.layers.back().heads.push_back(
          {head.keys(), head.values(), head.deletion(), head.lookup()});
    }
  }
  return profile;
}

}  // namespace

absl::StatusOr<std::vector<LayerOptions>> FromMessage(
    const google::protobuf::RepeatedPtrField<v1::LayerOptions>& layers) {
  KVTIDE_RETURN_IF_ERROR(
      CheckAtMost("the number of layers", layers.size(), kMaxLayers));
  std::vector<LayerOptions> result;
  for (const v1::LayerOptions& l : layers) {
    result.push_back(
        {l.query_heads(),
         l.kv_heads(),
         l.head_dim(),
         l.value_dim(),
         l.scale(),
         l.soft_cap(),
         l.sliding_window(),
         {l.sink_logits().begin(), l.sink_logits().end()},
         {l.rope_frequencies().begin(), l.rope_frequencies().end()},
         l.attention_chunk(),
         l.latent()});
    if (l.has_shares_layer()) result.back().shares_layer = l.shares_layer();
  }
  return result;
}

absl::StatusOr<CacheOptions> FromMessage(const v1::CacheOptions& message,
                                         const std::string& directory) {
  CacheOptions options = {.budget = message.budget(),
                          .max_tokens = message.max_tokens(),
                          .kv_types = message.kv_types(),
                          .model_id = message.model_id(),
                          .backing_limit = message.backing_limit(),
                          .nvm_noise = message.nvm_noise(),
                          .rewind_tokens = message.rewind_tokens()};
  if (message.has_profile()) options.profile = ProfileFrom(message.profile());
  KVTIDE_ASSIGN_OR_RETURN(options.backing,
                          BackingFor(message.backing(), directory));
  KVTIDE_ASSIGN_OR_RETURN(options.layers, FromMessage(message.layers()));
  if (!message.policy().empty()) options.policy = message.policy();
  if (!message.hot_dtype().empty()) {
    KVTIDE_ASSIGN_OR_RETURN(
        options.hot_dtype,
        DTypeNamed("hot_dtype", message.hot_dtype().substr(0, 32)));
  }
  if (message.has_sink_tokens()) options.sink_tokens = message.sink_tokens();
  if (message.has_recent_tokens())
    options.recent_tokens = message.recent_tokens();
  KVTIDE_RETURN_IF_ERROR(CheckWithinLimits(options));
  return options;
}

absl::Status CheckWithinLimits(const CacheOptions& options) {
  int64_t heads = 0;
  for (const LayerOptions& layer : options.layers) {
    heads += std::max(0, layer.kv_heads);
  }
  KVTIDE_RETURN_IF_ERROR(
      CheckAtMost("the sum of kv_heads over the layers", heads, kMaxKvHeads));
  return CheckAtMost(
      "the size of the options' texts",
      std::ssize(options.budget) + std::ssize(options.policy) +
          std::ssize(options.kv_types) + std::ssize(options.model_id) +
          std::ssize(options.backing_limit) + std::ssize(options.nvm_noise) +
          (options.profile ? std::ssize(options.profile->model_id) +
                                 std::ssize(options.profile->kv_types)
                           : 0),
      kMaxTextBytes);
}

void ToMessage(const CacheOptions& options, v1::CacheOptions& message) {
  for (const LayerOptions& layer : options.layers) {
    v1::LayerOptions& l = *message.add_layers();
    l.set_query_heads(layer.query_heads);
    l.set_kv_heads(layer.kv_heads);
    l.set_head_dim(layer.head_dim);
    l.set_value_dim(layer.value_dim);
    l.set_scale(layer.scale);
    l.set_soft_cap(layer.soft_cap);
    l.set_sliding_window(layer.sliding_window);
    for (const float x : layer.sink_logits) l.add_sink_logits(x);
    for (const float x : layer.rope_frequencies) l.add_rope_frequencies(x);
    l.set_attention_chunk(layer.attention_chunk);
    l.set_latent(layer.latent);
    if (const auto shared = layer.shares_layer) l.set_shares_layer(*shared);
  }
  message.set_budget(options.budget);
  message.set_max_tokens(options.max_tokens);
  message.set_policy(options.policy);
  message.set_hot_dtype(DTypeName(options.hot_dtype));
  message.set_sink_tokens(options.sink_tokens.value_or(0));
  message.set_recent_tokens(options.recent_tokens);
  message.set_kv_types(options.kv_types);
  message.set_model_id(options.model_id);
  message.set_backing(IsOnDisk(options) ? kDiskBacking : options.backing);
  message.set_backing_limit(options.backing_limit);
  message.set_nvm_noise(options.nvm_noise);
  message.set_rewind_tokens(options.rewind_tokens);
}

void ToMessage(const CacheStats& stats, v1::Stats& message) {
  ForEachField<CacheStats>([&](const char* name, auto member) {
    v1::Stats::GetReflection()->SetInt64(
        &message, v1::Stats::GetDescriptor()->FindFieldByName(name),
        stats.*member);
  });
}

void ToMessage(const KeptRows& rows, v1::KeptRows& message) {
  for (const int64_t position : rows.positions) message.add_positions(position);
  const auto copy = [](std::span<const float> floats, std::string* bytes) {
    bytes->assign(reinterpret_cast<const char*>(floats.data()),
                  floats.size_bytes());
  };
  copy(rows.keys, message.mutable_keys());
  copy(rows.values, message.mutable_values());
}

void ToMessage(const std::vector<TierSpan>& spans, v1::TierSpans& message) {
  constexpr const char* kTiers[] = {"hot", "warm", "cold"};
  for (const TierSpan& span : spans) {
    v1::TierSpans::Span& s = *message.add_spans();
    s.set_start(span.start);
    s.set_end(span.end);
    s.set_tier(kTiers[static_cast<int>(span.tier)]);
    s.set_key_type(span.key_type);
    s.set_value_type(span.value_type);
    s.set_score(span.score);
    s.set_bytes(span.bytes);
    s.set_backed(span.backed);
    s.set_recalls(span.recalls);
  }
}

}  // namespace kvtide::server
