#include "replay/cache_runner.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "cachemgr/buffer.h"
#include "replay/metrics.h"
#include "replay/stopwatch.h"

namespace kvtide::replay {
namespace {

int64_t OutputFloats(const TraceLayer& layer) {
  return int64_t{layer.options.query_heads} * layer.options.value_dim;
}

// Room on the pool's device for the next tokens of some layers.
class StagingBuffer {
 public:
  static absl::StatusOr<StagingBuffer> Create(
      Cache& cache, std::span<const TraceLayer> layers, int64_t position,
      int64_t tokens) {
    int64_t bytes = 0;
    for (const TraceLayer& layer : layers) {
      // As if all were floats, and with room to align each of the four.
      bytes += 4 * kAlignment +
               tokens * int64_t{sizeof(float)} *
                   (layer.queries.token_stride + layer.keys.token_stride +
                    layer.values.token_stride + OutputFloats(layer));
    }
    KVTIDE_ASSIGN_OR_RETURN(Buffer buffer, Buffer::Create(cache.pool(), bytes));
    StagingBuffer staging(std::move(buffer));
    for (const auto& [number, shape, queries, keys, values] : layers) {
      staging.requests_.push_back(
          {&cache,
           staging.Put(queries.SliceTokens(position, tokens)),
           {staging.Put(keys.SliceTokens(position, tokens)),
            staging.Put(values.SliceTokens(position, tokens))},
           MutableTokens::Dense(
               staging.Take(tokens * shape.query_heads * shape.value_dim * 4),
               DType::kF32, tokens, shape.query_heads, shape.value_dim)});
    }
    return staging;
  }

  // `nth` counts the staged layers, and `layer` the cache's.
  absl::Status Attend(int nth, int layer) const {
    const auto& [cache, queries, fresh, output] = requests_[nth];
    return cache->Attend(layer, queries, fresh, output);
  }

  absl::Status ReadOutput(int nth, std::span<float> to) const {
    return buffer_.Read(std::as_writable_bytes(to),
                        requests_[nth].output.Row(0, 0) - buffer_.data());
  }

 private:
  static constexpr int64_t kAlignment = 64;

  explicit StagingBuffer(Buffer buffer) : buffer_(std::move(buffer)) {}

  std::byte* Take(int64_t bytes) {
    const int64_t lines = (bytes + kAlignment - 1) / kAlignment;
    return buffer_.data() + std::exchange(used_, used_ + lines * kAlignment);
  }

  Tokens Put(Tokens rows) {
    const std::span bytes(rows.Row(0, 0), rows.Row(rows.tokens, 0));
    buffer_.Write(bytes, used_);
    rows.data = Take(std::ssize(bytes));
    return rows;
  }

  Buffer buffer_;
  int64_t used_ = 0;
  std::vector<AttendRequest> requests_;
};

}  // namespace

CacheRunner::CacheRunner(Cache cache, const Trace& trace)
    : cache_(std::move(cache)), trace_(&trace) {
  const int64_t steps = std::min<int64_t>(kBlockSteps, trace.tokens);
  for (const TraceLayer& layer : trace.layers) {
    outputs_.emplace_back(steps * OutputFloats(layer));
  }
}

void CacheRunner::Advance(int64_t tokens) {
  position_ += tokens;
  stats_ = cache_.stats();
  peak_hot_bytes_ = std::max(peak_hot_bytes_, stats_.hot_bytes);
  peak_warm_bytes_ = std::max(peak_warm_bytes_, stats_.warm_bytes);
  peak_overhead_bytes_ = std::max(peak_overhead_bytes_, stats_.overhead_bytes);
  peak_backing_bytes_ = std::max(peak_backing_bytes_, stats_.backing_bytes);
}

absl::Status CacheRunner::Read(int64_t tokens) {
  for (int l = 0; l < std::ssize(trace_->layers); ++l) {
    KVTIDE_ASSIGN_OR_RETURN(
        const StagingBuffer staging,
        StagingBuffer::Create(cache_, {&trace_->layers[l], 1}, position_,
                              tokens));
    KVTIDE_RETURN_IF_ERROR(staging.Attend(0, l));
  }
  Advance(tokens);
  return absl::OkStatus();
}

absl::Status CacheRunner::Decode(int step) {
  const auto layers = static_cast<int>(trace_->layers.size());
  KVTIDE_ASSIGN_OR_RETURN(
      const StagingBuffer staging,
      StagingBuffer::Create(cache_, trace_->layers, position_, 1));
  KVTIDE_RETURN_IF_ERROR(cache_.pool().Synchronize());
  const Stopwatch watch;
  for (int l = 0; l < layers; ++l) KVTIDE_RETURN_IF_ERROR(staging.Attend(l, l));
  KVTIDE_RETURN_IF_ERROR(cache_.pool().Synchronize());
  step_ns_.push_back(watch.ns());
  for (int l = 0; l < layers; ++l) {
    const int64_t floats = OutputFloats(trace_->layers[l]);
    KVTIDE_RETURN_IF_ERROR(staging.ReadOutput(
        l, std::span(outputs_[l]).subspan(step * floats, floats)));
  }
  Advance(1);
  return absl::OkStatus();
}

std::span<const float> CacheRunner::Output(int layer, int step,
                                           int query_head) const {
  const LayerOptions& shape = trace_->layers[layer].options;
  return std::span(outputs_[layer])
      .subspan((step * shape.query_heads + query_head) * shape.value_dim,
               shape.value_dim);
}

absl::StatusOr<TierMap> CacheRunner::Map(int layer, int kv_head) const {
  TierMap map = {.tokens = position_,
                 .sink_tokens = cache_.options().sink_tokens.value_or(0),
                 .window_tokens = cache_.window_tokens()};
  const auto windows_before = [&](int64_t position) {
    return std::max<int64_t>(0, position - map.sink_tokens) / map.window_tokens;
  };
  map.older_windows = windows_before(stats_.sealed_tokens);
  map.windows.resize(windows_before(position_ + map.window_tokens - 1));
  KVTIDE_ASSIGN_OR_RETURN(const auto spans, cache_.Tiers(layer, kv_head));
  for (const TierSpan& span : spans) {
    if (span.start >= map.sink_tokens && span.tier != Tier::kCold) {
      map.windows[windows_before(span.start)] = {
          span.tier, span.score, static_cast<int32_t>(span.bytes),
          span.recalls};
    }
  }
  return map;
}

void CacheRunner::Report(v1::PolicyMetrics& metrics) const {
  metrics.set_peak_bytes(stats_.peak_bytes);
  metrics.set_peak_hot_bytes(peak_hot_bytes_);
  metrics.set_peak_warm_bytes(peak_warm_bytes_);
  metrics.set_peak_overhead_bytes(peak_overhead_bytes_);
  metrics.set_promotions(stats_.promotions);
  metrics.set_peak_backing_bytes(peak_backing_bytes_);
  metrics.set_recalls(stats_.recalls);
  metrics.set_recovery_bytes(cache_.options().backing.empty()
                                 ? stats_.promoted_bytes
                                 : stats_.backing_read_bytes);
}

}  // namespace kvtide::replay
