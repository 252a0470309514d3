#include "cachemgr/internal/snapshot/table.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <map>
#include <string>
#include <utility>
#include <vector>

namespace kvtide::internal {
namespace {

using eviction::Window;

constexpr uint32_t kMostNames = 255;

// A statistic of each window.
struct Column {
  absl::string_view name;
  float (*get)(const Window&);
  void (*set)(Window&, float);
};

template <float Window::*kField>
constexpr Column FloatColumn(absl::string_view name) {
  return {name, [](const Window& w) { return w.*kField; },
          [](Window& w, float value) { w.*kField = value; }};
}

constexpr std::array kColumns = {
    FloatColumn<&Window::mass>("mass"),
    FloatColumn<&Window::far_square>("far_square"),
    FloatColumn<&Window::key_variance>("key_variance"),
    FloatColumn<&Window::value_energy>("value_energy"),
    Column{"demand",
           [](const Window& w) { return static_cast<float>(w.demand); },
           [](Window& w, float value) {
             w.demand = static_cast<uint8_t>(
                 std::fmin(std::fmax(value, 0), eviction::kMostDemand));
           }}};

void WritePolicy(eviction::Policy& policy, SnapshotWriter& writer) {
  std::map<std::string, std::vector<int64_t>> lists;
  const auto add = [&](absl::string_view name, auto number) {
    lists[std::string(name)].push_back(std::bit_cast<int64_t>(number));
  };
  policy.VisitState(add, add);
  writer.Items(lists, [&](const auto& list) {
    writer.Text(list.first);
    writer.Items(list.second, [&](int64_t number) { writer(number); });
  });
}

void ReadPolicy(SnapshotReader& reader, SavedTable& saved) {
  std::vector<std::pair<std::string, std::vector<int64_t>>> lists;
  const auto read_list = [&](auto& list) {
    reader.Text(list.first);
    reader.Items(list.second, [&](int64_t& number) { reader(number); });
  };
  reader.Items(lists, read_list, kMostNames);
  saved.policy = {lists.begin(), lists.end()};
}

// Null for one that is unknown.
std::vector<const Column*> ReadColumns(SnapshotReader& reader) {
  std::vector<const Column*> columns;
  const auto read_column = [&](const Column*& column) {
    std::string name;
    reader.Text(name);
    const auto* known = std::ranges::find(kColumns, name, &Column::name);
    if (known != kColumns.end()) column = known;
  };
  reader.Items(columns, read_column, kMostNames);
  return columns;
}

}  // namespace

void WriteTable(const PageTable& table, eviction::Policy& policy,
                SnapshotWriter& writer) {
  const PageTable::Counts& counts = table.counts();
  writer(counts.peak_bytes, counts.demotions, counts.promotions,
         counts.promoted_bytes);
  writer.Items(table.pins(),
               [&](WindowRange pin) { writer(pin.first, pin.end); });
  writer.Items(kColumns,
               [&](const Column& column) { writer.Text(column.name); });
  for (size_t l = 0; l < table.layers().size(); ++l) {
    const LayerTable& layer = table.layers()[l];
    writer.Items(RungNames(table.layout().layers[l]), [&](const auto& rung) {
      writer.Text(rung.keys);
      writer.Text(rung.values);
    });
    writer(layer.tokens, layer.sealed, layer.slid_windows);
    for (const HeadTable& head : layer.heads) {
      writer.Items(head.windows, [&](const Window& window) {
        writer(window.index, window.rung, window.skipped);
        for (const Column& column : kColumns) writer(column.get(window));
      });
    }
  }
  writer.Items(table.kept_codes(), [&](const auto& entry) {
    const auto& [id, codes] = entry;
    writer(id.layer, id.head, id.index, codes.rung);
  });
  WritePolicy(policy, writer);
}

SavedTable ReadTable(SnapshotReader& reader, const Layout& layout) {
  SavedTable saved;
  reader(saved.counts.peak_bytes, saved.counts.demotions,
         saved.counts.promotions, saved.counts.promoted_bytes);
  ReadPins(reader, saved);
  const std::vector<const Column*> columns = ReadColumns(reader);
  const auto read_window = [&](Window& window) {
    reader(window.index, window.rung, window.skipped);
    for (const Column* column : columns) {
      float value = 0;
      reader(value);
      if (column != nullptr) column->set(window, value);
    }
  };
  const auto read_rung = [&](eviction::Coding& rung) {
    reader.Text(rung.keys);
    reader.Text(rung.values);
  };
  for (const LayerLayout& shape : layout.layers) {
    reader.Items(saved.rungs.emplace_back(), read_rung, kMostNames);
    LayerTable& layer = saved.layers.emplace_back();
    reader(layer.tokens, layer.sealed, layer.slid_windows);
    layer.heads.resize(shape.kv_heads);
    for (HeadTable& head : layer.heads) reader.Items(head.windows, read_window);
  }
  ReadKeptCodes(reader, saved);
  ReadPolicy(reader, saved);
  return saved;
}

}  // namespace kvtide::internal
