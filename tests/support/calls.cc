#include "tests/support/calls.h"

#include <span>

#include "base/status_macros.h"

namespace kvtide::test {

Call Call::Gaussian(const LayerOptions& layer, int64_t tokens, Random& random) {
  return {Rows::Gaussian(tokens, layer.query_heads, layer.query_dim(), random),
          Rows::Gaussian(tokens, layer.kv_heads, layer.head_dim, random),
          Rows::Gaussian(tokens, layer.kv_heads, layer.value_dim, random),
          Rows(tokens, layer.query_heads, layer.value_dim)};
}

AttendRequest Call::For(Cache& cache) {
  AttendRequest request = {&cache,
                           queries.view(),
                           {keys.view(), values.view()},
                           output.mutable_view()};
  inputs.clear();
  on_device.clear();
  const bool on_cpu = cache.pool().device() == "cpu";
  const auto copy = [&](std::span<const std::byte> bytes) {
    on_device.push_back(
        Buffer::Create(cache.pool(), std::ssize(bytes)).value());
    on_device.back().Write(bytes);
    return on_device.back().data();
  };
  const auto give = [&](const Rows& rows, Tokens& view) {
    std::span bytes = std::as_bytes(std::span(rows.data));
    if (dtype != DType::kF32)
      bytes = inputs.emplace_back(Narrowed(rows.data, dtype));
    view.dtype = dtype;
    view.data = on_cpu ? bytes.data() : copy(bytes);
  };
  give(queries, request.queries);
  give(keys, request.fresh.keys);
  give(values, request.fresh.values);
  if (!on_cpu)
    request.output.data = copy(std::as_bytes(std::span(output.data)));
  return request;
}

absl::Status Call::Fetch() {
  if (on_device.empty()) return absl::OkStatus();
  return on_device.back().Read(std::as_writable_bytes(std::span(output.data)));
}

absl::Status Call::On(Cache& cache, int layer) {
  const AttendRequest request = For(cache);
  KVTIDE_RETURN_IF_ERROR(
      cache.Attend(layer, request.queries, request.fresh, request.output));
  return Fetch();
}

}  // namespace kvtide::test
