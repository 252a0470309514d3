// The fixed orthogonal transform that spreads a row's outliers over all of its
// channels before the tide formats code it.

#ifndef KVTIDE_KERNELS_ROTATION_H_
#define KVTIDE_KERNELS_ROTATION_H_

#include "kernels/isa.h"

namespace kvtide::kernels {

// Both work in place on a [rows, width] array; `width` is a padded head size.
// A width that is no power of two gets two overlapping sign-flipped Hadamard
// blocks, one from each end, which mixes every channel with no more padding.
void Rotate(const Isa& isa, float* array, int rows, int width);
void Unrotate(const Isa& isa, float* array, int rows, int width);

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_ROTATION_H_
