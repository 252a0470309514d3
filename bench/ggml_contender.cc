// The peer has it easy: each head's rows are contiguous, and it is given no
// mask and stores no new token.

#include <ggml-cpu.h>
#include <ggml.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <vector>

#include "bench/contender.h"

namespace kvtide::bench {
namespace {

constexpr int64_t kGraphBytes = 4 << 20;
constexpr int64_t kFillRows = 4096;

class GgmlContender final : public Contender {
 public:
  GgmlContender(const Shape& shape, ggml_type type)
      : shape_(shape),
        context_(
            ggml_init({.mem_size = 2 * ggml_row_size(type, shape.head_dim) *
                                       shape.tokens * shape.kv_heads +
                                   kGraphBytes}),
            ggml_free),
        queries_(ggml_new_tensor_3d(context_.get(), GGML_TYPE_F32,
                                    shape.head_dim, 1, shape.query_heads)),
        keys_(Filled(type, 0)),
        values_(Filled(type, 1)),
        output_(ggml_flash_attn_ext(
            context_.get(), queries_, keys_, values_, nullptr,
            1 / std::sqrt(static_cast<float>(shape.head_dim)), 0, 0)),
        graph_(ggml_new_graph(context_.get())) {
    ggml_build_forward_expand(graph_, output_);
    plan_ = ggml_graph_plan(graph_, 1, nullptr);
    work_.resize(plan_.work_size);
    plan_.work_data = work_.data();
  }

  absl::Status Attend(int /*layer*/, const Step& step) override {
    std::memcpy(queries_->data, step.queries, ggml_nbytes(queries_));
    const ggml_status status = ggml_graph_compute(graph_, &plan_);
    std::memcpy(step.output, output_->data, ggml_nbytes(output_));
    return status == GGML_STATUS_SUCCESS
               ? absl::OkStatus()
               : absl::InternalError(ggml_status_to_string(status));
  }

  KeptRows Rows(int kv_head) const override {
    const auto widened = [&](const ggml_tensor* tensor) {
      std::vector<float> rows(shape_.tokens * shape_.head_dim);
      ggml_get_type_traits(tensor->type)
          ->to_float(
              static_cast<const char*>(tensor->data) + kv_head * tensor->nb[2],
              rows.data(), std::ssize(rows));
      return rows;
    };
    return {.keys = widened(keys_), .values = widened(values_)};
  }

  bool appends() const override { return false; }

 private:
  ggml_tensor* Filled(ggml_type type, int64_t salt) {
    ggml_tensor* tensor = ggml_new_tensor_3d(
        context_.get(), type, shape_.head_dim, shape_.tokens, shape_.kv_heads);
    const int64_t rows = ggml_nrows(tensor);
    for (int64_t row = 0; row < rows; row += kFillRows) {
      ggml_quantize_chunk(
          type, Noise(row + salt),
          static_cast<char*>(tensor->data) + row * tensor->nb[1], 0,
          std::min(kFillRows, rows - row), shape_.head_dim, nullptr);
    }
    return tensor;
  }

  const Shape shape_;
  const std::unique_ptr<ggml_context, decltype(&ggml_free)> context_;
  ggml_tensor* const queries_;
  ggml_tensor* const keys_;
  ggml_tensor* const values_;
  ggml_tensor* const output_;
  ggml_cgraph* const graph_;
  ggml_cplan plan_{};
  std::vector<uint8_t> work_;
};

}  // namespace

MadeContender MakeGgml(const Shape& shape, const std::string& type) {
  for (const ggml_type known :
       {GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0}) {
    if (type == ggml_type_name(known) && shape.head_dim % 32 == 0) {
      ggml_cpu_init();
      return std::make_unique<GgmlContender>(shape, known);
    }
  }
  return absl::InvalidArgumentError(
      "ggml takes f16, bf16, q8_0 or q4_0, and a head size that 32 divides");
}

}  // namespace kvtide::bench
