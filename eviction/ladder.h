// The rungs of the adaptive policy, and the error that it expects on each.

#ifndef KVTIDE_EVICTION_LADDER_H_
#define KVTIDE_EVICTION_LADDER_H_

#include <algorithm>
#include <array>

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

inline constexpr double kDeletionError = 3;
// With a backing store, a coarse window is an index to its exact page, and so
// is worth far more than a deleted one.
inline constexpr double kBackedDeletionError = 20;

// A window that a routing may move.
struct Candidate {
  // Before its weight.
  double Error(int at) const {
    if (at == kDeleted)
      return scales.deletion * (backed ? kBackedDeletionError : kDeletionError);
    return scales.keys *
               std::min(1.0, logit_variance * kLadder[at].keys.error) +
           scales.values * kLadder[at].values.error;
  }

  int layer;
  int head;
  int slot;
  Rung first_rung;  // Where the routing found it.
  Rung rung;
  bool backed;
  double weight;
  double logit_variance;
  ErrorWeights scales;
};

}  // namespace kvtide::eviction

#endif  // KVTIDE_EVICTION_LADDER_H_
