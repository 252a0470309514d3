// One warp's products with one page, in place, for the four query heads of the
// decode kernel. For keys a lane takes a token, and for values some channels.
//
// As on the CPU, tide4 and tide2 codes are multiplied as integers, by queries
// and weights that are rounded to 8 bits.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_PAGE_PRODUCTS_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_PAGE_PRODUCTS_CUH_

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/device/pages.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/launch.h"

namespace kvtide::kernels::cuda {

template <typename T>
using PerHead = Pack<T, kDecodeRows>;

// The block's queries, scaled, in each form that some format wants.
template <int D>
struct DecodeQueries {
  PerHead<float> plain[D];
  PerHead<float> rotated[D];
  // A rotated query is about step * levels, with four channels in each word.
  PerHead<uint32_t> levels[D / 4];
  PerHead<float> step;
  PerHead<float> level_sum;
};

// A warp's own shared memory.
template <int D>
struct WarpSpace {
  Pack<uint32_t, 4> key_codes[D];  // Room for a tide4 page.
  PerHead<float> weights[kPageTokens];
  PerHead<uint32_t> weight_levels[kPageTokens / 4];  // Four tokens a word.
};

// The lane's channels of each head's output, head after head.
template <int D>
using DecodeOutput = float[kDecodeRows * D / kLanes];

template <Format F>
using FormatTag = std::integral_constant<Format, F>;

// N consecutive numbers of a page that is stored by rows, in one vector load.
// tide8 codes come without their scale.
template <Format F, int N>
KVTIDE_DEVICE Pack<float, N> LoadVector(const std::byte* row, int index) {
  if constexpr (F == Format::kF32) {
    return Load<Pack<float, N>>(row, index);
  } else {
    using Stored = std::conditional_t<F == Format::kTide8, uint8_t, uint16_t>;
    const auto stored = Load<Pack<Stored, N>>(row, index);
    Pack<float, N> numbers;
    KVTIDE_UNROLL
    for (int i = 0; i < N; ++i) {
      if constexpr (F == Format::kF16) numbers.at[i] = WidenF16(stored.at[i]);
      if constexpr (F == Format::kBF16) numbers.at[i] = FromBF16(stored.at[i]);
      if constexpr (F == Format::kTide8) {
        numbers.at[i] = stored.at[i] - TideCenter(8);
      }
    }
    return numbers;
  }
}

// Calls `use(read)`, where `read(token, i)` gives the i-th N numbers of a row.
// It is for the hot formats and int2.
template <int D, int N, typename Use>
KVTIDE_DEVICE void WithPlainReader(const ShapedPage& of, Use use) {
  const Page& page = of.page;
  const auto by_vectors = [&](auto format) {
    use([&](int token, int i) {
      return LoadVector<decltype(format)::value, N>(
          page.codes + token * page.row_bytes, i);
    });
  };
  // The caller's rows may lie anywhere.
  const bool aligned =
      (reinterpret_cast<intptr_t>(page.codes) | page.row_bytes) % 16 == 0;
  if (aligned && page.format == Format::kF16) {
    by_vectors(FormatTag<Format::kF16>());
  } else if (aligned && page.format == Format::kBF16) {
    by_vectors(FormatTag<Format::kBF16>());
  } else if (aligned && page.format == Format::kF32) {
    by_vectors(FormatTag<Format::kF32>());
  } else {
    use([&](int token, int i) {
      Pack<float, N> numbers;
      KVTIDE_UNROLL
      for (int j = 0; j < N; ++j)
        numbers.at[j] = Element<D>(of, token, i * N + j);
      return numbers;
    });
  }
}

inline constexpr int kKeyVector = 8;

template <int D, typename Read>
KVTIDE_DEVICE void MultiplyKeyRow(const PerHead<float> (&queries)[D], Read read,
                                  PerHead<float>& products) {
  for (int i = 0; i < D / kKeyVector; ++i) {
    const Pack<float, kKeyVector> key = read(Lane(), i);
    KVTIDE_UNROLL
    for (int j = 0; j < kKeyVector; ++j) {
      const PerHead<float> query = queries[i * kKeyVector + j];
      KVTIDE_UNROLL
      for (int h = 0; h < kDecodeRows; ++h) {
        products.at[h] += query.at[h] * key.at[j];
      }
    }
  }
}

template <int Bits>
inline constexpr uint32_t kCodeMask = ((1U << Bits) - 1) * 0x01010101U;

template <int D, int Bits>
KVTIDE_DEVICE void MultiplyKeyCodes(const Page& page,
                                    const DecodeQueries<D>& queries,
                                    WarpSpace<D>& space,
                                    PerHead<float>& products) {
  KVTIDE_UNROLL
  for (int i = 0; i < D * Bits / 4; i += kLanes) {
    space.key_codes[i + Lane()] =
        Load<Pack<uint32_t, 4>>(page.codes, i + Lane());
  }
  SyncWarp();
  // A word holds four channels of the lane's token, beside other tokens' bits.
  const CodeSlot first = TideSlot(Role::kKeys, Bits, D, Lane(), 0);
  const uint32_t* words =
      reinterpret_cast<const uint32_t*>(space.key_codes) + first.byte / 4;
  int32_t sums[kDecodeRows] = {};
  KVTIDE_UNROLL
  for (int i = 0; i < D / 4; ++i) {
    const uint32_t codes = words[i * Bits * 4] >> first.shift & kCodeMask<Bits>;
    const PerHead<uint32_t> levels = queries.levels[i];
    KVTIDE_UNROLL
    for (int h = 0; h < kDecodeRows; ++h) {
      sums[h] = DotSigned(levels.at[h], codes, sums[h]);
    }
  }
  KVTIDE_UNROLL
  for (int h = 0; h < kDecodeRows; ++h) {
    products.at[h] =
        queries.step.at[h] * (static_cast<float>(sums[h]) -
                              TideCenter(Bits) * queries.level_sum.at[h]);
  }
}

// Each head's product with the key of the lane's token; 0 past the last token.
template <int D>
KVTIDE_DEVICE PerHead<float> KeyProducts(const ShapedPage& keys,
                                         const DecodeQueries<D>& queries,
                                         WarpSpace<D>& space) {
  const Page& page = keys.page;
  PerHead<float> products = {};
  if (!IsTide(page.format)) {
    if (Lane() >= keys.tokens) return products;
    WithPlainReader<D, kKeyVector>(keys, [&](auto read) {
      MultiplyKeyRow<D>(queries.plain, read, products);
    });
    return products;
  }
  if (page.format == Format::kTide4) {
    MultiplyKeyCodes<D, 4>(page, queries, space, products);
  } else if (page.format == Format::kTide2) {
    MultiplyKeyCodes<D, 2>(page, queries, space, products);
  } else {
    const auto read = [&](int token, int i) {
      return LoadVector<Format::kTide8, kKeyVector>(page.codes + token * D, i);
    };
    MultiplyKeyRow<D>(queries.rotated, read, products);
  }
  // The mean can dwarf the rest, so it meets the queries unrounded.
  PerHead<float> with_mean = {};
  KVTIDE_UNROLL
  for (int c = 0; c < D; c += kLanes) {
    const float mean = TideMean(page, c + Lane());
    const PerHead<float> query = queries.rotated[c + Lane()];
    KVTIDE_UNROLL
    for (int h = 0; h < kDecodeRows; ++h) with_mean.at[h] += query.at[h] * mean;
  }
  WarpSum(with_mean.at);
  const float scale = TideScale(page, Lane());
  KVTIDE_UNROLL
  for (int h = 0; h < kDecodeRows; ++h) {
    products.at[h] = products.at[h] * scale + with_mean.at[h];
  }
  return products;
}

template <int D, typename Read>
KVTIDE_DEVICE void GatherValueRows(int tokens, const PerHead<float>& weights,
                                   Read read, WarpSpace<D>& space,
                                   DecodeOutput<D>& output) {
  constexpr int kOwn = D / kLanes;
  space.weights[Lane()] = weights;
  SyncWarp();
  for (int t = 0; t < tokens; ++t) {
    const Pack<float, kOwn> value = read(t, Lane());
    const PerHead<float> weight = space.weights[t];
    KVTIDE_UNROLL
    for (int i = 0; i < kDecodeRows * kOwn; ++i) {
      output[i] += weight.at[i / kOwn] * value.at[i % kOwn];
    }
  }
}

template <int D, int Bits>
KVTIDE_DEVICE void GatherValueCodes(const Page& page,
                                    const PerHead<float>& weights,
                                    WarpSpace<D>& space,
                                    DecodeOutput<D>& output) {
  constexpr int kOwn = D / kLanes;
  // Each of the lane's channels has Bits words, each of 8 / Bits token quads.
  const std::byte* own =
      page.codes + TideSlot(Role::kValues, Bits, D, 0, Lane() * kOwn).byte;
  Pack<uint32_t, kOwn> words[Bits];
  KVTIDE_UNROLL
  for (int i = 0; i < Bits; ++i) {
    words[i] = Load<Pack<uint32_t, kOwn>>(own + i * 32);
  }
  PerHead<float> top = weights;
  WarpMax(top.at);
  KVTIDE_UNROLL
  for (int h = 0; h < kDecodeRows; ++h) {
    const float level =
        top.at[h] > 1e-35F ? weights.at[h] * (255 / top.at[h]) : 0;
    reinterpret_cast<uint8_t*>(
        &space.weight_levels[Lane() / 4].at[h])[Lane() % 4] =
        static_cast<uint8_t>(fminf(fmaxf(level + 0.5F, 0), 255));
  }
  SyncWarp();
  uint32_t sums[kDecodeRows * kOwn] = {};
  uint32_t level_sums[kDecodeRows] = {};
  KVTIDE_UNROLL
  for (int quad = 0; quad < kPageTokens / 4; ++quad) {
    const PerHead<uint32_t> levels = space.weight_levels[quad];
    KVTIDE_UNROLL
    for (int i = 0; i < kDecodeRows * kOwn; ++i) {
      const uint32_t word = words[quad * Bits / 8].at[i % kOwn];
      sums[i] = DotUnsigned(levels.at[i / kOwn],
                            word >> quad * Bits % 8 & kCodeMask<Bits>, sums[i]);
    }
    KVTIDE_UNROLL
    for (int h = 0; h < kDecodeRows; ++h) {
      level_sums[h] = DotUnsigned(levels.at[h], 0x01010101U, level_sums[h]);
    }
  }
  KVTIDE_UNROLL
  for (int i = 0; i < kDecodeRows * kOwn; ++i) {
    const int h = i / kOwn;
    output[i] += top.at[h] * (1.0F / 255) *
                 (static_cast<float>(sums[i]) -
                  TideCenter(Bits) * static_cast<float>(level_sums[h]));
  }
}

// Adds the page's rows, with the weights that each lane has for its token, to
// the output of the page's basis.
template <int D>
KVTIDE_DEVICE void GatherPage(const ShapedPage& values, PerHead<float> weights,
                              WarpSpace<D>& space, DecodeOutput<D>& plain,
                              DecodeOutput<D>& rotated) {
  const Page& page = values.page;
  if (!IsTide(page.format)) {
    WithPlainReader<D, D / kLanes>(values, [&](auto read) {
      GatherValueRows<D>(values.tokens, weights, read, space, plain);
    });
    return;
  }
  const float scale = TideScale(page, Lane());
  KVTIDE_UNROLL
  for (float& weight : weights.at) weight *= scale;
  if (page.format == Format::kTide4) {
    GatherValueCodes<D, 4>(page, weights, space, rotated);
  } else if (page.format == Format::kTide2) {
    GatherValueCodes<D, 2>(page, weights, space, rotated);
  } else {
    const auto read = [&](int token, int i) {
      return LoadVector<Format::kTide8, D / kLanes>(page.codes + token * D, i);
    };
    GatherValueRows<D>(kPageTokens, weights, read, space, rotated);
  }
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_PAGE_PRODUCTS_CUH_
