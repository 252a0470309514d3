#include "replay/arm.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "replay/metrics.h"
#include "replay/stopwatch.h"

namespace kvtide::replay {
namespace {

int64_t OutputFloats(const TraceLayer& layer) {
  return int64_t{layer.options.query_heads} * layer.options.value_dim;
}

}  // namespace

Arm::Arm(Cache cache, const Trace& trace)
    : cache_(std::move(cache)), trace_(&trace) {
  const int64_t steps = std::min<int64_t>(kBlockSteps, trace.tokens);
  for (const TraceLayer& layer : trace.layers) {
    outputs_.emplace_back(steps * OutputFloats(layer));
  }
}

absl::Status Arm::Attend(int layer, int64_t tokens, float* output) {
  const auto& [number, shape, queries, keys, values] = trace_->layers[layer];
  return cache_.Attend(
      layer, queries.SliceTokens(position_, tokens),
      {keys.SliceTokens(position_, tokens),
       values.SliceTokens(position_, tokens)},
      MutableTokens::Dense(output, DType::kF32, tokens, shape.query_heads,
                           shape.value_dim));
}

void Arm::Advance(int64_t tokens) {
  position_ += tokens;
  stats_ = cache_.stats();
  peak_hot_bytes_ = std::max(peak_hot_bytes_, stats_.hot_bytes);
  peak_warm_bytes_ = std::max(peak_warm_bytes_, stats_.warm_bytes);
  peak_overhead_bytes_ = std::max(peak_overhead_bytes_, stats_.overhead_bytes);
}

absl::Status Arm::Read(int64_t tokens) {
  std::vector<float> dropped;
  for (int l = 0; l < std::ssize(trace_->layers); ++l) {
    dropped.resize(tokens * OutputFloats(trace_->layers[l]));
    KVTIDE_RETURN_IF_ERROR(Attend(l, tokens, dropped.data()));
  }
  Advance(tokens);
  return absl::OkStatus();
}

absl::Status Arm::Decode(int step) {
  const Stopwatch watch;
  for (int l = 0; l < std::ssize(trace_->layers); ++l) {
    KVTIDE_RETURN_IF_ERROR(
        Attend(l, 1, &outputs_[l][step * OutputFloats(trace_->layers[l])]));
  }
  step_ns_.push_back(watch.ns());
  Advance(1);
  return absl::OkStatus();
}

std::span<const float> Arm::Output(int layer, int step, int query_head) const {
  const LayerOptions& shape = trace_->layers[layer].options;
  return std::span(outputs_[layer])
      .subspan((step * shape.query_heads + query_head) * shape.value_dim,
               shape.value_dim);
}

TierMap Arm::Map(int layer, int kv_head) const {
  TierMap map = {.tokens = position_,
                 .sink_tokens = cache_.options().sink_tokens.value_or(0),
                 .window_tokens = cache_.window_tokens()};
  const auto windows_before = [&](int64_t position) {
    return std::max<int64_t>(0, position - map.sink_tokens) / map.window_tokens;
  };
  map.older_windows = windows_before(stats_.sealed_tokens);
  map.windows.resize(windows_before(position_ + map.window_tokens - 1));
  const auto spans = cache_.Tiers(layer, kv_head);
  for (const TierSpan& span : *spans) {
    if (span.start >= map.sink_tokens && span.tier != Tier::kCold) {
      map.windows[windows_before(span.start)] = {
          span.tier, span.score, static_cast<int32_t>(span.bytes)};
    }
  }
  return map;
}

void Arm::Report(v1::PolicyMetrics& metrics) const {
  metrics.set_peak_bytes(stats_.peak_bytes);
  metrics.set_peak_hot_bytes(peak_hot_bytes_);
  metrics.set_peak_warm_bytes(peak_warm_bytes_);
  metrics.set_peak_overhead_bytes(peak_overhead_bytes_);
  metrics.set_promotions(stats_.promotions);
  metrics.set_recovery_bytes(stats_.promoted_bytes);
}

}  // namespace kvtide::replay
