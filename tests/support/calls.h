#ifndef KVTIDE_TESTS_SUPPORT_CALLS_H_
#define KVTIDE_TESTS_SUPPORT_CALLS_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "cachemgr/buffer.h"
#include "cachemgr/cache.h"
#include "tests/support/rows.h"

namespace kvtide::test {

// The inputs and the output of one call of Attend.
struct Call {
  static Call Gaussian(const LayerOptions& layer, int64_t tokens,
                       Random& random);

  // For a cache on a device, the request is on copies there.
  AttendRequest For(Cache& cache);
  // Brings the output of the last such request back.
  absl::Status Fetch();
  // Both, with the call between.
  absl::Status On(Cache& cache, int layer);

  Rows queries;
  Rows keys;
  Rows values;
  Rows output;
  DType dtype = DType::kF32;  // In which a request has the inputs.
  std::vector<std::vector<std::byte>> inputs;
  std::vector<Buffer> on_device;
};

}  // namespace kvtide::test

#endif  // KVTIDE_TESTS_SUPPORT_CALLS_H_
