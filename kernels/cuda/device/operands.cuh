// How each kind of window meets the tensor cores: the types of the two
// products, and the readers of its pages.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_OPERANDS_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_OPERANDS_CUH_

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/device/slices.cuh"
#include "kernels/cuda/launch.h"

namespace kvtide::kernels::cuda {

// WithReader<D, R, As>(format, use) calls `use` with the std::type_identity of
// one that reads a page of role R for the product of role As.

template <DType T>
struct HotOperands {
  static constexpr int kKind = kPlainKind;
  static constexpr DType kKeys = T;
  static constexpr DType kValues = T;
  static constexpr int kTerms = 1;

  template <int D, Role R, Role As = R, typename Use>
  static KVTIDE_DEVICE void WithReader(Format /*format*/, Use use) {
    use(std::type_identity<
        std::conditional_t<As == Role::kKeys, HotKeys, HotValues>>());
  }
};

struct CodedOperands {
  static constexpr int kKind = kCodedKind;
  static constexpr DType kKeys = DType::kF16;
  static constexpr DType kValues = DType::kBF16;
  static constexpr int kTerms = 1;

  template <int D, Role R, Role As, int Bits>
  using Reader = std::type_identity<std::conditional_t<
      As == Role::kKeys, TideKeys<D, Bits, R>, TideValues<D, Bits>>>;

  template <int D, Role R, Role As = R, typename Use>
  static KVTIDE_DEVICE void WithReader(Format format, Use use) {
    if (format == Format::kTide2) {
      use(Reader<D, R, As, 2>());
    } else if (format == Format::kTide4) {
      use(Reader<D, R, As, 4>());
    } else {
      use(Reader<D, R, As, 8>());
    }
  }
};

// For any pages at all. Each number is the sum of two bf16 *terms*, which keeps
// 16 of its bits and all of its range.
struct GeneralOperands {
  static constexpr int kKind = -1;  // Known only when it runs.
  static constexpr DType kKeys = DType::kBF16;
  static constexpr DType kValues = DType::kBF16;
  static constexpr int kTerms = 2;
};

// Calls `use` with the operands of a kind that is not left to kGeneral.
template <typename Use>
KVTIDE_DEVICE void WithOperands(const Part& part, int kind, Use use) {
  if (kind == kCodedKind) {
    use(CodedOperands());
  } else if (part.queries.dtype == DType::kF16) {
    use(HotOperands<DType::kF16>());
  } else {
    use(HotOperands<DType::kBF16>());
  }
}

// The pairs whose sum is nearest to two numbers.
template <DType T, int Terms>
KVTIDE_DEVICE Pack<uint32_t, Terms> MakeTerms(float first, float second) {
  const uint32_t pair = MakePair<T>(first, second);
  if constexpr (Terms == 1) {
    return {pair};
  } else {
    return {pair, MakePair<T>(first - HalfOfBF16Pair(pair, 0),
                              second - HalfOfBF16Pair(pair, 1))};
  }
}

// The two terms of a slice of any page. They pass through a warp's shared
// memory only so that the loop need not be unrolled.
using SliceTerms = Line[2][4][kLanes];

template <int D, Role As>
KVTIDE_DEVICE void ReadTerms(const ShapedPage& of, int slice, SliceTerms& room,
                             Slice (&terms)[2]) {
  const bool keys = As == Role::kKeys;
  float previous = 0;
  KVTIDE_NO_UNROLL
  for (int i = 0; i < 32; ++i) {
    const int line = 4 * Quad() + i / 8;
    const int along = 8 * InQuad() + i % 8;
    const int token = keys ? line : along;
    const float number =
        token < of.tokens
            ? Element<D>(of, token,
                         kSliceChannels * slice + (keys ? along : line))
            : 0;
    if (i % 2 != 0) {
      const auto pairs = MakeTerms<DType::kBF16, 2>(previous, number);
      room[0][i / 8][Lane()].at[i % 8 / 2] = pairs.at[0];
      room[1][i / 8][Lane()].at[i % 8 / 2] = pairs.at[1];
    }
    previous = number;
  }
  KVTIDE_UNROLL
  for (int i = 0; i < 8; ++i) {
    terms[i / 4].lines[i % 4] = room[i / 4][i % 4][Lane()];
  }
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_OPERANDS_CUH_
