#include "sidecar/shared_memory.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "base/system.h"
#include "sidecar/limits.h"

namespace kvtide::server {

absl::StatusOr<Region> MapRegion(const Descriptor& file) {
  struct stat facts = {};
  if (!system::IsSealedMemory(file) || fstat(file.get(), &facts) != 0) {
    return absl::InvalidArgumentError(
        "shared memory must be a plain memfd with F_SEAL_SHRINK");
  }
  const int64_t bytes = facts.st_size;
  if (bytes < 1 || bytes > kMaxRegionBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("the shared memory has ", bytes,
                     " bytes, but must have from 1 to ", kMaxRegionBytes));
  }
  // Holes would be filled at the server's cost.
  if (facts.st_blocks * 512 < bytes) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the ", bytes, " bytes of shared memory must be allocated first"));
  }
  void* data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (data == MAP_FAILED) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "cannot map ", bytes,
        " bytes of shared memory: ", std::generic_category().message(errno)));
  }
  return Region{{static_cast<std::byte*>(data),
                 [bytes](std::byte* start) { munmap(start, bytes); }},
                static_cast<uint64_t>(bytes)};
}

}  // namespace kvtide::server
