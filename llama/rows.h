// Where a layer's keys and values lie in llama.cpp's tensors.

#ifndef KVTIDE_LLAMA_ROWS_H_
#define KVTIDE_LLAMA_ROWS_H_

#include <cstddef>
#include <cstdint>

#include "c/kvtide.h"

namespace kvtide::llama {

enum class Role : uint8_t { kKeys, kValues };

// A tensor is [tokens, heads, width], and these are some of its channels.
struct RowPlace {
  kvtide_array In(const std::byte* rows, int32_t dtype) const {
    return {rows + first * (dtype == KVTIDE_F32 ? 4 : 2), dtype, heads * width,
            width};
  }

  Role tensor;
  int64_t heads;
  int64_t width;
  int64_t first;
  int64_t dim;
};

// A latent layer has only a tensor of keys: the latent, and then the rest.
inline RowPlace PlaceOf(const kvtide_layer& layer, Role role) {
  const bool keys = role == Role::kKeys;
  const int dim = keys ? layer.head_dim : layer.value_dim;
  if (layer.latent == 0) return {role, layer.kv_heads, dim, 0, dim};
  return {Role::kKeys, layer.kv_heads, layer.value_dim + layer.head_dim,
          keys ? layer.value_dim : 0, dim};
}

}  // namespace kvtide::llama

#endif  // KVTIDE_LLAMA_ROWS_H_
