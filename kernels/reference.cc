// Every routine of an instruction set, written to be read.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numeric>

#include "kernels/format.h"
#include "kernels/formats/tide_layout.h"
#include "kernels/half.h"
#include "kernels/isa.h"

namespace kvtide::kernels {
namespace {

void LoadRow(const std::byte* from, DType dtype, int dim, float* to) {
  for (int c = 0; c < dim; ++c) {
    if (dtype == DType::kF32) {
      to[c] = LoadAt<float>(from, c);
    } else {
      const auto bits = LoadAt<uint16_t>(from, c);
      to[c] = dtype == DType::kF16 ? FromF16(bits) : FromBF16(bits);
    }
  }
  std::fill(to + dim, to + PaddedDim(dim), 0.0F);
}

void StoreRow(const float* from, int dim, DType dtype, std::byte* to) {
  for (int c = 0; c < dim; ++c) {
    if (dtype == DType::kF32) {
      StoreAt(to, c, from[c]);
    } else {
      StoreAt(to, c, dtype == DType::kF16 ? ToF16(from[c]) : ToBF16(from[c]));
    }
  }
}

void Hadamard(float* row, int size) {
  for (int half = 1; half < size; half *= 2) {
    for (int i = 0; i < size; ++i) {
      if ((i & half) != 0) continue;
      const float difference = row[i] - row[i + half];
      row[i] += row[i + half];
      row[i + half] = difference;
    }
  }
  const float norm = 1 / std::sqrt(static_cast<float>(size));
  for (int i = 0; i < size; ++i) row[i] *= norm;
}

float Quantize(const float* row, int width, int bits, uint8_t* codes) {
  const float energy = std::inner_product(row, row + width, row, 0.0F);
  if (energy < kTideLeastEnergy) {
    std::fill_n(codes, width, 0);
    return 0;
  }
  const float step =
      TideStep(bits) * std::sqrt(energy / static_cast<float>(width));
  const auto half = static_cast<float>(1 << (bits - 1));
  float overlap = 0;
  for (int c = 0; c < width; ++c) {
    const float level = std::clamp(std::floor(row[c] / step), -half, half - 1);
    codes[c] = static_cast<uint8_t>(level + half);
    overlap += row[c] * (level + 0.5F);
  }
  // This scale keeps inner products unbiased; least squares would shrink them.
  return energy / overlap;
}

void Dequantize(const Page& page, Role role, int width, float* tile) {
  const int bits = TideBits(page.format);
  for (int t = 0; t < kPageTokens; ++t) {
    const float scale = FromBF16(LoadAt<uint16_t>(page.scales, t));
    for (int c = 0; c < width; ++c) {
      const auto [byte, shift] = TideSlot(role, bits, width, t, c);
      const int code =
          (static_cast<int>(page.codes[byte]) >> shift) & ((1 << bits) - 1);
      tile[t * width + c] =
          (static_cast<float>(code) - TideCenter(bits)) * scale;
    }
  }
}

// Adds one decoded window to the running softmax of the query at `position`.
WindowSums AttendRow(const AttentionSpec& spec, const float* query,
                     int64_t position, const WindowView& window,
                     const float* keys, const float* values, float& max,
                     float* output) {
  const int key_width = PaddedDim(spec.key_dim);
  const int value_width = PaddedDim(spec.value_dim);
  float logits[kPageTokens];
  WindowSums sums = {.max = max, .sum = 0, .square = 0};
  // The part of the query before this one meets a latent, if there is one.
  const float* part = query + spec.FirstQueryChannel(Role::kKeys);
  const float* end = part + spec.key_dim;
  const auto excess_of = [&](float noise, const float* from, const float* to) {
    return noise / 2 * spec.scale * spec.scale *
           std::inner_product(from, to, from, 0.0F);
  };
  const float excess = excess_of(window.key_noise, part, end) +
                       excess_of(window.value_noise, query, part);
  for (int t = 0; t < window.tokens; ++t) {
    const int64_t at = window.position + t;
    const float with_latent =
        std::inner_product(query, part, values + t * value_width, 0.0F);
    float logit =
        spec.scale *
        std::inner_product(part, end, keys + t * key_width, with_latent);
    if (window.key_noise > 0 || window.value_noise > 0) logit -= excess;
    if (spec.soft_cap > 0) {
      logit = spec.soft_cap * std::tanh(logit / spec.soft_cap);
    }
    const bool visible = at >= spec.FirstVisible(position) && at <= position;
    logits[t] = visible ? logit : -std::numeric_limits<float>::infinity();
    sums.max = std::max(sums.max, logits[t]);
  }
  const float rescale = std::exp(max - sums.max);
  max = sums.max;
  for (int c = 0; c < value_width; ++c) output[c] *= rescale;
  for (int t = 0; t < window.tokens; ++t) {
    const float weight = std::exp(logits[t] - max);
    sums.sum += weight;
    sums.square += weight * weight;
    for (int c = 0; c < value_width; ++c) {
      output[c] += weight * values[t * value_width + c];
    }
  }
  return sums;
}

void Attend(const SpanTask& task, Workspace& workspace) {
  const AttentionSpec& spec = *task.spec;
  const int rows = task.rows();
  const int group = task.queries.heads;
  const int query_width = PaddedDim(spec.query_dim());
  const int value_width = PaddedDim(spec.value_dim);
  auto* keys = workspace.Take<float>(kPageTokens * PaddedDim(spec.key_dim));
  auto* values = workspace.Take<float>(kPageTokens * value_width);
  auto* queries = workspace.Take<float>(rows * query_width);
  for (int r = 0; r < rows; ++r) {
    LoadRow(task.queries.Row(r / group, r % group), task.queries.dtype,
            spec.query_dim(), queries + r * query_width);
  }
  std::fill_n(task.output, rows * value_width, 0.0F);
  std::fill_n(task.max, rows, kNoLogit);
  WindowSums* sums = task.sums;
  for (const WindowView& window : task.windows) {
    Decode(ReferenceIsa(), window.keys, spec.Shape(Role::kKeys, window),
           Basis::kPlain, keys);
    Decode(ReferenceIsa(), window.values, spec.Shape(Role::kValues, window),
           Basis::kPlain, values);
    for (int r = 0; r < rows; ++r) {
      *sums++ = AttendRow(spec, queries + r * query_width,
                          task.position + r / group, window, keys, values,
                          task.max[r], task.output + r * value_width);
    }
  }
}

}  // namespace

const Isa& ReferenceIsa() {
  static constexpr Isa kIsa = {"reference", LoadRow,    StoreRow, Hadamard,
                               Quantize,    Dequantize, Attend};
  return kIsa;
}

}  // namespace kvtide::kernels
