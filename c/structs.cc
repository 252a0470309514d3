#include "c/structs.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <tuple>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "cachemgr/fields.h"
#include "cachemgr/setup.h"
#include "replay/io/files.h"
#include "replay/io/profile.h"

namespace kvtide::c {
namespace {

static_assert(static_cast<int>(DType::kF16) == KVTIDE_F16 &&
              static_cast<int>(DType::kBF16) == KVTIDE_BF16 &&
              static_cast<int>(DType::kF32) == KVTIDE_F32);

// Every struct has had one size so far. One that grows must go on taking its
// earlier sizes here, with the defaults for the fields that those lack.
template <typename Struct>
absl::Status CheckSize(const char* name, const Struct* given) {
  KVTIDE_RETURN_IF_ERROR(CheckNotNull(name, given));
  if (given->struct_size == sizeof(Struct)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "the struct_size of ", name, " is ", given->struct_size, ", but must be ",
      sizeof(Struct),
      "; start from its _INIT macro, and use a library as new as the header"));
}

void Take(const char* text, std::string& option) {
  if (text != nullptr) option = text;
}

absl::StatusOr<LayerOptions> ToLayer(const kvtide_layer& given) {
  KVTIDE_RETURN_IF_ERROR(CheckSize("a layer", &given));
  LayerOptions layer = {given.query_heads,   given.kv_heads, given.head_dim,
                        given.value_dim,     given.scale,    given.soft_cap,
                        given.sliding_window};
  layer.attention_chunk = given.attention_chunk;
  layer.latent = given.latent != 0;
  if (given.shares_layer != -1) layer.shares_layer = given.shares_layer;
  if (given.sink_logits != nullptr && given.query_heads > 0) {
    layer.sink_logits.assign(given.sink_logits,
                             given.sink_logits + given.query_heads);
  }
  if (given.rope_frequency_count > 0) {
    const float* first = given.rope_frequencies;
    KVTIDE_RETURN_IF_ERROR(CheckNotNull("rope_frequencies", first));
    layer.rope_frequencies.assign(first, first + given.rope_frequency_count);
  }
  return layer;
}

absl::StatusOr<Profile> ToProfile(const kvtide_cache_options& given) {
  const auto file = replay::ReadProfile(given.profile);
  KVTIDE_RETURN_IF_ERROR(replay::About(given.profile, file.status()));
  if (given.layer_numbers == nullptr) return file->whole;
  return file->For({given.layer_numbers, given.layer_count});
}

template <typename Void>
TokensView<Void> ToView(const kvtide_array& array, int64_t tokens, int heads,
                        int dim) {
  auto view = TokensView<Void>::Dense(const_cast<void*>(array.data),
                                      static_cast<DType>(array.dtype), tokens,
                                      heads, dim);
  if (array.token_stride != 0 || array.head_stride != 0) {
    view.token_stride = array.token_stride;
    view.head_stride = array.head_stride;
  }
  return view;
}

}  // namespace

absl::Status CheckNotNull(const char* name, const void* pointer) {
  if (pointer != nullptr) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(name, " is NULL"));
}

absl::StatusOr<Pool> CreatePool(const kvtide_pool_options* given) {
  PoolOptions options;
  if (given == nullptr) return Pool::Create(options);
  KVTIDE_RETURN_IF_ERROR(CheckSize("options", given));
  Take(given->device, options.device);
  Take(given->kernels, options.kernels);
  options.threads = std::clamp<int64_t>(given->threads, INT32_MIN, INT32_MAX);
  if (given->max_bytes != 0) options.max_bytes = given->max_bytes;
  if (given->run == nullptr) return Pool::Create(options);
  using Work = absl::FunctionRef<void()>;
  return PoolOnLentThreads(
      options,
      [run = given->run, context = given->run_context](int threads, Work work) {
        run(
            context, threads, [](void* task) { (*static_cast<Work*>(task))(); },
            &work);
      });
}

absl::StatusOr<CacheOptions> ToOptions(const kvtide_cache_options* given) {
  KVTIDE_RETURN_IF_ERROR(CheckSize("options", given));
  if (given->layer_count > kMaxLayers) {
    return absl::InvalidArgumentError(
        absl::StrCat("layer_count is ", given->layer_count,
                     ", but must be at most ", kMaxLayers));
  }
  CacheOptions options = {.max_tokens = given->max_tokens,
                          .rewind_tokens = given->rewind_tokens};
  for (size_t l = 0; l < given->layer_count; ++l) {
    KVTIDE_RETURN_IF_ERROR(CheckNotNull("layers", given->layers));
    KVTIDE_ASSIGN_OR_RETURN(options.layers.emplace_back(),
                            ToLayer(given->layers[l]));
  }
  Take(given->budget, options.budget);
  Take(given->policy, options.policy);
  Take(given->kv_types, options.kv_types);
  Take(given->model_id, options.model_id);
  Take(given->backing, options.backing);
  Take(given->backing_limit, options.backing_limit);
  Take(given->nvm_noise, options.nvm_noise);
  if (given->sink_tokens != -1) options.sink_tokens = given->sink_tokens;
  if (given->recent_tokens != -1) options.recent_tokens = given->recent_tokens;
  if (given->hot_dtype != nullptr) {
    KVTIDE_ASSIGN_OR_RETURN(options.hot_dtype,
                            DTypeNamed("hot_dtype", given->hot_dtype));
  }
  if (given->profile != nullptr) {
    KVTIDE_ASSIGN_OR_RETURN(options.profile, ToProfile(*given));
  }
  return options;
}

absl::Status CheckRequests(const kvtide_request* requests, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    KVTIDE_RETURN_IF_ERROR(CheckSize("requests", requests + i));
  }
  return absl::OkStatus();
}

absl::StatusOr<AttendRequest> ToRequest(const kvtide_request& given,
                                        Cache* cache,
                                        const LayerOptions& layer) {
  for (const kvtide_array& array :
       {given.queries, given.keys, given.values, given.output}) {
    if (array.dtype < KVTIDE_F16 || array.dtype > KVTIDE_F32) {
      return absl::InvalidArgumentError(
          absl::StrCat("a dtype is ", array.dtype,
                       ", but must be KVTIDE_F16, KVTIDE_BF16 or KVTIDE_F32"));
    }
  }
  const int64_t n = given.tokens;
  return AttendRequest{
      cache,
      ToView<const void>(given.queries, n, layer.query_heads,
                         layer.query_dim()),
      {ToView<const void>(given.keys, n, layer.kv_heads, layer.head_dim),
       ToView<const void>(given.values, n, layer.kv_heads, layer.value_dim)},
      ToView<void>(given.output, n, layer.query_heads, layer.value_dim)};
}

absl::Status WriteStats(const CacheStats& stats, kvtide_stats* to) {
  KVTIDE_RETURN_IF_ERROR(CheckSize("stats", to));
  // It has the fields of the table, in their order.
  std::array<int64_t, std::tuple_size_v<decltype(kFields<CacheStats>)>> values;
  static_assert(sizeof(*to) == sizeof(size_t) + sizeof(values));
  size_t next = 0;
  ForEachField<CacheStats>(
      [&](const char* /*name*/, auto field) { values[next++] = stats.*field; });
  std::memcpy(reinterpret_cast<char*>(to) + sizeof(size_t), values.data(),
              sizeof(values));
  return absl::OkStatus();
}

}  // namespace kvtide::c
