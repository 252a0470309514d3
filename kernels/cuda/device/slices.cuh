// Pages, as the right-hand side of a product on tensor cores.
//
// A warp reads a *slice* of a page: 32 channels of its 32 tokens. With
// g = lane / 4 and t = lane % 4, a lane gets four *lines* of eight numbers:
//
//   keys    line j is token 4 g + j, in the channels from 8 t on;
//   values  line j is channel 4 g + j, in the tokens from 8 t on.
//
// A product may take its terms in any order. This one lets a lane load every
// format in vectors, and gives it the logits of the tokens from 8 t on, which
// are the weights that it must bring to the values.
//
// Fetch only loads, so other work can hide the wait for Expand's input.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_SLICES_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_SLICES_CUH_

#include <bit>
#include <cmath>
#include <cstdint>

#include "kernels/cuda/device/pages.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/launch.h"

namespace kvtide::kernels::cuda {

inline constexpr int kSliceChannels = 32;

KVTIDE_DEVICE int Quad() { return Lane() / 4; }    // g
KVTIDE_DEVICE int InQuad() { return Lane() % 4; }  // t

using Line = Pack<uint32_t, 4>;  // Four pairs.
struct Slice {
  Line lines[4];
};

// A lane's share of a slice, as it was loaded.
struct Fetched {
  template <int N>
  KVTIDE_DEVICE void Load(int first, const std::byte* from) {
    const auto loaded = cuda::Load<Pack<uint32_t, N>>(from);
    KVTIDE_UNROLL
    for (int i = 0; i < N; ++i) words[first + i] = loaded.at[i];
  }

  uint32_t words[16];
};

inline constexpr uint32_t kLowHalves = 0x5410;
inline constexpr uint32_t kHighHalves = 0x7632;

KVTIDE_DEVICE float HalfOfBF16Pair(uint32_t pair, int half) {
  return std::bit_cast<float>(half == 0 ? pair << 16 : pair & 0xffff0000U);
}

// A power of two that takes magnitudes up to a bound near the top of f16.
struct Stretch {
  KVTIDE_DEVICE explicit Stretch(float bound) {
    const uint32_t exponent =
        std::bit_cast<uint32_t>(LargerMagnitude(bound, 0x1p-100F)) &
        0x7f800000U;
    factor = std::bit_cast<float>((267U << 23) - exponent);
    inverse = std::bit_cast<float>(exponent - (13U << 23));
  }

  float factor;
  float inverse;
};

// The numbers for MarkPath.
template <Role R, int Bits>
inline constexpr int kFetchMark = (R == Role::kKeys ? 0x100 : 0x200) + Bits;
template <Role R, int Bits>
inline constexpr int kExpandMark = kFetchMark<R, Bits> + 0x1000;
inline constexpr int kWalkMark = 1;
inline constexpr int kWeighMark = 2;

// A reader is made from any one slice of its page, and expands them all. Its
// numbers times `factor()` are the page's.

// A row past a hot page's last repeats that one, and gets no weight.
KVTIDE_DEVICE const std::byte* HotRow(const ShapedPage& of, int token) {
  return of.page.codes +
         (token < of.tokens ? token : of.tokens - 1) * of.page.row_bytes;
}

struct HotKeys {
  static KVTIDE_DEVICE Fetched Fetch(const ShapedPage& of, int slice) {
    MarkPath<kFetchMark<Role::kKeys, 16>>();
    Fetched raw;
    KVTIDE_UNROLL
    for (int j = 0; j < 4; ++j) {
      raw.Load<4>(4 * j,
                  HotRow(of, 4 * Quad() + j) + 64 * slice + 16 * InQuad());
    }
    return raw;
  }

  KVTIDE_DEVICE explicit HotKeys(const Fetched& /*raw*/) {
    MarkPath<kExpandMark<Role::kKeys, 16>>();
  }
  KVTIDE_DEVICE float factor() const { return 1; }

  KVTIDE_DEVICE Slice Expand(const Fetched& raw) const {
    Slice slice;
    KVTIDE_UNROLL
    for (int i = 0; i < 16; ++i) slice.lines[i / 4].at[i % 4] = raw.words[i];
    return slice;
  }
};

struct HotValues {
  static KVTIDE_DEVICE Fetched Fetch(const ShapedPage& of, int slice) {
    MarkPath<kFetchMark<Role::kValues, 16>>();
    Fetched raw;
    KVTIDE_UNROLL
    for (int i = 0; i < 8; ++i) {
      raw.Load<2>(2 * i,
                  HotRow(of, 8 * InQuad() + i) + 64 * slice + 8 * Quad());
    }
    return raw;
  }

