#include "cachemgr/internal/layout.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "cachemgr/internal/checks.h"
#include "cachemgr/internal/page_table.h"
#include "cachemgr/internal/profiles.h"
#include "cachemgr/size.h"
#include "kernels/format.h"

namespace kvtide::internal {
namespace {

using kernels::Format;

// What is charged for the objects of a cache, and of each layer, rung and head.
// If one grew, a snapshot of a full cache would lose bits on being loaded.
constexpr int64_t kObjectBytes = 1024;
constexpr int64_t kLayerBytes = 192;
constexpr int64_t kRungBytes = 28;
constexpr int64_t kHeadBytes = 72;
static_assert(sizeof(LayerTable) + sizeof(LayerLayout) + sizeof(LayerUse) <=
                  kLayerBytes &&
              sizeof(Storage) + sizeof(int64_t) <= kRungBytes &&
              sizeof(HeadTable) <= kHeadBytes);

eviction::LayerShape ShapeOf(const LayerOptions& layer) {
  return {layer.query_heads, layer.kv_heads, layer.head_dim, layer.value_dim};
}

Storage StorageOf(const kernels::AttentionSpec& spec, Format keys,
                  Format values, int tokens) {
  const auto bytes = [&](Format format, kernels::Role role) {
    return kernels::BytesOf(format, spec.Shape(role, 0, tokens));
  };
  return {{keys, values},
          {bytes(keys, kernels::Role::kKeys),
           bytes(values, kernels::Role::kValues)}};
}

absl::StatusOr<Format> FormatFor(const std::string& name, int dim, int layer) {
  KVTIDE_ASSIGN_OR_RETURN(const Format format, kernels::FormatNamed(name));
  const int multiple = kernels::CodecOf(format).dim_multiple;
  if (dim % multiple == 0) return format;
  return absl::InvalidArgumentError(
      absl::StrCat("layer ", layer, " has a head size of ", dim, ", but ", name,
                   " needs a multiple of ", multiple,
                   "; give that layer a tide or turbo format"));
}

absl::Status CheckNoiseIsUsed(const Layout& layout) {
  const auto has_nvm = [](const LayerLayout& layer) {
    const auto [keys, values] = layer.rungs.back().formats;
    return FormatName(keys) == "nvm4" || FormatName(values) == "nvm4";
  };
  if (layout.options.nvm_noise.empty() ||
      std::ranges::any_of(layout.layers, has_nvm))
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      "nvm_noise is set, but no layer uses nvm4; set policy to fixed and "
      "kv_types to nvm4");
}

// The layer that is added stores for all that have shared those pages so far.
void AddReader(Layout& layout, int shared) {
  const int layer = layout.uses[shared].layer;
  for (LayerUse& use : layout.uses) use.stores &= use.layer != layer;
  layout.uses.push_back({layer});
  ++layout.layers[layer].readers;
}

absl::Status AddLayers(Layout& layout) {
  const auto [window_tokens, sink_tokens, recent_tokens] = layout.geometry;
  const Format hot = kernels::HotFormat(layout.options.hot_dtype);
  std::map<std::vector<float>, const kernels::Rope*> ropes = {{{}, nullptr}};
  for (const LayerOptions& options : layout.options.layers) {
    if (options.shares_layer.has_value()) {
      AddReader(layout, *options.shares_layer);
      continue;
    }
    if (!ropes.contains(options.rope_frequencies)) {
      layout.ropes.push_back(
          std::make_unique<kernels::Rope>(options.rope_frequencies));
      ropes[options.rope_frequencies] = layout.ropes.back().get();
    }
    LayerLayout layer = {
        .kv_heads = options.kv_heads,
        .group = options.query_heads / options.kv_heads,
        .spec = {.key_dim = options.head_dim,
                 .value_dim = options.value_dim,
                 .scale = options.scale,
                 .soft_cap = options.soft_cap,
                 .sliding_window = options.sliding_window,
                 .attention_chunk = static_cast<int>(options.attention_chunk),
                 .latent = options.latent,
                 .sink_tokens = sink_tokens,
                 .window_tokens = window_tokens,
                 .rope = ropes[options.rope_frequencies],
                 .nvm = &layout.nvm},
        .number = static_cast<int16_t>(layout.uses.size())};
    layer.sinks =
        StorageOf(layer.spec, hot, hot, std::min(sink_tokens, window_tokens));
    layer.rungs.push_back(StorageOf(layer.spec, hot, hot, window_tokens));
    for (const eviction::Coding& coding :
         layout.new_policy->WarmRungs(static_cast<int>(layout.layers.size()))) {
      KVTIDE_ASSIGN_OR_RETURN(
          const Format keys,
          FormatFor(coding.keys, options.head_dim, layer.number));
      KVTIDE_ASSIGN_OR_RETURN(
          const Format values,
          FormatFor(coding.values, options.value_dim, layer.number));
      layer.rungs.push_back(StorageOf(layer.spec, keys, values, window_tokens));
    }
    layout.uses.push_back({static_cast<int>(layout.layers.size())});
    layout.layers.push_back(std::move(layer));
  }
  return absl::OkStatus();
}

absl::Status PlanSlabs(Layout& layout, int64_t extent_bytes) {
  std::vector<int> sizes;
  const auto add = [&](const Storage& storage) {
    for (const kernels::Role role : kRoles) {
      sizes.push_back(storage.bytes[role].codes);
      sizes.push_back(storage.bytes[role].scales);
    }
  };
  for (const LayerLayout& layer : layout.layers) {
    add(layer.sinks);
    std::ranges::for_each(layer.rungs, add);
  }
  const int largest = *std::max_element(sizes.begin(), sizes.end());
  if (largest > extent_bytes) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a page takes ", FormatBytes(largest), ", but the pool's extents are ",
        FormatBytes(extent_bytes), "; raise extent_bytes"));
  }
  layout.slabs = SlabPlan(sizes, extent_bytes);
  return absl::OkStatus();
}

