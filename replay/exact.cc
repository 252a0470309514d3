// Built with -ffast-math, so that the compiler vectorises the sums and exp.

#include "replay/exact.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/half.h"

#if defined(__x86_64__) && __GNUC__ >= 12
#define KVTIDE_WIDE __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define KVTIDE_WIDE
#endif

namespace kvtide::replay {
namespace {

// Products are taken kRows by kLanes at a time, which fits the registers.
constexpr int kRows = 6;
constexpr int kLanes = 16;
// Weights below e^-60 count as that, which keeps them clear of denormals.
constexpr float kLeastLogit = -60;

constexpr int64_t Panels(int64_t count) {
  return (count + kLanes - 1) / kLanes;
}

float Element(const Tokens& rows, const void* row, int channel) {
  if (rows.dtype == DType::kF32) return kernels::LoadAt<float>(row, channel);
  const auto bits = kernels::LoadAt<uint16_t>(row, channel);
  return rows.dtype == DType::kF16 ? kernels::FromF16(bits)
                                   : kernels::FromBF16(bits);
}

// product[r][l] = the sum over i < depth of left[r][i] * panel[i][l].
KVTIDE_WIDE void Multiply(const float* left, int64_t left_stride,
                          const float* panel, int64_t depth, float* product,
                          int64_t product_stride) {
  using Half = float __attribute__((vector_size(2 * kLanes), aligned(4)));
  const auto* halves = reinterpret_cast<const Half*>(panel);
  Half sums[kRows][2] = {};
  for (int64_t i = 0; i < depth; ++i) {
    for (int r = 0; r < kRows; ++r) {
      sums[r][0] += left[r * left_stride + i] * halves[2 * i];
      sums[r][1] += left[r * left_stride + i] * halves[2 * i + 1];
    }
  }
  for (int r = 0; r < kRows; ++r) {
    auto* row = reinterpret_cast<Half*>(product + r * product_stride);
    row[0] = sums[r][0];
    row[1] = sums[r][1];
  }
}

// Turns logits into weights. `sink` is null, or a logit that has no value.
KVTIDE_WIDE void Softmax(std::span<float> row, float cap, const float* sink) {
  if (cap > 0) {
    for (float& logit : row) logit = cap * std::tanh(logit / cap);
  }
  float most = sink != nullptr ? *sink : row[0];
  for (const float logit : row) most = most > logit ? most : logit;
  float sum = sink != nullptr ? std::exp(*sink - most) : 0;
  for (float& logit : row) {
    logit = std::exp(std::fmax(logit - most, kLeastLogit));
    sum += logit;
  }
  for (float& weight : row) weight /= sum;
}

// [token panel][channel of a query][lane], for the tokens before `end`.
std::vector<float> KeyPanels(const TraceLayer& layer, int head, int64_t end) {
  const int dim = layer.options.query_dim();
  const int latent_dim = dim - layer.keys.dim;
  std::vector<float> panels(Panels(end) * dim * kLanes);
  for (int64_t t = 0; t < end; ++t) {
    const void* key = layer.keys.Row(t, head);
    const void* value = layer.values.Row(t, head);
    float* column = &panels[t / kLanes * dim * kLanes + t % kLanes];
    for (int c = 0; c < dim; ++c) {
      column[c * kLanes] = c < latent_dim
                               ? Element(layer.values, value, c)
                               : Element(layer.keys, key, c - latent_dim);
    }
  }
  return panels;
}

// [channel panel][token][lane], likewise.
std::vector<float> ValuePanels(const Tokens& values, int head, int64_t end) {
  std::vector<float> panels(Panels(values.dim) * end * kLanes);
  for (int64_t t = 0; t < end; ++t) {
    const void* row = values.Row(t, head);
    for (int c = 0; c < values.dim; ++c) {
      panels[(c / kLanes * end + t) * kLanes + c % kLanes] =
          Element(values, row, c);
    }
  }
  return panels;
}

int64_t FirstVisible(const LayerOptions& layer, int64_t position) {
  if (layer.attention_chunk > 0)
    return position - position % layer.attention_chunk;
  if (layer.sliding_window == 0) return 0;
  return std::max<int64_t>(0, position - layer.sliding_window + 1);
}

}  // namespace

void AttendExactly(const TraceLayer& layer, int kv_head, int64_t first,
                   int64_t end, Wanted wanted,
                   absl::FunctionRef<void(const ExactRow&)> visit) {
  const LayerOptions& shape = layer.options;
  const int group = shape.query_heads / shape.kv_heads;
  const int dim = shape.query_dim();
  const int value_dim = wanted == Wanted::kWeights ? 0 : shape.value_dim;
  const std::vector<float> keys = KeyPanels(layer, kv_head, end);
  const std::vector<float> values =
      ValuePanels(layer.values, kv_head, value_dim > 0 ? end : 0);
  const int64_t width = Panels(end) * kLanes;
  const int64_t output_width = Panels(value_dim) * kLanes;
  std::vector<float> queries(kRows * dim);
  std::vector<float> weights(kRows * width);
  std::vector<float> outputs(kRows * output_width);

  std::vector<ExactRow> rows;
  for (int64_t next = first * group; next < end * group;) {
    for (rows.clear(); rows.size() < kRows && next < end * group; ++next) {
      const int64_t r = std::ssize(rows);
      const int64_t position = next / group;
      const int head = kv_head * group + static_cast<int>(next % group);
      const void* query = layer.queries.Row(position, head);
      for (int c = 0; c < dim; ++c) {
        queries[r * dim + c] = shape.scale * Element(layer.queries, query, c);
      }
      rows.push_back({position, head,
                      std::span(weights).subspan(r * width, position + 1),
                      std::span(outputs).subspan(r * output_width, value_dim)});
    }
    const int64_t from = FirstVisible(shape, rows.front().position);
    const int64_t to = rows.back().position + 1;
    for (int64_t panel = from / kLanes; panel < Panels(to); ++panel) {
      Multiply(queries.data(), dim, &keys[panel * dim * kLanes], dim,
               &weights[panel * kLanes], width);
    }
    for (int r = 0; r < std::ssize(rows); ++r) {
      float* row = &weights[r * width];
      float* visible = row + FirstVisible(shape, rows[r].position);
      float* future = row + rows[r].position + 1;
      std::fill(row, visible, 0.0F);
      std::fill(future, row + to, 0.0F);
      Softmax({visible, future}, shape.soft_cap,
              shape.sink_logits.empty()
                  ? nullptr
                  : &shape.sink_logits[rows[r].query_head]);
    }
    for (int64_t panel = 0; panel < Panels(value_dim); ++panel) {
      Multiply(&weights[from], width, &values[(panel * end + from) * kLanes],
               to - from, &outputs[panel * kLanes], output_width);
    }
    for (const ExactRow& row : rows) visit(row);
  }
}

}  // namespace kvtide::replay
