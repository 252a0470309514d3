// Clients' shared memory; see AttachMemory in sidecar.proto.

#ifndef KVTIDE_SIDECAR_SHARED_MEMORY_H_
#define KVTIDE_SIDECAR_SHARED_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "base/descriptor.h"

namespace kvtide::server {

// Copies share the mapping. The client can never take its pages away.
struct Region {
  std::shared_ptr<std::byte> data;
  uint64_t bytes = 0;
};

absl::StatusOr<Region> MapRegion(const Descriptor& file);

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_SHARED_MEMORY_H_
