// Compiled once for llama.cpp's ggml and once, with KVTIDE_IK, for
// ik_llama.cpp's. The peer has it easy: each head's rows are contiguous, and it
// stores no new token.

#include <ggml.h>
#if !defined(KVTIDE_IK)
#include <ggml-cpu.h>
#endif

#include <cmath>
#include <cstring>
#include <memory>
#include <string_view>
#include <vector>

#include "bench/contender.h"

namespace kvtide::bench {
namespace {

constexpr int64_t kGraphBytes = 4 << 20;
constexpr int64_t kMaskRows = 64;  // ik_llama.cpp pads its mask to this many.

#if defined(KVTIDE_IK)
constexpr bool kNeedsMask = true;
auto Widener(ggml_type type) {
  return ggml_internal_get_type_traits(type).to_float;
}
auto Narrower(ggml_type type) {
  return ggml_internal_get_type_traits(type).from_float_ref;
}
ggml_cplan Plan(ggml_cgraph* graph) { return ggml_graph_plan(graph, 1); }
#else
constexpr bool kNeedsMask = false;
auto Widener(ggml_type type) { return ggml_get_type_traits(type)->to_float; }
auto Narrower(ggml_type type) {
  return ggml_get_type_traits(type)->from_float_ref;
}
ggml_cplan Plan(ggml_cgraph* graph) {
  ggml_cpu_init();
  return ggml_graph_plan(graph, 1, nullptr);
}
#endif

using Context = std::unique_ptr<ggml_context, decltype(&ggml_free)>;

Context NewContext(int64_t bytes) {
  return {ggml_init({.mem_size = static_cast<size_t>(bytes + kGraphBytes)}),
          ggml_free};
}

class GgmlContender final : public Contender {
 public:
  GgmlContender(const Workload& workload, ggml_type type)
      : shape_(workload.shape()),
        cache_(NewContext(2 * ggml_row_size(type, shape_.head_dim) *
                          shape_.tokens * shape_.kv_heads)),
        keys_(Filled(type, workload, &Step::keys)),
        values_(shape_.latent_dim > 0 ? keys_
                                      : Filled(type, workload, &Step::values)) {
  }

  absl::Status Attend(int /*layer*/, const Step& step) override {
    if (queries_ == nullptr || queries_->ne[2] != step.tokens) {
      BuildGraph(step.tokens);
    }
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
      Widener(tensor->type)(
          static_cast<const char*>(tensor->data) + kv_head * tensor->nb[2],
          rows.data(), std::ssize(rows));
      return rows;
    };
    return {.keys = widened(keys_), .values = widened(values_)};
  }

  bool appends() const override { return false; }

 private:
  ggml_tensor* Filled(ggml_type type, const Workload& workload,
                      const float* Step::*input) {
    const int dim = shape_.head_dim;
    ggml_tensor* tensor = ggml_new_tensor_3d(cache_.get(), type, dim,
                                             shape_.tokens, shape_.kv_heads);
    const auto narrow = Narrower(type);
    for (int64_t t = 0; t < shape_.tokens; ++t) {
      for (int h = 0; h < shape_.kv_heads; ++h) {
        narrow(workload.At(0, t, 1).*input + h * dim,
               static_cast<char*>(tensor->data) + h * tensor->nb[2] +
                   t * tensor->nb[1],
               dim);
      }
    }
    return tensor;
  }

  void BuildGraph(int64_t tokens) {
    const int64_t mask_rows = (tokens + kMaskRows - 1) / kMaskRows * kMaskRows;
    step_ = NewContext(8 * tokens * shape_.query_heads * shape_.head_dim +
                       2 * mask_rows * shape_.tokens);
    ggml_context* context = step_.get();
    queries_ = ggml_new_tensor_3d(context, GGML_TYPE_F32, shape_.head_dim,
                                  shape_.query_heads, tokens);
    ggml_tensor* mask = nullptr;
    if (kNeedsMask) {
      mask =
          ggml_new_tensor_2d(context, GGML_TYPE_F16, shape_.tokens, mask_rows);
      std::memset(mask->data, 0, ggml_nbytes(mask));
    }
    ggml_tensor* values = values_;
    if (shape_.latent_dim > 0) {
      values = ggml_view_3d(context, keys_, shape_.latent_dim, shape_.tokens,
                            shape_.kv_heads, keys_->nb[1], keys_->nb[2], 0);
    }
    output_ = ggml_flash_attn_ext(
        context, ggml_permute(context, queries_, 0, 2, 1, 3), keys_, values,
        mask, 1 / std::sqrt(static_cast<float>(shape_.head_dim)), 0, 0);
    graph_ = ggml_new_graph(context);
    ggml_build_forward_expand(graph_, output_);
    plan_ = Plan(graph_);
    work_.resize(plan_.work_size);
    plan_.work_data = work_.data();
  }

  const Shape shape_;
  const Context cache_;
  ggml_tensor* const keys_;
  ggml_tensor* const values_;
  Context step_ = {nullptr, ggml_free};
  ggml_tensor* queries_ = nullptr;
  ggml_tensor* output_ = nullptr;
  ggml_cgraph* graph_ = nullptr;
  ggml_cplan plan_{};
  std::vector<uint8_t> work_;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] MakePeer kvtide_make_peer;

Contender* kvtide_make_peer(const char* type, const Workload& workload) {
  for (int number = 0; number < GGML_TYPE_COUNT; ++number) {
    const char* name = ggml_type_name(static_cast<ggml_type>(number));
    if (name != nullptr && std::string_view(name) == type) {
      return new GgmlContender(workload, static_cast<ggml_type>(number));
    }
  }
  return nullptr;
}

}  // namespace kvtide::bench