  KVTIDE_DEVICE explicit HotValues(const Fetched& /*raw*/) {
    MarkPath<kExpandMark<Role::kValues, 16>>();
  }
  KVTIDE_DEVICE float factor() const { return 1; }

  KVTIDE_DEVICE Slice Expand(const Fetched& raw) const {
    Slice slice;
    KVTIDE_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int j = i / 4;
      const int first = i % 4 * 4 + j / 2;
      slice.lines[j].at[i % 4] =
          PickBytes(raw.words[first], raw.words[first + 2],
                    j % 2 == 0 ? kLowHalves : kHighHalves);
    }
    return slice;
  }
};

inline constexpr uint32_t kBothHalves = 0x10001;

// Twice the code that lies at `shift` in each byte. Twice their center is then
// a whole number.
template <int Bits>
KVTIDE_DEVICE uint32_t DoubledCodes(uint32_t word, int shift) {
  return RotateRight(word, shift + 31) & ((2U << Bits) - 2) * 0x01010101U;
}

// Pair `half` of four bytes, each in the low byte of a number whose high byte
// is `high`.
KVTIDE_DEVICE uint32_t SpreadBytes(uint32_t bytes, int half, uint32_t high) {
  return PickBytes(bytes, high, half == 0 ? 0x4140 : 0x4342);
}

// Keys become f16, stretched to fit it. Their mean can dwarf the rest, so bf16
// would be too coarse. With R as values, it reads a latent, which has no mean.
template <int D, int Bits, Role R>
class TideKeys {
 public:
  static KVTIDE_DEVICE Fetched Fetch(const ShapedPage& of, int slice) {
    const int channel = 8 * InQuad();
    const std::byte* codes =
        of.page.codes + TideSlot(R, Bits, D, 4 * Quad(), channel).byte +
        TideSlot(R, Bits, D, 0, kSliceChannels).byte * slice;
    MarkPath<kFetchMark<Role::kKeys, Bits>>();
    Fetched raw = {};
    if constexpr (Bits == 8) {
      KVTIDE_UNROLL
      for (int j = 0; j < 4; ++j) raw.Load<2>(2 * j, codes + j * D);
    } else {
      raw.Load<4>(0, codes);
      raw.Load<4>(4, codes + TideSlot(R, Bits, D, 0, 4).byte);
    }
    raw.Load<2>(kScales, of.page.scales + 8 * Quad());
    if (R == Role::kValues) return raw;
    const std::byte* mean =
        of.page.scales + kTideMeanOffset + kSliceChannels * slice + channel;
    raw.Load<1>(kMean, mean);
    raw.Load<1>(kMean + 1, mean + 4);
    raw.Load<1>(kMeanScale, of.page.scales + kTideMeanScaleOffset);
    return raw;
  }

  KVTIDE_DEVICE explicit TideKeys(const Fetched& raw) {
    MarkPath<kExpandMark<Role::kKeys, Bits>>();
    float scales[4];
    float largest = 0;
    KVTIDE_UNROLL
    for (int j = 0; j < 4; ++j) {
      scales[j] = HalfOfBF16Pair(raw.words[kScales + j / 2], j % 2);
      largest = fmaxf(largest, scales[j]);
    }
    const auto mean_scale = std::bit_cast<float>(raw.words[kMeanScale]);
    const Stretch stretch(
        LargestMagnitude(127 * mean_scale + TideCenter(Bits) * largest));
    factor_ = stretch.inverse;
    mean_scale_ = mean_scale * stretch.factor;
    KVTIDE_UNROLL
    for (int j = 0; j < 4; ++j) {
      const float scale = scales[j] * stretch.factor;
      scales_[j] = MakePair<DType::kF16>(scale, scale);
    }
  }

  KVTIDE_DEVICE float factor() const { return factor_; }

  KVTIDE_DEVICE Slice Expand(const Fetched& raw) const {
    Slice slice;
    KVTIDE_UNROLL
    for (int p = 0; p < 4; ++p) {
      const uint32_t levels = raw.words[kMean + p / 2] >> p % 2 * 16;
      const uint32_t mean =
          MakePair<DType::kF16>(mean_scale_ * static_cast<int8_t>(levels),
                                mean_scale_ * static_cast<int8_t>(levels >> 8));
      KVTIDE_UNROLL
      for (int j = 0; j < 4; ++j) {
        slice.lines[j].at[p] = PairFma<DType::kF16>(
            Centered(CodesOf(raw, j, p), p % 2), scales_[j], mean);
      }
    }
    return slice;
  }

