#ifndef KVTIDE_KERNELS_ROPE_H_
#define KVTIDE_KERNELS_ROPE_H_

#include <cstdint>
#include <span>
#include <vector>

namespace kvtide::kernels {

// A model's rotary position embedding, for formats that code keys as they were
// before it. With n frequencies it turns the first 2n channels, pairing channel
// i with channel i + n.
class Rope {
 public:
  // `frequencies` are in radians a position.
  explicit Rope(std::span<const float> frequencies);

  // Both work in place on a [rows, width] array of consecutive positions.
  void Apply(float* array, int rows, int width, int64_t position) const {
    Turn(array, rows, width, position, 1);
  }
  void Undo(float* array, int rows, int width, int64_t position) const {
    Turn(array, rows, width, position, -1);
  }

  std::span<const float> frequencies() const { return frequencies_; }

  int64_t bytes() const {
    return std::ssize(frequencies_) * 3 * int64_t{sizeof(float)};
  }

 private:
  void Turn(float* array, int rows, int width, int64_t position,
            float direction) const;

  std::vector<float> frequencies_;
  // The turn from one position to the next.
  std::vector<float> step_cos_;
  std::vector<float> step_sin_;
};

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_ROPE_H_
