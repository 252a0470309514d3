// Reading a page of any format. The layouts are the CPU's; see formats/.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_PAGES_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_PAGES_CUH_

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numbers>

#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/formats/tide_layout.h"
#include "kernels/half.h"

namespace kvtide::kernels::cuda {

template <typename T>
KVTIDE_DEVICE T Load(const std::byte* array, int64_t index = 0) {
  return At(reinterpret_cast<const T*>(array), index);
}
template <typename T>
KVTIDE_DEVICE void Store(std::byte* array, int64_t index, const T& value) {
  At(reinterpret_cast<T*>(array), index) = value;
}

KVTIDE_DEVICE float LoadNumber(const std::byte* row, DType dtype, int channel) {
  if (dtype == DType::kF32) return Load<float>(row, channel);
  const auto bits = Load<uint16_t>(row, channel);
  return dtype == DType::kF16 ? WidenF16(bits) : FromBF16(bits);
}

// It saturates, and so turns NaN into the lowest number.
KVTIDE_DEVICE uint16_t NarrowF16(float value) {
  return static_cast<uint16_t>(
      MakePair<DType::kF16>(fminf(fmaxf(value, -kMaxF16), kMaxF16), 0));
}
KVTIDE_DEVICE uint16_t NarrowBF16(float value) {
  return static_cast<uint16_t>(MakePair<DType::kBF16>(value, 0));
}

KVTIDE_DEVICE void StoreNumber(std::byte* row, DType dtype, int channel,
                               float value) {
  if (dtype == DType::kF32) return Store(row, channel, value);
  Store(row, channel,
        dtype == DType::kF16 ? NarrowF16(value) : NarrowBF16(value));
}

KVTIDE_DEVICE float TideScale(const Page& page, int token) {
  return FromBF16(Load<uint16_t>(page.scales, token));
}

KVTIDE_DEVICE float TideMean(const Page& page, int channel) {
  return Load<float>(page.scales + kTideMeanScaleOffset) *
         Load<int8_t>(page.scales + kTideMeanOffset, channel);
}

// Turns the channels `pair` and `pair + rope.pairs` as RoPE does at `position`;
// a negative position undoes it.
KVTIDE_DEVICE void Turn(const RopeTable& rope, int pair, int64_t position,
                        float& x, float& y) {
  // Whole turns go in double: a float would lose the angle at long range.
  const double turns = static_cast<double>(position) *
                       At(rope.frequencies, pair) * (std::numbers::inv_pi / 2);
  float sine = 0;
  float cosine = 0;
  SinCos(static_cast<float>(turns - rint(turns)), sine, cosine);
  const float turned = x * cosine - y * sine;
  y = y * cosine + x * sine;
  x = turned;
}

// As it was coded: a key is still without its RoPE.
template <int D>
KVTIDE_DEVICE float Int2Element(const ShapedPage& of, int token, int channel) {
  const bool keys = of.role == Role::kKeys;
  const int group = keys ? channel : token;
  const int code =
      Load<uint8_t>(of.page.codes, token / 4 * D + channel) >> token % 4 * 2 &
      3;
  return static_cast<float>(code) *
             WidenF16(Load<uint16_t>(of.page.scales, group)) +
         WidenF16(
             Load<uint16_t>(of.page.scales, (keys ? D : of.tokens) + group));
}

// One number of any page, in its codec's basis: rotated if it is a tide page.
template <int D>
KVTIDE_DEVICE float Element(const ShapedPage& of, int token, int channel) {
  const Page& page = of.page;
  const bool keys = of.role == Role::kKeys;
  if (IsHot(page.format)) {
    return LoadNumber(page.codes + token * page.row_bytes,
                      HotDType(page.format), channel);
  }
  if (IsTide(page.format)) {
    const int bits = TideBits(page.format);
    const CodeSlot slot = TideSlot(of.role, bits, D, token, channel);
    const int code =
        Load<uint8_t>(page.codes, slot.byte) >> slot.shift & ((1 << bits) - 1);
    return (static_cast<float>(code) - TideCenter(bits)) *
               TideScale(page, token) +
           (keys ? TideMean(page, channel) : 0);
  }
  const int pairs = keys ? of.rope.pairs : 0;
  if (channel >= 2 * pairs) return Int2Element<D>(of, token, channel);
  const int pair = channel < pairs ? channel : channel - pairs;
  float x = Int2Element<D>(of, token, pair);
  float y = Int2Element<D>(of, token, pair + pairs);
  Turn(of.rope, pair, of.position + token, x, y);
  return channel < pairs ? x : y;
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_PAGES_CUH_
