// The rungs of the adaptive policy, and the error that it expects on each.

#ifndef KVTIDE_EVICTION_LADDER_H_
#define KVTIDE_EVICTION_LADDER_H_

#include <algorithm>
#include <array>
#include <cmath>

#include "eviction/policy.h"

namespace kvtide::eviction {

struct Width {
  const char* format;
  double error;  // Mean squared error, as a share of the energy.
};

inline constexpr Width kExact = {"", 0};
inline constexpr Width k8Bits = {"tide8", 0.00009};
inline constexpr Width k4Bits = {"tide4", 0.0115};
inline constexpr Width k2Bits = {"tide2", 0.133};

struct RungWidths {
  Width keys;
  Width values;
};

inline constexpr std::array<RungWidths, 6> kLadder = {{{kExact, kExact},
                                                       {k8Bits, k8Bits},
                                                       {k8Bits, k4Bits},
                                                       {k4Bits, k4Bits},
                                                       {k4Bits, k2Bits},
                                                       {k2Bits, k2Bits}}};
inline constexpr int kDeleted = kLadder.size();

inline constexpr double kDeletionError = 6;
// A window in a backing store's index still has its share of the softmax, and
// is recalled if that is large.
inline constexpr double kIndexedError = 1;
// With a backing store but no index, a coarse window is the only way to its
// exact page, and so is worth far more than a deleted one.
inline constexpr double kBackedDeletionError = 20;

// Logit noise of variance s^2 multiplies a window's mass by about exp(s^2 / 2),
// at the cost of every other window. So it can be far worse than deletion.
inline double LogitError(double noise_variance) {
  return std::expm1(std::min(30.0, noise_variance));
}

// A window that a routing may move.
struct Candidate {
  int layer;
  int head;
  int slot;
  Rung first_rung;  // Where the routing found it.
  Rung rung;
  bool backed;
  double weight;
  std::array<float, kDeleted + 1> errors;  // On each rung, before its weight.
};

}  // namespace kvtide::eviction

#endif  // KVTIDE_EVICTION_LADDER_H_
