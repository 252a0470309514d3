#ifndef KVTIDE_CACHEMGR_INTERNAL_DEVICE_STATE_H_
#define KVTIDE_CACHEMGR_INTERNAL_DEVICE_STATE_H_

#include <cstdint>

#include "cachemgr/internal/device/late_statistics.h"
#include "cachemgr/internal/device/mirror.h"
#include "cachemgr/internal/sequence.h"

namespace kvtide::internal {

// The parts that a sequence has only on a device.
struct DeviceState {
  explicit DeviceState(Sequence& sequence)
      : mirror(sequence), statistics(sequence, mirror) {}

  Mirror mirror;
  LateStatistics statistics;
  int64_t backing_faults = 0;  // Those that the mirror has allowed for.
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_DEVICE_STATE_H_
