#include "cachemgr/internal/limits.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "cachemgr/internal/checks.h"
#include "cachemgr/size.h"

namespace kvtide::internal {
namespace {

// Room for every living window, even if all are on the lowest rung.
constexpr int64_t kDefaultBackingBudgets = 16;

// Programs and snapshots rely on a percentage counting max_tokens for each
// sliding layer, in a cache that has only such layers as these.
bool IsPlain(const LayerOptions& layer) {
  return layer.attention_chunk == 0 && !layer.latent &&
         !layer.shares_layer.has_value() &&
         std::max(layer.head_dim, layer.value_dim) <= 256;
}

// What a percentage is of.
double DenseBytes(const Layout& layout, int64_t tokens) {
  const bool plain = std::ranges::all_of(layout.options.layers, IsPlain);
  double bytes = 0;
  for (const LayerLayout& layer : layout.layers) {
    const kernels::AttentionSpec& spec = layer.spec;
    const int64_t held =
        plain || spec.reach() == 0 ? tokens : std::min(tokens, spec.reach());
    bytes += static_cast<double>(held) * 2 * layer.kv_heads *
             (spec.key_dim + spec.value_dim);
  }
  return bytes;
}

absl::Status NeedsMaxTokens(absl::string_view given) {
  return absl::InvalidArgumentError(
      absl::StrCat(given,
                   " max_tokens, which is not set; set max_tokens or give a "
                   "size like 64MiB"));
}

absl::StatusOr<int64_t> SizeOrShare(absl::string_view field,
                                    absl::string_view value,
                                    const Layout& layout) {
  absl::string_view text = absl::StripAsciiWhitespace(value);
  if (!absl::ConsumeSuffix(&text, "%")) return ParseBytes(field, text);
  const std::string given =
      absl::StrCat(field, " is \"", absl::Utf8SafeCEscape(value), "\"");
  double percent = 0;
  if (!absl::SimpleAtod(text, &percent) || !std::isfinite(percent) ||
      percent <= 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        given, ", but a percentage must be a positive number, like 10%"));
  }
  const int64_t tokens = layout.options.max_tokens;
  if (tokens == 0)
    return NeedsMaxTokens(given + ", a share of the dense cache at");
  return static_cast<int64_t>(
      std::min(DenseBytes(layout, tokens) * percent / 100,
               static_cast<double>(kMaxBytes)));
}

absl::StatusOr<int64_t> Budget(absl::string_view text, const Layout& layout) {
  if (!absl::EqualsIgnoreCase(absl::StripAsciiWhitespace(text), "lossless"))
    return SizeOrShare("budget", text, layout);
  if (layout.accounting != eviction::Accounting::kMakesRoom) {
    return absl::InvalidArgumentError(absl::StrCat(
        "budget is \"lossless\", but the ", layout.options.policy,
        " policy does not go by what fits; set policy to adaptive or recent"));
  }
  const int64_t tokens = layout.options.max_tokens;
  if (tokens == 0)
    return NeedsMaxTokens("budget is \"lossless\", the room for");
  // One window more leaves room to list pins.
  const int64_t windows = std::min<int64_t>(
      layout.geometry.Windows(tokens) + 1, kMaxBytes / layout.hot_window_bytes);
  return std::clamp(layout.fixed_bytes + windows * layout.hot_window_bytes,
                    std::min(layout.minimum_bytes, kMaxBytes), kMaxBytes);
}

absl::StatusOr<int64_t> BackingLimit(const Layout& layout,
                                     const CacheOptions& options,
                                     int64_t budget_bytes) {
  if (options.backing.empty()) return 0;
  if (options.backing_limit.empty())
    return std::min(kMaxBytes, kDefaultBackingBudgets * budget_bytes);
  return SizeOrShare("backing_limit", options.backing_limit, layout);
}

}  // namespace

absl::StatusOr<Limits> LimitsOf(const Layout& layout,
                                const CacheOptions& options) {
  Limits limits;
  KVTIDE_ASSIGN_OR_RETURN(limits.budget_bytes, Budget(options.budget, layout));
  KVTIDE_ASSIGN_OR_RETURN(limits.backing_bytes,
                          BackingLimit(layout, options, limits.budget_bytes));
  limits.staging_bytes = std::clamp<int64_t>(
      std::bit_floor<uint64_t>(limits.budget_bytes / 64), 512 << 10, 4 << 20);
  if (limits.budget_bytes >= layout.minimum_bytes) return limits;
  return absl::OutOfRangeError(absl::StrCat(
      "budget is ", FormatBytes(limits.budget_bytes),
      ", but the sinks and recent tokens of ", layout.layers.size(),
      " layers need a minimum of ", layout.minimum_bytes, " bytes (",
      FormatBytes(layout.minimum_bytes),
      "); raise budget or lower recent_tokens"));
}

int64_t LosslessTokens(const Layout& layout, int64_t bytes) {
  const eviction::Geometry& geometry = layout.geometry;
  if (layout.accounting != eviction::Accounting::kMakesRoom)
    return geometry.sink_tokens + geometry.recent_tokens;
  return std::min(kMaxTokens, geometry.Start((bytes - layout.fixed_bytes) /
                                             layout.hot_window_bytes));
}

}  // namespace kvtide::internal
