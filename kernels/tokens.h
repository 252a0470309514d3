// Non-owning views of the caller's queries, keys, values and outputs.

#ifndef KVTIDE_KERNELS_TOKENS_H_
#define KVTIDE_KERNELS_TOKENS_H_

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace kvtide {

enum class DType : uint8_t { kF16, kBF16, kF32 };

constexpr int ElementBytes(DType dtype) { return dtype == DType::kF32 ? 4 : 2; }

// An array of shape [tokens, heads, dim]. The last axis is contiguous; the
// strides of the other two count elements.
template <typename Void>
struct TokensView {
  using Byte =
      std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;

  // A view of a C-contiguous array.
  static TokensView Dense(Void* data, DType dtype, int64_t tokens, int heads,
                          int dim) {
    return {data, dtype, tokens, heads, dim, int64_t{heads} * dim, dim};
  }

  constexpr Byte* Row(int64_t token, int head) const {
    return static_cast<Byte*>(data) +
           (token * token_stride + head * head_stride) * ElementBytes(dtype);
  }

  TokensView SliceTokens(int64_t first, int64_t count) const {
    return {Row(first, 0), dtype, count, heads, dim, token_stride, head_stride};
  }

  TokensView SliceHeads(int first, int count) const {
    return {Row(0, first), dtype,        tokens,     count,
            dim,           token_stride, head_stride};
  }

  Void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t tokens = 0;
  int heads = 0;
  int dim = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
};

using Tokens = TokensView<const void>;
using MutableTokens = TokensView<void>;

// The cudaStream_t on which the caller's arrays are ready, and on which work on
// them goes. Null is the default stream. The CPU ignores it.
struct Stream {
  void* handle = nullptr;
};

struct KeyValues {
  Tokens keys;
  Tokens values;
};

}  // namespace kvtide

#endif  // KVTIDE_KERNELS_TOKENS_H_