double MostWrittenForFreed(const SlabPlan& slabs, const LayerLayout& layer) {
  double most = 0;
  for (size_t from = 0; from < layer.rungs.size(); ++from) {
    for (size_t to = from + 1; to < layer.rungs.size(); ++to) {
      const int64_t freed = layer.rung_bytes[from] - layer.rung_bytes[to];
      if (freed <= 0) continue;
      double written = 0;
      for (const kernels::Role role : kRoles) {
        if (layer.rungs[from].formats[role] != layer.rungs[to].formats[role])
          written += slabs.Cost(layer.rungs[to].bytes[role]);
      }
      most = std::max(most, written / static_cast<double>(freed));
    }
  }
  return most;
}

void PriceLayers(Layout& layout) {
  const auto cost = [&](const Storage& storage) {
    return layout.slabs.Cost(storage.bytes.keys) +
           layout.slabs.Cost(storage.bytes.values);
  };
  layout.bookkeeping_bytes = kObjectBytes + layout.new_policy->state_bytes() +
                             layout.slabs.BookkeepingBytes();
  for (const auto& rope : layout.ropes)
    layout.bookkeeping_bytes += rope->bytes();
  int64_t sink_bytes = 0;
  int64_t dense_token_bytes = 0;
  for (LayerLayout& layer : layout.layers) {
    for (const Storage& rung : layer.rungs) {
      layer.rung_bytes.push_back(cost(rung) + kEntryBytes);
    }
    layout.most_written_for_freed =
        std::max(layout.most_written_for_freed,
                 MostWrittenForFreed(layout.slabs, layer));
    const int64_t sink_pages = int64_t{layer.kv_heads} * layout.sink_pages();
    layout.bookkeeping_bytes += static_cast<int64_t>(
        layer.readers * kLayerBytes + layer.rungs.size() * kRungBytes +
        layer.kv_heads * kHeadBytes + sink_pages * sizeof(WindowBlocks));
    sink_bytes += sink_pages * cost(layer.sinks);
    layout.hot_window_bytes +=
        layer.kv_heads * layer.rung_bytes[eviction::kHot];
    dense_token_bytes +=
        eviction::DenseTokenBytes(ShapeOf(layout.options.layers[layer.number]));
  }
  layout.fixed_bytes =
      layout.bookkeeping_bytes + sink_bytes + layout.slabs.SlackBytes();
  const eviction::Geometry& geometry = layout.geometry;
  layout.minimum_bytes =
      layout.hard_budget()
          ? layout.fixed_bytes +
                (geometry.RecentWindows() + 1) * layout.hot_window_bytes
          : (geometry.sink_tokens + geometry.recent_tokens) * dense_token_bytes;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Layout>> MakeLayout(CacheOptions options,
                                                         int64_t extent_bytes) {
  KVTIDE_ASSIGN_OR_RETURN(const eviction::PolicyKind* kind,
                          eviction::PolicyNamed(options.policy));
  options.sink_tokens = options.sink_tokens.value_or(kind->default_sink_tokens);
  for (LayerOptions& layer : options.layers) layer = WithDefaults(layer);
  KVTIDE_RETURN_IF_ERROR(CheckCacheOptions(options, *kind));

  KVTIDE_RETURN_IF_ERROR(CheckProfile(options));
  if (kind->accounting == eviction::Accounting::kKeepsAll &&
      options.kv_types.empty() && options.profile.has_value()) {
    options.kv_types = options.profile->kv_types;
  }

  auto layout = std::make_shared<Layout>();
  KVTIDE_ASSIGN_OR_RETURN(layout->nvm, NvmOf(options));
  layout->geometry = {kind->window_tokens, *options.sink_tokens,
                      options.recent_tokens};
  layout->accounting = kind->accounting;
  eviction::PolicyOptions policy = {.geometry = layout->geometry,
                                    .kv_types = options.kv_types};
  AddProfile(options, policy);
  for (const LayerOptions& layer : options.layers) {
    if (layer.shares_layer.has_value()) continue;
    if (layer.latent) policy.latent_layers.push_back(std::ssize(policy.layers));
    policy.layers.push_back(ShapeOf(layer));
  }
  KVTIDE_ASSIGN_OR_RETURN(layout->new_policy, kind->make(policy));
  layout->options = std::move(options);
  KVTIDE_RETURN_IF_ERROR(AddLayers(*layout));
  KVTIDE_RETURN_IF_ERROR(CheckNoiseIsUsed(*layout));
  KVTIDE_RETURN_IF_ERROR(PlanSlabs(*layout, extent_bytes));
  PriceLayers(*layout);
  return layout;
}

bool MeanTheSame(const Layout& a, const Layout& b) {
  const auto meaning = [](const Layout& layout) {
    const CacheOptions& o = layout.options;
    std::vector<ByRole<Format>> formats;
    for (const LayerLayout& layer : layout.layers) {
      for (const Storage& rung : layer.rungs) formats.push_back(rung.formats);
    }
    return std::tuple(
        o.layers, o.policy, o.sink_tokens, o.recent_tokens, o.rewind_tokens,
        o.backing.empty(), formats, layout.nvm,
        o.profile ? o.profile->layers : std::vector<LayerProfile>());
  };
  return meaning(a) == meaning(b);
}

}  // namespace kvtide::internal
