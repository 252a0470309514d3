// Non-owning views of pages. They are plain data, so that a back end can hand
// them to a device as they are.

#ifndef KVTIDE_KERNELS_PAGE_H_
#define KVTIDE_KERNELS_PAGE_H_

#include <cstddef>
#include <cstdint>

#include "kernels/tokens.h"

namespace kvtide::kernels {

class Rope;
struct Nvm;

inline constexpr int kPageTokens = 32;
inline constexpr int kMaxDim = 512;  // Of a key or a value.
inline constexpr int kMaxQueryDim = 2 * kMaxDim;

template <typename T>
constexpr T CeilDiv(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
constexpr T RoundUp(T value, T multiple) {
  return CeilDiv(value, multiple) * multiple;
}

// The width of a row once it is padded with zeros for vector arithmetic.
constexpr int PaddedDim(int dim) { return RoundUp(dim, 8); }

// A row of the table in format.cc. Only the formats that have kernels of their
// own are named here. The hot ones mirror DType.
enum class Format : uint8_t {
  kF16,
  kBF16,
  kF32,
  kTide8,
  kTide4,
  kTide2,
  kInt2,
};

constexpr bool IsHot(Format format) { return format <= Format::kF32; }
constexpr Format HotFormat(DType dtype) { return static_cast<Format>(dtype); }
constexpr DType HotDType(Format format) { return static_cast<DType>(format); }

enum class Role : uint8_t { kKeys, kValues };

// The basis in which a format holds its rows. Attention rotates the query once
// and the output once, and never a page.
enum class Basis : uint8_t { kPlain, kRotated };

// The keys or the values of up to kPageTokens tokens of one KV head. Codes and
// scales lie apart: the sizes of codes are then simple fractions of a hot page,
// and pack into small extents with nothing left over.
struct Page {
  std::byte* codes = nullptr;
  std::byte* scales = nullptr;  // Warm formats only.
  // Hot formats only. With 0, every token has the same row.
  int64_t row_bytes = 0;
  Format format = Format::kF32;
};

// What a codec must know about a page besides its address.
struct PageShape {
  Role role = Role::kKeys;
  int tokens = kPageTokens;
  int dim = 0;
  int64_t position = 0;        // Of the first token.
  const Rope* rope = nullptr;  // How the keys were rotated, if that is known.
  const Nvm* nvm = nullptr;    // Null for the defaults.
};

// The caller's rows of one head, from `token` on, seen as a hot page. The page
// must only be read.
constexpr Page CallerPage(const Tokens& rows, int64_t token, int head) {
  return {.codes = const_cast<std::byte*>(rows.Row(token, head)),
          .row_bytes = rows.token_stride * ElementBytes(rows.dtype),
          .format = HotFormat(rows.dtype)};
}

// Consecutive tokens of one KV head: a window, or a part of one.
struct WindowView {
  const Page& page(Role role) const {
    return role == Role::kKeys ? keys : values;
  }
  float noise(Role role) const {
    return role == Role::kKeys ? key_noise : value_noise;
  }

  Page keys;
  Page values;
  int64_t position = 0;
  int tokens = 0;
  // The variance of the error in each channel of its keys, if logits are to be
  // lowered by as much as that raises their exponentials on average.
  float key_noise = 0;
  float value_noise = 0;  // The same, where values enter the logits.
};

// The rows of its values that must be read: one, if all its tokens share it.
constexpr int DistinctRows(const WindowView& window) {
  return IsHot(window.values.format) && window.values.row_bytes == 0
             ? 1
             : window.tokens;
}

// Both addresses are aligned to 16 bytes.
struct BlockCopy {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  int64_t bytes = 0;
};

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_PAGE_H_
