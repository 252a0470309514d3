// Sizes as people type and read them.

#ifndef KVTIDE_CACHEMGR_SIZE_H_
#define KVTIDE_CACHEMGR_SIZE_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvtide {

inline constexpr int64_t kMaxBytes = int64_t{1} << 50;

// Reads "4096", "64MiB", "64 mb" or "1.5G", in any letter case. As in GNU
// coreutils, KB, MB, GB and TB are powers of 1000; the others, of 1024. `field`
// names the option in errors.
absl::StatusOr<int64_t> ParseBytes(absl::string_view field,
                                   absl::string_view text);

// Such as "512 B" or "1.5 MiB".
std::string FormatBytes(int64_t bytes);

}  // namespace kvtide

#endif  // KVTIDE_CACHEMGR_SIZE_H_
