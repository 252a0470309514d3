#include "cachemgr/internal/separate_outputs.h"

#include <algorithm>

#include "base/status_macros.h"

namespace kvtide::internal {
namespace {

// From the lowest address to past the highest. A stride may be negative.
template <typename Void>
std::pair<intptr_t, intptr_t> RangeOf(const TokensView<Void>& rows) {
  const int64_t element = ElementBytes(rows.dtype);
  auto low = reinterpret_cast<intptr_t>(rows.data);
  intptr_t high = low + rows.dim * element;
  for (const int64_t reach : {(rows.tokens - 1) * rows.token_stride,
                              (rows.heads - 1) * rows.head_stride}) {
    (reach < 0 ? low : high) += reach * element;
  }
  return {low, high};
}

int64_t BytesOf(const MutableTokens& rows) {
  return rows.tokens * rows.heads * rows.dim * ElementBytes(rows.dtype);
}

kernels::Page PageAt(const MutableTokens& rows, int64_t token, int head) {
  return {.codes = rows.Row(token, head),
          .row_bytes = rows.token_stride * ElementBytes(rows.dtype),
          .format = kernels::HotFormat(rows.dtype)};
}

}  // namespace

SeparateOutputs::~SeparateOutputs() {
  for (const auto& [separate, output] : detours_) {
    std::vector<kernels::Transcoding> copies;
    for (int64_t t = 0; t < output.tokens; t += kernels::kPageTokens) {
      const auto tokens = static_cast<int>(
          std::min<int64_t>(kernels::kPageTokens, output.tokens - t));
      for (int h = 0; h < output.heads; ++h) {
        copies.push_back({PageAt(separate, t, h),
                          PageAt(output, t, h),
                          {kernels::Role::kValues, tokens, output.dim}});
      }
    }
    backend_.Transcode(copies);
    backend_.Free(separate.Row(0, 0), BytesOf(separate));
  }
}

void SeparateOutputs::AddInputs(const AttendRequest& request) {
  inputs_.insert(inputs_.end(),
                 {RangeOf(request.queries), RangeOf(request.fresh.keys),
                  RangeOf(request.fresh.values)});
}

bool SeparateOutputs::OverlapsAnInput(const Range& range) {
  if (!std::exchange(sorted_, true)) {
    std::ranges::sort(inputs_);
    // Each end becomes the furthest of any range that starts no later.
    for (size_t i = 1; i < inputs_.size(); ++i) {
      inputs_[i].second = std::max(inputs_[i].second, inputs_[i - 1].second);
    }
  }
  const auto after =
      std::ranges::lower_bound(inputs_, range.second, {}, &Range::first);
  return after != inputs_.begin() && after[-1].second > range.first;
}

absl::StatusOr<MutableTokens> SeparateOutputs::Separate(
    const MutableTokens& output) {
  if (!OverlapsAnInput(RangeOf(output))) return output;
  KVTIDE_ASSIGN_OR_RETURN(std::byte* const memory,
                          backend_.Allocate(BytesOf(output)));
  detours_.push_back({MutableTokens::Dense(memory, output.dtype, output.tokens,
                                           output.heads, output.dim),
                      output});
  return detours_.back().separate;
}

void SeparateOutputs::Forget(const MutableTokens& separate) {
  if (detours_.empty() || detours_.back().separate.data != separate.data)
    return;
  backend_.Free(separate.Row(0, 0), BytesOf(separate));
  detours_.pop_back();
}

}  // namespace kvtide::internal
