#include "cachemgr/internal/checks.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "cachemgr/fields.h"
#include "cachemgr/size.h"
#include "kernels/format.h"
#include "kernels/half.h"
#include "kernels/page.h"

namespace kvtide::internal {
namespace {

constexpr int kMaxHeads = 1024;
constexpr int kMaxHotTokens = 1 << 20;
// Within this and kMaxMagnitude, no logit overflows a float.
constexpr float kMaxFactor = 1e6F;

absl::Status CheckFloat(absl::string_view field, float value, float least,
                        float most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      field, " is ", value, ", but must be from ", least, " to ", most));
}

absl::Status CheckFloats(absl::string_view field, std::span<const float> values,
                         float most) {
  for (size_t i = 0; i < values.size(); ++i) {
    KVTIDE_RETURN_IF_ERROR(
        CheckFloat(absl::StrCat(field, "[", i, "]"), values[i], -most, most));
  }
  return absl::OkStatus();
}

absl::Status CheckLayerOptions(const LayerOptions& layer) {
  KVTIDE_RETURN_IF_ERROR(
      CheckRange("query_heads", layer.query_heads, 1, kMaxHeads));
  KVTIDE_RETURN_IF_ERROR(CheckRange("kv_heads", layer.kv_heads, 1, kMaxHeads));
  if (layer.query_heads % layer.kv_heads != 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "query_heads is ", layer.query_heads,
        ", but must be a multiple of kv_heads, which is ", layer.kv_heads));
  }
  KVTIDE_RETURN_IF_ERROR(
      CheckRange("head_dim", layer.head_dim, 1, kernels::kMaxDim));
  KVTIDE_RETURN_IF_ERROR(
      CheckRange("value_dim", layer.value_dim, 1, kernels::kMaxDim));
  KVTIDE_RETURN_IF_ERROR(
      CheckFloat("scale", layer.scale, 1 / kMaxFactor, kMaxFactor));
  if (layer.soft_cap != 0) {
    KVTIDE_RETURN_IF_ERROR(
        CheckFloat("soft_cap", layer.soft_cap, 1 / kMaxFactor, kMaxFactor));
  }
  KVTIDE_RETURN_IF_ERROR(
      CheckRange("sliding_window", layer.sliding_window, 0, kMaxTokens));
  KVTIDE_RETURN_IF_ERROR(
      CheckRange("attention_chunk", layer.attention_chunk, 0, kMaxTokens));
  if (layer.sliding_window > 0 && layer.attention_chunk > 0) {
    return absl::InvalidArgumentError(
        "sliding_window and attention_chunk are both set; a layer takes one");
  }
  if (!layer.sink_logits.empty() &&
      std::ssize(layer.sink_logits) != layer.query_heads) {
    return absl::InvalidArgumentError(
        absl::StrCat("sink_logits has ", layer.sink_logits.size(),
                     " entries, but needs one for each of the ",
                     layer.query_heads, " query heads"));
  }
  KVTIDE_RETURN_IF_ERROR(
      CheckFloats("sink_logits", layer.sink_logits, kMaxMagnitude));
  KVTIDE_RETURN_IF_ERROR(CheckRange("the number of rope_frequencies",
                                    std::ssize(layer.rope_frequencies), 0,
                                    layer.head_dim / 2));
  return CheckFloats("rope_frequencies", layer.rope_frequencies, kMaxFactor);
}

absl::Status CheckSharing(std::span<const LayerOptions> earlier,
                          const LayerOptions& layer) {
  if (!layer.shares_layer.has_value()) return absl::OkStatus();
  const int number = *layer.shares_layer;
  const auto refuse = [&](const auto&... why) {
    return absl::InvalidArgumentError(
        absl::StrCat("shares_layer is ", number, ", but ", why...));
  };
  if (number < 0 || number >= std::ssize(earlier))
    return refuse("must be an earlier layer");
  LayerOptions shared = earlier[number];
  if (shared.shares_layer.has_value())
    return refuse("that layer has no keys of its own; name the one that has");
  shared.shares_layer = number;
  shared.sink_logits = layer.sink_logits;
  absl::Status status;
  ForEachField<LayerOptions>([&](const char* name, auto member) {
    if (shared.*member != layer.*member)
      status.Update(refuse("that layer has another ", name));
  });
  return status;
}

absl::Status CheckDType(absl::string_view field, DType dtype) {
  if (dtype <= DType::kF32) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(field, " must be f16, bf16 or f32"));
}

