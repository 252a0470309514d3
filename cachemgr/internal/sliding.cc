#include "cachemgr/internal/sliding.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace kvtide::internal {

int32_t FirstReachable(const PageTable& table, int layer, int64_t tokens) {
  const Layout& layout = table.layout();
  return layout.geometry.FullWindows(layout.layers[layer].spec.FirstVisible(
      table.SealedAt(layer, tokens) - layout.options.rewind_tokens));
}

std::vector<eviction::Move> Slide(Sequence& sequence, int layer,
                                  bool keep_undo) {
  PageTable& table = sequence.table;
  const Layout& layout = table.layout();
  const int64_t whole = table.FewestTokens();
  const bool all = !keep_undo;
  std::vector<eviction::Move> moves;
  for (int l = all ? 0 : layer;
       l < (all ? std::ssize(layout.layers) : layer + 1); ++l) {
    if (layout.layers[l].spec.reach() == 0) continue;
    const int64_t tokens = table.layers()[l].tokens;
    const int32_t first = keep_undo ? layout.geometry.Windows(whole) : 0;
    const int32_t end = FirstReachable(table, l, tokens);
    if (end <= table.layers()[l].slid_windows) continue;
    if (first <= table.layers()[l].slid_windows) table.NoteSlid(l, end);
    for (int h = 0; h < layout.layers[l].kv_heads; ++h) {
      sequence.exact.DropIndexed(l, h, {first, end});
      const HeadTable& head = table.head(l, h);
      for (int slot = head.SlotOf(first); slot < head.SlotOf(end); ++slot) {
        moves.push_back({l, h, slot, eviction::kCold});
      }
    }
  }
  return moves;
}

absl::Status CheckReach(const PageTable& table, int64_t tokens) {
  const Layout& layout = table.layout();
  if (tokens <= layout.geometry.sink_tokens) return absl::OkStatus();
  const bool within_a_step = tokens > table.FewestTokens();
  for (int l = 0; l < std::ssize(layout.layers); ++l) {
    const LayerTable& layer = table.layers()[l];
    const kernels::AttentionSpec& spec = layout.layers[l].spec;
    const int32_t dropped =
        std::max(layer.slid_windows,
                 within_a_step ? FirstReachable(table, l, layer.tokens) : 0);
    const int64_t first_kept = layout.geometry.Start(dropped);
    if (dropped == 0 || tokens >= layer.tokens ||
        spec.FirstVisible(tokens) >= std::min(tokens, first_kept)) {
      continue;
    }
    return absl::OutOfRangeError(absl::StrCat(
        "cannot truncate from ", table.MostTokens(), " tokens to ", tokens,
        ": layer ", layout.layers[l].number, " has ",
        spec.attention_chunk > 0 ? "chunks of " : "a sliding window of ",
        spec.reach(), " and has dropped the tokens before ", first_kept,
        ", so truncation reaches back to ", spec.SeenUntil(first_kept - 1),
        "; raise rewind_tokens, or fork before adding the tokens"));
  }
  return absl::OkStatus();
}

}  // namespace kvtide::internal
