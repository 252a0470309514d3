// The instructions that a whole warp takes part in. Each is one lane's
// operands, and has a Run that carries it out for all 32; see Meet.

#ifndef KVTIDE_TESTS_CUDA_WARP_OPERATIONS_H_
#define KVTIDE_TESTS_CUDA_WARP_OPERATIONS_H_

#include <cmath>
#include <cstdint>
#include <span>

#include "kernels/half.h"
#include "kernels/tokens.h"

namespace kvtide::test {

// As PTX's cvt.rn, which does not saturate.
inline uint16_t Narrow(DType type, float value) {
  if (std::isnan(value)) return 0x7fff;
  if (type == DType::kBF16) return kernels::ToBF16(value);
  if (std::fabs(value) >= 65520) return value < 0 ? 0xfc00 : 0x7c00;
  return kernels::ToF16(value);
}

inline float Widen(DType type, uint32_t pair, int half) {
  const auto bits = static_cast<uint16_t>(pair >> 16 * half);
  return type == DType::kF16 ? kernels::FromF16(bits) : kernels::FromBF16(bits);
}

struct Shuffle {
  static void Run(std::span<Shuffle* const> lanes);

  const float* values;
  float* others;
  int count;
  int mask;
};

struct Vote {
  static void Run(std::span<Vote* const> lanes);

  bool holds;
  uint32_t bits = 0;
};

struct Largest {
  static void Run(std::span<Largest* const> lanes);

  uint32_t value;
};

struct MatrixLoad {
  static void Run(std::span<MatrixLoad* const> lanes);

  const void* row;
  uint32_t* pairs;
};

// Four of mma, with one A.
struct Product {
  static void Run(std::span<Product* const> lanes);

  DType type;
  const uint32_t* a;
  const uint32_t (*b)[2];
  float (*c)[4];
};

}  // namespace kvtide::test

#endif  // KVTIDE_TESTS_CUDA_WARP_OPERATIONS_H_
