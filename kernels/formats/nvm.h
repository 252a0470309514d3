// The settings of nvm4. docs/calibration.md describes its model of noise.

#ifndef KVTIDE_KERNELS_FORMATS_NVM_H_
#define KVTIDE_KERNELS_FORMATS_NVM_H_

#include <array>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/formats/levels.h"

namespace kvtide::kernels {

// The floats are standard deviations, as shares. 0 means none.
struct NvmNoise {
  bool operator==(const NvmNoise&) const = default;

  float storage = 0;
  float conductance = 0;
  float accumulation = 0;
  uint32_t dac_bits = 0;
  uint32_t seed = 0;
};

struct Nvm {
  bool operator==(const Nvm&) const = default;

  std::array<float, 16> value_levels = kFourBitLevels;
  NvmNoise noise;
};

// Reads text like "storage=3%,seed=1".
absl::StatusOr<NvmNoise> ParseNvmNoise(absl::string_view text);

// The levels that code these [rows, dim] values with the least squared error.
std::array<float, 16> FitValueLevels(std::span<const float> values, int dim);

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_FORMATS_NVM_H_