 private:
  // A word whose half p % 2 has pair p of line j.
  static KVTIDE_DEVICE uint32_t CodesOf(const Fetched& raw, int j, int p) {
    if (Bits == 8) return raw.words[2 * j + p / 2];
    // A word of keys is four channels of a token. One of values is the reverse.
    const uint32_t word =
        R == Role::kKeys ? raw.words[p / 2 * 4 + j]
                         : PickBytes(raw.words[2 * p], raw.words[2 * p + 1],
                                     0x4040 + 0x1111 * j);
    return DoubledCodes<Bits>(word, TideSlot(R, Bits, D, 4 * Quad(), 0).shift);
  }

  // Exact. Narrow codes come doubled: with 0x60 above it, a byte b reads as
  // 512 + b / 2.
  static KVTIDE_DEVICE uint32_t Centered(uint32_t codes, int half) {
    constexpr uint32_t kTwos = 0x4000 * kBothHalves;
    constexpr uint32_t kOnes = 0x3c00 * kBothHalves;
    if constexpr (Bits == 8) {
      constexpr uint32_t kWhole = (0xe400 + 128) * kBothHalves;  // -1024 - 128
      constexpr uint32_t kHalves = 0x3800 * kBothHalves;
      return PairFma<DType::kF16>(
          PairFma<DType::kF16>(SpreadBytes(codes, half, 0x60), kTwos, kWhole),
          kOnes, kHalves);
    } else {
      constexpr uint32_t kCenter = (0xe000 + (1 << Bits) - 1) * kBothHalves;
      return PairFma<DType::kF16>(SpreadBytes(codes, half, 0x60), kOnes,
                                  kCenter);
    }
  }

  static constexpr int kScales = 8;
  static constexpr int kMean = 10;
  static constexpr int kMeanScale = 12;

  float factor_;
  float mean_scale_;
  uint32_t scales_[4];
};

// Values become bf16, which has the range of their scales.
template <int D, int Bits>
class TideValues {
 public:
  static KVTIDE_DEVICE Fetched Fetch(const ShapedPage& of, int slice) {
    const std::byte* codes =
        of.page.codes +
        TideSlot(Role::kValues, Bits, D, 8 * InQuad(), 4 * Quad()).byte +
        TideSlot(Role::kValues, Bits, D, 0, kSliceChannels).byte * slice;
    MarkPath<kFetchMark<Role::kValues, Bits>>();
    Fetched raw;
    if constexpr (Bits == 8) {
      KVTIDE_UNROLL
      for (int i = 0; i < 8; ++i) raw.Load<1>(i, codes + i * D);
    } else {
      raw.Load<4>(0, codes);
    }
    raw.Load<4>(kScales, of.page.scales + 16 * InQuad());
    return raw;
  }

  KVTIDE_DEVICE explicit TideValues(const Fetched& raw) {
    MarkPath<kExpandMark<Role::kValues, Bits>>();
    KVTIDE_UNROLL
    for (int p = 0; p < 4; ++p) scales_[p] = raw.words[kScales + p];
  }

  KVTIDE_DEVICE float factor() const { return 1; }

  KVTIDE_DEVICE Slice Expand(const Fetched& raw) const {
    Slice slice;
    KVTIDE_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int j = i / 4;
      const int p = i % 4;
      slice.lines[j].at[p] =
          PairFma<DType::kBF16>(Centered(raw, j, p), scales_[p], kMinusZeros);
    }
    return slice;
  }

 private:
  static constexpr int kScales = 8;
  static constexpr uint32_t kMinusZeros = 0x8000 * kBothHalves;

  // Exact.
  static KVTIDE_DEVICE uint32_t Centered(const Fetched& raw, int j, int p) {
    if constexpr (Bits == 8) {
      // As the second byte of 2^15, a code adds itself.
      const auto centered = [&](int token) {
        return std::bit_cast<float>(
                   PickBytes(raw.words[token], 0x47000000, 0x7404 | j << 4)) -
               (0x1p15F + TideCenter(8));
      };
      return MakePair<DType::kBF16>(centered(2 * p), centered(2 * p + 1));
    } else {
      // With 0x43 above it, a byte b reads as 128 + b.
      constexpr uint32_t kHalves = 0x3f00 * kBothHalves;
      constexpr uint32_t kCenter = (0xc280 + (1 << Bits) - 1) * kBothHalves;
      const int shift =
          TideSlot(Role::kValues, Bits, D, 8 * InQuad(), 0).shift +
          p / 2 * Bits;
      return PairFma<DType::kBF16>(
          SpreadBytes(DoubledCodes<Bits>(raw.words[j], shift), p % 2, 0x43),
          kHalves, kCenter);
    }
  }

  uint32_t scales_[4];
};

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_SLICES_CUH_
