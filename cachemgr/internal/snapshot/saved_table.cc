#include "cachemgr/internal/snapshot/saved_table.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "cachemgr/internal/checks.h"
#include "cachemgr/internal/sliding.h"
#include "kernels/format.h"

namespace kvtide::internal {
namespace {

using eviction::kHot;
using eviction::Window;

absl::Status Impossible() {
  return CorruptSnapshot("its table of windows is impossible");
}

// Turns the rungs that a snapshot names into those of a layer.
class RungMap {
 public:
  RungMap(const std::vector<eviction::Coding>& saved, const LayerLayout& layer)
      : saved_(saved), known_(RungNames(layer)) {}

  absl::Status Translate(eviction::Rung& rung) const {
    if (rung >= saved_.size()) return Impossible();
    // The fixed policy's one warm rung may have the hot one's formats.
    const auto match = std::find(known_.begin() + (rung == kHot ? 0 : 1),
                                 known_.end(), saved_[rung]);
    if (match == known_.end()) {
      return FromLaterRelease(absl::StrCat("the rung ", saved_[rung].keys, "/",
                                           saved_[rung].values));
    }
    rung = static_cast<eviction::Rung>(match - known_.begin());
    return absl::OkStatus();
  }

 private:
  const std::vector<eviction::Coding>& saved_;
  const std::vector<eviction::Coding> known_;
};

absl::Status TranslateRungs(SavedTable& saved, const Layout& layout) {
  std::vector<RungMap> maps;
  for (size_t l = 0; l < saved.layers.size(); ++l) {
    maps.emplace_back(saved.rungs[l], layout.layers[l]);
    for (HeadTable& head : saved.layers[l].heads) {
      for (Window& window : head.windows) {
        KVTIDE_RETURN_IF_ERROR(maps[l].Translate(window.rung));
      }
    }
  }
  for (auto& [id, codes] : saved.kept_codes) {
    if (!CheckHead(layout, id.layer, id.head).ok()) return Impossible();
    KVTIDE_RETURN_IF_ERROR(maps[id.layer].Translate(codes.rung));
  }
  return absl::OkStatus();
}

// What must hold before a PageTable can be made of it.
bool NumbersAreSound(const SavedTable& saved, const Layout& layout) {
  const PageTable blank(layout);
  for (int l = 0; l < std::ssize(saved.layers); ++l) {
    const LayerTable& layer = saved.layers[l];
    if (layer.tokens < 0 || layer.tokens > kMaxTokens ||
        layer.sealed > layer.tokens ||
        layer.sealed < blank.SealedAt(l, layer.tokens) ||
        layer.slid_windows < 0 ||
        layer.slid_windows > layout.geometry.FullWindows(layer.tokens)) {
      return false;
    }
    for (const HeadTable& head : layer.heads) {
      int32_t previous = -1;
      for (const Window& w : head.windows) {
        if (w.index <= std::exchange(previous, w.index) ||
            w.skipped >= layout.geometry.window_tokens ||
            layout.geometry.Start(w.index) + w.skipped >= layer.tokens ||
            !(std::isfinite(w.mass) && w.mass >= 0)) {
          return false;
        }
      }
    }
  }
  int32_t end = -1;
  return std::ranges::all_of(saved.pins,
                             [&](const WindowRange& pin) {
                               return pin.first > std::exchange(end, pin.end) &&
                                      pin.first < pin.end &&
                                      pin.end <=
                                          layout.geometry.Windows(kMaxTokens);
                             }) &&
         IsCount(saved.counts.peak_bytes) && IsCount(saved.counts.demotions) &&
         IsCount(saved.counts.promotions) &&
         IsCount(saved.counts.promoted_bytes);
}

bool HasSlidOut(const PageTable& table, int l, int32_t index) {
  const LayerTable& layer = table.layers()[l];
  return index < layer.slid_windows ||
         (index < FirstReachable(table, l, layer.tokens) &&
          index >= table.layout().geometry.Windows(table.FewestTokens()));
}

bool RungsAreSound(const PageTable& table, int l, const HeadTable& head) {
  const Layout& layout = table.layout();
  const LayerTable& layer = table.layers()[l];
  const int32_t open = layout.geometry.FullWindows(layer.tokens);
  const int32_t recent = layout.new_policy->FirstRecent(layer.tokens);
  const bool keeps_all = layout.accounting == eviction::Accounting::kKeepsAll;
  const auto is_sound = [&](const Window& w) {
    if (HasSlidOut(table, l, w.index)) return false;
    if (w.pinned || w.index == open) return w.rung == kHot;
    return !(keeps_all && w.index < recent && w.rung == kHot);
  };
  const auto alike = [](const Window& a, const Window& b) {
    return a.index == b.index && a.rung == b.rung;
  };
  return std::ranges::all_of(head.windows, is_sound) &&
         (layout.hard_budget() ||
          std::ranges::equal(head.windows, layer.heads[0].windows, alike));
}

}  // namespace

std::vector<eviction::Coding> RungNames(const LayerLayout& layer) {
  std::vector<eviction::Coding> names;
  names.reserve(layer.rungs.size());
  for (const Storage& rung : layer.rungs) {
    names.push_back({std::string(FormatName(rung.formats.keys)),
                     std::string(FormatName(rung.formats.values))});
  }
  return names;
}

absl::StatusOr<PageTable> RestoreTable(SavedTable saved, const Layout& layout) {
  if (!NumbersAreSound(saved, layout)) return Impossible();
  KVTIDE_RETURN_IF_ERROR(TranslateRungs(saved, layout));
  PageTable table(layout, std::move(saved.layers), std::move(saved.pins),
                  std::move(saved.kept_codes), saved.counts);
  for (int l = 0; l < std::ssize(table.layers()); ++l) {
    for (const HeadTable& head : table.layers()[l].heads) {
      if (!RungsAreSound(table, l, head)) return Impossible();
    }
  }
  for (const auto& [id, codes] : table.kept_codes()) {
    const Window* window = FullWindow(table, id);
    if (layout.hard_budget() || window == nullptr || window->rung != kHot ||
        codes.rung == kHot)
      return Impossible();
  }
  return table;
}

absl::Status RestorePolicy(const SavedTable& saved, eviction::Policy& policy) {
  std::map<std::string, size_t> taken;
  bool sound = true;
  const auto take = [&](absl::string_view name, auto& number) {
    const auto list = saved.policy.find(std::string(name));
    if (list == saved.policy.end()) return;
    const size_t next = taken[list->first]++;
    if (next < list->second.size()) {
      number =
          std::bit_cast<std::decay_t<decltype(number)>>(list->second[next]);
    }
  };
  policy.VisitState(
      [&](absl::string_view name, int64_t& count) {
        take(name, count);
        sound = sound && IsCount(count);
      },
      take);
  for (const auto& [name, count] : taken) {
    sound = sound && count == saved.policy.at(name).size();
  }
  return sound ? absl::OkStatus()
               : CorruptSnapshot("its policy's state is impossible");
}

const Window* FullWindow(const PageTable& table, const WindowId& id) {
  if (!CheckHead(table.layout(), id.layer, id.head).ok() ||
      id.index >= table.layout().geometry.FullWindows(
                      table.layers()[id.layer].tokens)) {
    return nullptr;
  }
  const HeadTable& head = table.head(id.layer, id.head);
  const auto slot = head.Find(id.index);
  return slot.has_value() ? &head.windows[*slot] : nullptr;
}

bool CanBeIndexed(const PageTable& table, const WindowId& id) {
  const Layout& layout = table.layout();
  return layout.accounting == eviction::Accounting::kMakesRoom &&
         CheckHead(layout, id.layer, id.head).ok() &&
         !HasSlidOut(table, id.layer, id.index) &&
         id.index <
             layout.new_policy->FirstRecent(table.layers()[id.layer].tokens) &&
         CountPinned(table.pins(), {id.index, id.index + 1}) == 0 &&
         FullWindow(table, id) == nullptr;
}

void ReadPins(SnapshotReader& reader, SavedTable& saved) {
  reader.Items(saved.pins,
               [&](WindowRange& pin) { reader(pin.first, pin.end); });
}

void ReadKeptCodes(SnapshotReader& reader, SavedTable& saved) {
  std::vector<std::pair<WindowId, KeptCodes>> kept;
  reader.Items(kept, [&](auto& entry) {
    auto& [id, codes] = entry;
    reader(id.layer, id.head, id.index, codes.rung);
  });
  saved.kept_codes = {kept.begin(), kept.end()};
}

}  // namespace kvtide::internal