template <typename Void>
absl::Status CheckView(absl::string_view field, const TokensView<Void>& view,
                       int64_t tokens, int heads, int dim) {
  KVTIDE_RETURN_IF_ERROR(CheckDType(field, view.dtype));
  if (view.tokens != tokens || view.heads != heads || view.dim != dim) {
    return absl::InvalidArgumentError(
        absl::StrCat(field, " has shape [", view.tokens, ", ", view.heads, ", ",
                     view.dim, "], but must be [tokens, heads, dim] = [",
                     tokens, ", ", heads, ", ", dim, "]"));
  }
  if (tokens > 0 && view.data == nullptr) {
    return absl::InvalidArgumentError(absl::StrCat(field, " has no data"));
  }
  return absl::OkStatus();
}

// An empty `f16_remedy` means that the numbers never become f16.
absl::Status CheckMagnitude(absl::string_view field, int layer, float magnitude,
                            absl::string_view f16_remedy) {
  const auto error = [&](const auto&... rest) {
    return absl::InvalidArgumentError(
        absl::StrCat(field, " of layer ", layer, " hold ", rest...));
  };
  if (!std::isfinite(magnitude)) {
    return error(std::isnan(magnitude) ? "NaN" : "infinity",
                 ", but must be finite; look for an overflow in the model");
  }
  if (magnitude > kMaxMagnitude) {
    return error("a magnitude of ", magnitude, ", but the limit is ",
                 kMaxMagnitude);
  }
  if (magnitude > kernels::kMaxF16 && !f16_remedy.empty()) {
    return error("a magnitude of ", magnitude, ", but f16 ends at 65504; ",
                 f16_remedy);
  }
  return absl::OkStatus();
}

// What to do about a number that is too large for f16; empty if `role` is never
// held so.
absl::string_view F16Remedy(const LayerLayout& layer, kernels::Role role) {
  const auto is_f16 = [&](const Storage& rung) {
    return rung.formats[role] == kernels::Format::kF16 ||
           kernels::CodecOf(rung.formats[role]).has_f16_range;
  };
  if (is_f16(layer.rungs.front())) return "set hot_dtype to bf16 or f32";
  return std::any_of(layer.rungs.begin(), layer.rungs.end(), is_f16)
             ? "use bf16 or a tide format in kv_types"
             : "";
}

}  // namespace

absl::Status CheckRange(absl::string_view field, int64_t value, int64_t least,
                        int64_t most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      field, " is ", value, ", but must be from ", least, " to ", most));
}

absl::Status CheckPoolOptions(const PoolOptions& options) {
  KVTIDE_RETURN_IF_ERROR(CheckRange("threads", options.threads, 0, 1024));
  KVTIDE_RETURN_IF_ERROR(
      CheckRange("extent_bytes", options.extent_bytes, 64, 1 << 30));
  KVTIDE_RETURN_IF_ERROR(CheckRange("max_bytes",
                                    options.max_bytes.value_or(kMaxBytes),
                                    options.extent_bytes, kMaxBytes));
  if (options.extent_bytes % 64 != 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "extent_bytes is ", options.extent_bytes, ", not a multiple of 64"));
  }
  return absl::OkStatus();
}

absl::Status CheckCacheOptions(const CacheOptions& options,
                               const eviction::PolicyKind& policy) {
  KVTIDE_RETURN_IF_ERROR(CheckRange("the number of layers",
                                    std::ssize(options.layers), 1, kMaxLayers));
  for (size_t l = 0; l < options.layers.size(); ++l) {
    absl::Status status = CheckLayerOptions(options.layers[l]);
    status.Update(
        CheckSharing(std::span(options.layers).first(l), options.layers[l]));
    if (!status.ok()) {
      return absl::InvalidArgumentError(
          absl::StrCat("layer ", l, ": ", status.message()));
    }
  }
  KVTIDE_RETURN_IF_ERROR(CheckDType("hot_dtype", options.hot_dtype));
  KVTIDE_RETURN_IF_ERROR(
      CheckRange("max_tokens", options.max_tokens, 0, kMaxTokens));
  KVTIDE_RETURN_IF_ERROR(CheckRange(
      "sink_tokens", options.sink_tokens.value_or(0), 0, kMaxHotTokens));
  KVTIDE_RETURN_IF_ERROR(
      CheckRange("recent_tokens", options.recent_tokens, 0, kMaxHotTokens));
  KVTIDE_RETURN_IF_ERROR(
      CheckRange("rewind_tokens", options.rewind_tokens, 0, kMaxTokens));
  if (!options.kv_types.empty() &&
      policy.accounting != eviction::Accounting::kKeepsAll) {
    return absl::InvalidArgumentError(
        absl::StrCat("kv_types is set, but the ", options.policy,
                     " policy chooses its own formats; set policy to fixed"));
  }
  if (options.profile.has_value() && !policy.takes_backing_and_profile) {
    return absl::InvalidArgumentError(
        absl::StrCat("profile is set, but the ", options.policy,
                     " policy takes none; set policy to adaptive or fixed"));
  }
  if (!options.backing.empty() && !policy.takes_backing_and_profile) {
    return absl::InvalidArgumentError(absl::StrCat(
        "backing is set, but the ", options.policy,
        " policy keeps no exact pages; set policy to adaptive or fixed"));
  }
  if (options.backing.empty() && !options.backing_limit.empty()) {
    return absl::InvalidArgumentError(
        "backing_limit is set, but backing is not; set it to \"memory\" or a "
        "directory");
  }
  return absl::OkStatus();
}

