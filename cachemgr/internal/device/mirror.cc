#include "cachemgr/internal/device/mirror.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"

namespace kvtide::internal {
namespace {

using eviction::kHot;
using kernels::CeilDiv;
using kernels::Format;
using kernels::kSegmentEntries;
using kernels::TableEntry;

constexpr int kMostEntries = kernels::kMostSegments * kSegmentEntries;

std::optional<Format> PlainFormat(const LayerLayout& layer) {
  std::set<Format> formats;
  for (const Storage& rung : layer.rungs) {
    if (rung.kind() == kernels::kPlainKind)
      formats.insert({rung.formats.keys, rung.formats.values});
  }
  return formats.size() == 1 ? std::optional(*formats.begin()) : std::nullopt;
}

}  // namespace

Mirror::Mirror(Sequence& sequence) : sequence_(sequence), segments_(sequence) {
  for (const LayerLayout& layer : sequence.layout->layers) {
    layers_.push_back({.plain_format = PlainFormat(layer)});
    lists_.resize(std::max<size_t>(lists_.size(), layer.kv_heads));
  }
}

bool Mirror::ListsAll(int layer, int64_t tokens) const {
  return !layers_[layer].tables.empty() &&
         !sequence_.table.journal(layer).all &&
         !sequence_.table.MayBegin(layer, tokens);
}

int Mirror::EntriesAt(int layer, int head, int64_t tokens) const {
  const PageTable& table = sequence_.table;
  const WindowRange begun = table.Begun(layer, head, tokens);
  return sequence_.layout->sink_pages() +
         static_cast<int>(table.head(layer, head).windows.size()) + begun.end -
         begun.first;
}

absl::Status Mirror::Reserve(int layer, int64_t tokens) {
  if (ListsAll(layer, tokens)) return absl::OkStatus();
  const Layer& copy = layers_[layer];
  int64_t lacking = 0;
  for (int h = 0; h < sequence_.layout->layers[layer].kv_heads; ++h) {
    const int entries = EntriesAt(layer, h, tokens);
    if (entries > kMostEntries) {
      return absl::ResourceExhaustedError(
          absl::StrCat("a KV head would have ", entries,
                       " windows, but on a GPU it can have ", kMostEntries,
                       "; lower the budget, or give fewer tokens at once"));
    }
    const int64_t held =
        copy.tables.empty() ? -1 : std::ssize(copy.segments[h]);
    lacking += std::max<int64_t>(0, CeilDiv(entries, kSegmentEntries) - held);
  }
  return segments_.Reserve(lacking, tokens);
}

TableEntry Mirror::EntryOf(int layer, const Journal::Change& window) const {
  TableEntry entry = {.position = window.position};
  if (window.rung == eviction::kCold) return entry;
  const eviction::Geometry& geometry = sequence_.layout->geometry;
  const int32_t index = geometry.FullWindows(window.position);
  const int64_t end = window.position < geometry.sink_tokens
                          ? std::min(geometry.sink_tokens,
                                     window.position + geometry.window_tokens)
                          : geometry.Start(index + 1);
  entry.tokens = static_cast<uint8_t>(end - window.position);
  const Storage& storage = sequence_.layout->layers[layer].rungs[window.rung];
  const PageMemory& memory = *sequence_.memory;
  entry.key_format = storage.formats.keys;
  entry.value_format = storage.formats.values;
  entry.key_codes = memory.Address(window.blocks.keys.codes);
  entry.key_scales = memory.Address(window.blocks.keys.scales);
  entry.value_codes = memory.Address(window.blocks.values.codes);
  entry.value_scales = memory.Address(window.blocks.values.scales);
  if (window.rung == kHot) return entry;
  if (const auto* exact = sequence_.exact.Find({layer, window.head, index});
      exact != nullptr && !exact->record->lost()) {
    entry.exact = sequence_.exact.store()->Address(*exact->record);
    entry.recall_share = sequence_.policy->RecallShare(window.rung);
  }
  return entry;
}

void Mirror::ListWhole(int layer, Journal& journal) {
  const PageTable& table = sequence_.table;
  const Layout& layout = table.layout();
  journal.kinds = {};
  for (int h = 0; h < layout.layers[layer].kv_heads; ++h) {
    const auto& [windows, blocks, sinks] = table.head(layer, h);
    std::vector<TableEntry>& added = lists_[h].added;
    for (int page = 0; page < layout.sink_pages(); ++page) {
      added.push_back(
          EntryOf(layer, {h, page * layout.geometry.window_tokens, kHot,
                          sinks.empty() ? kNoBlocks : sinks[page]}));
    }
    for (int slot = 0; slot < std::ssize(windows); ++slot) {
      const eviction::Window& window = windows[slot];
      added.push_back(EntryOf(layer, table.ChangeAt({layer, h, slot})));
      added.back().drawn = {window.mass, window.far_square, window.demand};
      ++journal.kinds[layout.layers[layer].rungs[window.rung].kind()];
    }
  }
}

void Mirror::ListChanges(int layer, Journal& journal) {
  const auto window_of = [](const Journal::Change& change) {
    return int64_t{change.head} << 32 | change.position;
  };
  std::vector<Journal::Change>& changes = journal.changes;
  std::ranges::stable_sort(changes, {}, window_of);
  for (size_t i = 0; i < changes.size(); ++i) {
    if (i + 1 < changes.size() &&
        window_of(changes[i + 1]) == window_of(changes[i]))
      continue;
    lists_[changes[i].head].changed.push_back(EntryOf(layer, changes[i]));
  }
}

void Mirror::ListNew(int layer, int head, int64_t tokens) {
  const PageTable& table = sequence_.table;
  const eviction::Geometry& geometry = table.layout().geometry;
  const auto [first, end] = table.Begun(layer, head, tokens);
  for (int32_t index = first; index < end; ++index) {
    const int64_t position =
        std::max(geometry.Start(index), table.layers()[layer].tokens);
    lists_[head].added.push_back(
        {static_cast<int32_t>(position),
         static_cast<uint8_t>(geometry.Start(index + 1) - position)});
  }
}

void Mirror::Resize(Layer& layer, int head, int entries,
                    kernels::TableEdit& edit) {
  std::vector<TableEntry*>& segments = layer.segments[head];
  kernels::TableRef& table = layer.tables[head];
  layer.entries += entries - table.entries;
  table.entries = entries;
  edit.first_segment = static_cast<int>(segments.size());
  while (std::ssize(segments) * kSegmentEntries < entries) {
    segments.push_back(reinterpret_cast<TableEntry*>(segments_.Take()));
  }
  edit.segments = std::span(segments).subspan(edit.first_segment);
}

void Mirror::Update(int layer, int64_t tokens,
                    std::vector<kernels::TableEdit>& edits) {
  Journal& journal = sequence_.table.journal(layer);
  if (journal.changes.empty() && ListsAll(layer, tokens)) return;
  Layer& copy = layers_[layer];
  const int heads = sequence_.layout->layers[layer].kv_heads;
  const bool is_new = copy.tables.empty();
  const bool whole = is_new || journal.all;
  for (Lists& lists : lists_) {
    lists.changed.clear();
    lists.added.clear();
  }
  whole ? ListWhole(layer, journal) : ListChanges(layer, journal);
  journal.all = false;
  journal.changes.clear();

  copy.segments.resize(heads);
  for (int h = 0; h < heads; ++h) {
    if (is_new) {
      copy.tables.push_back(
          {reinterpret_cast<kernels::TableRoot*>(segments_.Take())});
    }
    ListNew(layer, h, tokens);
    const auto& [changed, added] = lists_[h];
    if (!whole && changed.empty() && added.empty()) continue;
    const kernels::TableRef table = copy.tables[h];
    edits.push_back({.before = {table.root, whole ? 0 : table.entries},
                     .is_new = is_new,
                     .changed = changed,
                     .added = added});
    Resize(copy, h, EntriesAt(layer, h, tokens), edits.back());
  }
  // Only now, since another head must not take one in the same edits.
  for (int h = 0; h < heads; ++h) {
    std::vector<TableEntry*>& segments = copy.segments[h];
    for (; std::ssize(segments) >
           CeilDiv(copy.tables[h].entries, kSegmentEntries);
         segments.pop_back()) {
      segments_.GiveBack(reinterpret_cast<std::byte*>(segments.back()));
    }
  }
}

void Mirror::Retract(int layer) {
  Layer& copy = layers_[layer];
  const int64_t tokens = sequence_.table.layers()[layer].tokens;
  for (int h = 0; h < std::ssize(copy.tables); ++h) {
    const int entries = EntriesAt(layer, h, tokens);
    copy.entries += entries - std::exchange(copy.tables[h].entries, entries);
  }
}

void Mirror::Describe(int layer, kernels::LayerJob& job) const {
  const Layer& copy = layers_[layer];
  job.tables = copy.tables;
  job.plain_format = copy.plain_format;
  job.kinds = sequence_.table.journal(layer).kinds;
  job.kinds[kernels::kPlainKind] =
      copy.entries - std::reduce(job.kinds.begin() + 1, job.kinds.end());
}

}  // namespace kvtide::internal
