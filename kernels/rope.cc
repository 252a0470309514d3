#include "kernels/rope.h"

#include <cmath>
#include <cstdint>
#include <numbers>
#include <span>

#include "kernels/page.h"

namespace kvtide::kernels {

Rope::Rope(std::span<const float> frequencies)
    : frequencies_(frequencies.begin(), frequencies.end()) {
  for (const float frequency : frequencies) {
    step_cos_.push_back(std::cos(frequency));
    step_sin_.push_back(std::sin(frequency));
  }
}

void Rope::Turn(float* array, int rows, int width, int64_t position,
                float direction) const {
  constexpr double kTurn = 2 * std::numbers::pi;
  const int pairs = static_cast<int>(frequencies_.size());
  float cos[kMaxDim / 2];
  float sin[kMaxDim / 2];
  for (int i = 0; i < pairs; ++i) {
    // Whole turns go in double: a float would lose the angle at long range.
    const double turns =
        static_cast<double>(position) * frequencies_[i] / kTurn;
    const auto angle = static_cast<float>((turns - std::floor(turns)) * kTurn);
    cos[i] = std::cos(angle);
    sin[i] = std::sin(angle);
  }
  for (float* row = array; row != array + rows * width; row += width) {
    for (int i = 0; i < pairs; ++i) {
      const float x = row[i];
      const float y = row[i + pairs];
      row[i] = x * cos[i] - y * sin[i] * direction;
      row[i + pairs] = y * cos[i] + x * sin[i] * direction;
    }
    for (int i = 0; i < pairs; ++i) {
      const float next_cos = cos[i] * step_cos_[i] - sin[i] * step_sin_[i];
      sin[i] = sin[i] * step_cos_[i] + cos[i] * step_sin_[i];
      cos[i] = next_cos;
    }
  }
}

}  // namespace kvtide::kernels
