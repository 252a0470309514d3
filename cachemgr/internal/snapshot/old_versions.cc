#include "cachemgr/internal/snapshot/old_versions.h"

#include <algorithm>
#include <string>
#include <vector>

#include "cachemgr/internal/checks.h"

namespace kvtide::internal {
namespace {

void ReadFloats(SnapshotReader& reader, std::vector<float>& numbers) {
  reader.Items(numbers, [&](float& number) { reader(number); });
}

bool ReadFlag(SnapshotReader& reader) {
  uint8_t flag = 0;
  reader(flag);
  return flag != 0;
}

Profile ReadProfile(SnapshotReader& reader) {
  Profile profile;
  reader.Text(profile.model_id);
  const auto read_layer = [&](LayerProfile& layer) {
    reader(layer.head_dim);
    reader.Items(layer.heads,
                 [&](HeadWeights& h) { reader(h.keys, h.values, h.deletion); });
  };
  reader.Items(profile.layers, read_layer, kMaxLayers);
  reader.Text(profile.kv_types);
  ReadFloats(reader, profile.nvm4_levels);
  return profile;
}

// The other policies had at most one warm rung, which their options give.
std::vector<eviction::Coding> RungsOf(const Layout& layout, int layer) {
  std::vector<eviction::Coding> rungs = RungNames(layout.layers[layer]);
  if (layout.options.policy != "adaptive") return rungs;
  return {rungs.front(),      {"tide8", "tide8"}, {"tide8", "tide4"},
          {"tide4", "tide4"}, {"tide4", "tide2"}, {"tide2", "tide2"}};
}

void ReadPolicy(SnapshotReader& reader, const Layout& layout,
                SavedTable& saved) {
  const auto read = [&](const char* name, int count = 1) {
    for (int i = 0; i < count; ++i) reader(saved.policy[name].emplace_back());
  };
  const std::string& policy = layout.options.policy;
  for (const LayerLayout& layer : layout.layers) {
    if (policy == "qevict" || policy == "evict") read("tokens_since_routing");
    if (policy != "adaptive") continue;
    read("value_energy");
    read("filled_windows");
    for (int h = 0; h < layer.kv_heads; ++h) {
      read("square_by_age", 16);
      read("pairs_by_age", 16);
      read("query_energy");
      read("queries");
    }
  }
}

}  // namespace

SnapshotHeader ReadOldHeader(SnapshotReader& reader) {
  SnapshotHeader header;
  CacheOptions& options = header.options;
  reader.Text(options.model_id);
  const auto read_layer = [&](LayerOptions& layer) {
    reader(layer.query_heads, layer.kv_heads, layer.head_dim, layer.value_dim,
           layer.scale, layer.soft_cap, layer.sliding_window);
    ReadFloats(reader, layer.sink_logits);
    ReadFloats(reader, layer.rope_frequencies);
  };
  reader.Items(options.layers, read_layer, kMaxLayers);
  reader.Text(options.budget);
  reader.Text(options.policy);
  reader.Text(options.kv_types);
  uint8_t hot_dtype = 0;
  reader(options.max_tokens, hot_dtype, options.sink_tokens.emplace(),
         options.recent_tokens);
  options.hot_dtype = static_cast<DType>(hot_dtype);
  reader.Text(header.note);
  if (reader.version() == 1) return header;
  if (ReadFlag(reader)) options.backing = kMemoryBacking;
  reader.Text(options.backing_limit);
  reader.Text(options.nvm_noise);
  if (ReadFlag(reader)) options.profile = ReadProfile(reader);
  return header;
}

SavedTable ReadOldTable(SnapshotReader& reader, const Layout& layout) {
  SavedTable saved;
  reader(saved.counts.peak_bytes, saved.counts.demotions,
         saved.counts.promotions, saved.counts.promoted_bytes);
  ReadPins(reader, saved);
  for (int l = 0; l < std::ssize(layout.layers); ++l) {
    saved.rungs.push_back(RungsOf(layout, l));
    LayerTable& layer = saved.layers.emplace_back();
    reader(layer.tokens, layer.sealed);
    layer.slid_windows =
        layout.geometry.FullWindows(layout.layers[l].spec.FirstVisible(
            std::clamp<int64_t>(layer.sealed, 0, kMaxTokens)));
    layer.heads.resize(layout.layers[l].kv_heads);
    for (HeadTable& head : layer.heads) {
      reader.Items(head.windows, [&](eviction::Window& w) {
        reader(w.index, w.rung, w.mass, w.far_square, w.key_variance,
               w.value_energy);
        if (!layout.options.backing.empty()) reader(w.demand);
      });
    }
  }
  ReadKeptCodes(reader, saved);
  ReadPolicy(reader, layout, saved);
  return saved;
}

}  // namespace kvtide::internal
