// q8_0, q5_1 and q4_0: ggml's blocks of 32 channels, byte for byte, row after
// row. Each begins with an f16 step.
//
//   q8_0: step, 32 int8.
//   q5_1: step, f16 minimum, 32 fifth bits, 16 bytes of nibbles.
//   q4_0: step, 16 bytes of nibbles.
//
// Byte j of the nibbles holds channel j low, and channel j + 16 high.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/format.h"
#include "kernels/half.h"

namespace kvtide::kernels {
namespace {

constexpr int kBlock = 32;

float Reciprocal(float step) { return std::fabs(step) < 1e-30F ? 0 : 1 / step; }

// The first channel of the greatest magnitude.
float Extreme(const float* x) {
  return *std::max_element(x, x + kBlock, [](float a, float b) {
    return std::fabs(a) < std::fabs(b);
  });
}

void PackNibbles(const int* codes, std::byte* to) {
  for (int j = 0; j < kBlock / 2; ++j) {
    to[j] = static_cast<std::byte>((codes[j] & 15) | (codes[j + 16] & 15) << 4);
  }
}

void UnpackNibbles(const std::byte* from, int* codes) {
  for (int j = 0; j < kBlock / 2; ++j) {
    codes[j] = static_cast<int>(from[j]) & 15;
    codes[j + 16] = static_cast<int>(from[j]) >> 4;
  }
}

struct Q8 {
  static constexpr int kBytes = 34;

  static void Encode(const float* x, std::byte* block) {
    const float step = std::fabs(Extreme(x)) / 127;
    StoreAt(block, 0, ToF16(step));
    for (int c = 0; c < kBlock; ++c) {
      StoreAt(block + 2, c,
              static_cast<int8_t>(std::round(x[c] * Reciprocal(step))));
    }
  }

  static void Decode(const std::byte* block, float step, float* x) {
    for (int c = 0; c < kBlock; ++c)
      x[c] = step * static_cast<float>(LoadAt<int8_t>(block + 2, c));
  }
};

struct Q5 {
  static constexpr int kBytes = 24;

  static void Encode(const float* x, std::byte* block) {
    const auto [low, high] = std::minmax_element(x, x + kBlock);
    const float step = (*high - *low) / 31;
    int codes[kBlock];
    uint32_t fifths = 0;
    for (int c = 0; c < kBlock; ++c) {
      codes[c] = std::min(31, static_cast<int>(std::trunc(
                                  (x[c] - *low) * Reciprocal(step) + 0.5F)));
      fifths |= static_cast<uint32_t>(codes[c] >> 4) << c;
    }
    StoreAt(block, 0, ToF16(step));
    StoreAt(block, 1, ToF16(*low));
    StoreAt(block, 1, fifths);
    PackNibbles(codes, block + 8);
  }

  static void Decode(const std::byte* block, float step, float* x) {
    const float low = FromF16(LoadAt<uint16_t>(block, 1));
    const auto fifths = LoadAt<uint32_t>(block, 1);
    int codes[kBlock];
    UnpackNibbles(block + 8, codes);
    for (int c = 0; c < kBlock; ++c) {
      x[c] = step * static_cast<float>(codes[c] +
                                       ((fifths & kBits[c]) != 0 ? 16 : 0)) +
             low;
    }
  }

  // A table, since SSE2 has no shift that differs from lane to lane.
  static constexpr auto kBits = [] {
    std::array<uint32_t, kBlock> bits{};
    for (int c = 0; c < kBlock; ++c) bits[c] = 1U << c;
    return bits;
  }();
};

struct Q4 {
  static constexpr int kBytes = 18;

  static void Encode(const float* x, std::byte* block) {
    const float step = Extreme(x) / -8;
    int codes[kBlock];
    for (int c = 0; c < kBlock; ++c) {
      codes[c] = std::min(15, static_cast<int>(x[c] * Reciprocal(step) + 8.5F));
    }
    StoreAt(block, 0, ToF16(step));
    PackNibbles(codes, block + 2);
  }

  static void Decode(const std::byte* block, float step, float* x) {
    int codes[kBlock];
    UnpackNibbles(block + 2, codes);
    for (int c = 0; c < kBlock; ++c)
      x[c] = step * static_cast<float>(codes[c] - 8);
  }
};

int Blocks(const PageShape& shape) { return shape.tokens * shape.dim / kBlock; }

template <typename Block>
constexpr Codec kCodec = {
    .basis = Basis::kPlain,
    .bytes =
        [](Format, const PageShape& shape) {
          return PageBytes{.codes = Blocks(shape) * Block::kBytes};
        },
    .encode =
        [](const Isa&, const Transcoding& move, float* tile) {
          for (int b = 0; b < Blocks(move.shape); ++b) {
            Block::Encode(tile + b * kBlock, move.to.codes + b * Block::kBytes);
          }
        },
    .decode =
        [](const Isa&, const Page& page, const PageShape& shape, float* tile) {
          for (int b = 0; b < Blocks(shape); ++b) {
            const std::byte* block = page.codes + b * Block::kBytes;
            Block::Decode(block, FromF16(LoadAt<uint16_t>(block, 0)),
                          tile + b * kBlock);
          }
        },
    .dim_multiple = kBlock,
    .has_f16_range = true};

}  // namespace

extern const Codec kQ8Codec = kCodec<Q8>;
extern const Codec kQ5Codec = kCodec<Q5>;
extern const Codec kQ4Codec = kCodec<Q4>;

}  // namespace kvtide::kernels
