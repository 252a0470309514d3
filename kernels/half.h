// Portable conversions between float and the two 16-bit types. They round to
// nearest, ties to even, as the hardware instructions do.

#ifndef KVTIDE_KERNELS_HALF_H_
#define KVTIDE_KERNELS_HALF_H_

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace kvtide::kernels {

inline constexpr float kMaxF16 = 65504.0F;

constexpr float FromBF16(uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

// `value` must be finite.
constexpr uint16_t ToBF16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

inline float FromF16(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t rest = (bits & 0x7fffU) << 13;
  if ((bits & 0x7c00) == 0x7c00) {
    return std::bit_cast<float>(sign | rest | 0x7f800000U);
  }
  if ((bits & 0x7c00) == 0) {
    const float subnormal = static_cast<float>(bits & 0x3ff) * 0x1p-24F;
    return sign != 0 ? -subnormal : subnormal;
  }
  return std::bit_cast<float>(sign | (rest + (112U << 23)));
}

// `value` must be finite. Saturates at kMaxF16.
inline uint16_t ToF16(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000;
  const float magnitude = std::min(std::fabs(value), kMaxF16);
  if (magnitude < 0x1p-14F) {
    return static_cast<uint16_t>(sign | std::lrint(magnitude * 0x1p24F));
  }
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - (112U << 23);
  return static_cast<uint16_t>(sign |
                               ((bits + 0xfff + ((bits >> 13) & 1)) >> 13));
}

// Element `index` of an array of T that need not be aligned.
template <typename T>
T LoadAt(const void* array, int64_t index) {
  T value;
  std::memcpy(&value,
              static_cast<const char*>(array) + index * int64_t{sizeof(T)},
              sizeof(T));
  return value;
}

template <typename T>
void StoreAt(void* array, int64_t index, T value) {
  std::memcpy(static_cast<char*>(array) + index * int64_t{sizeof(T)}, &value,
              sizeof(T));
}

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_HALF_H_