LayerOptions WithDefaults(LayerOptions layer) {
  if (layer.value_dim == 0) layer.value_dim = layer.head_dim;
  // A size out of range is refused later.
  if (layer.scale == 0 && std::min(layer.head_dim, layer.value_dim) > 0 &&
      std::max(layer.head_dim, layer.value_dim) <= kernels::kMaxDim) {
    layer.scale = static_cast<float>(1 / std::sqrt(layer.query_dim()));
  }
  return layer;
}

absl::Status CheckModel(const CacheOptions& options,
                        const ExpectedModel& expected) {
  if (expected.model_id && *expected.model_id != options.model_id) {
    return absl::FailedPreconditionError(
        absl::StrCat("the snapshot is of the model \"",
                     absl::Utf8SafeCEscape(options.model_id), "\", not \"",
                     absl::Utf8SafeCEscape(*expected.model_id), "\""));
  }
  if (expected.layers.empty() ||
      std::ranges::equal(expected.layers, options.layers, {}, WithDefaults)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "the snapshot's ", options.layers.size(), " layers are not the model's ",
      expected.layers.size(), " in shape"));
}

absl::Status CheckHead(const Layout& layout, int layer, int kv_head) {
  const std::vector<LayerOptions>& layers = layout.options.layers;
  KVTIDE_RETURN_IF_ERROR(CheckRange("layer", layer, 0, std::ssize(layers) - 1));
  return CheckRange("kv_head", kv_head, 0, layers[layer].kv_heads - 1);
}

absl::Status CheckShapes(const Layout& layout, int layer,
                         const AttendRequest& request) {
  KVTIDE_RETURN_IF_ERROR(CheckHead(layout, layer, 0));
  const LayerOptions& shape = layout.options.layers[layer];
  const int64_t tokens = request.queries.tokens;
  KVTIDE_RETURN_IF_ERROR(
      CheckRange("the number of tokens", tokens, 0, kMaxTokens));
  KVTIDE_RETURN_IF_ERROR(CheckView("queries", request.queries, tokens,
                                   shape.query_heads, shape.query_dim()));
  KVTIDE_RETURN_IF_ERROR(CheckView("keys", request.fresh.keys, tokens,
                                   shape.kv_heads, shape.head_dim));
  KVTIDE_RETURN_IF_ERROR(CheckView("values", request.fresh.values, tokens,
                                   shape.kv_heads, shape.value_dim));
  return CheckView("output", request.output, tokens, shape.query_heads,
                   shape.value_dim);
}

absl::Status CheckMagnitudes(const Layout& layout, int layer,
                             const Magnitudes& magnitudes) {
  if (std::ranges::all_of(magnitudes,
                          [](float most) { return most <= kernels::kMaxF16; }))
    return absl::OkStatus();
  const LayerLayout& formats = layout.layers[layer];
  const auto [queries, keys, values] = magnitudes;
  KVTIDE_RETURN_IF_ERROR(
      CheckMagnitude("queries", formats.number, queries, ""));
  KVTIDE_RETURN_IF_ERROR(CheckMagnitude(
      "keys", formats.number, keys, F16Remedy(formats, kernels::Role::kKeys)));
  return CheckMagnitude("values", formats.number, values,
                        F16Remedy(formats, kernels::Role::kValues));
}

absl::Status CheckValues(const Layout& layout, int layer,
                         const AttendRequest& request,
                         kernels::Backend& backend) {
  return CheckMagnitudes(layout, layer,
                         {backend.Magnitude(request.queries).value_or(0),
                          backend.Magnitude(request.fresh.keys).value_or(0),
                          backend.Magnitude(request.fresh.values).value_or(0)});
}

}  // namespace kvtide::internal
