// What one server accepts. docs/sidecar.md states these.

#ifndef KVTIDE_SIDECAR_LIMITS_H_
#define KVTIDE_SIDECAR_LIMITS_H_

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace kvtide::server {

inline constexpr int kMaxMessageBytes = 256 << 20;
inline constexpr int kMaxSocketRequestBytes = 1 << 20;
inline constexpr int64_t kMaxRegionBytes = int64_t{1} << 30;
inline constexpr int kMaxSessions = 256;
inline constexpr int kMaxSequences = 4096;
inline constexpr int kMaxStreamsInSession = 4;
inline constexpr int kMaxEntries = 1024;
inline constexpr int64_t kMaxKvHeads = 16384;     // Over a sequence's layers.
inline constexpr int64_t kMaxStepRows = 1 << 22;  // Tokens times KV heads.
inline constexpr size_t kMaxNameBytes = 100;
inline constexpr int64_t kMaxTextBytes = 64 << 10;  // Of an option.
inline constexpr int64_t kMaxNoteBytes = 224 << 20;
inline constexpr int64_t kMaxHeaderBytes = kMaxNoteBytes + (16 << 20);
inline constexpr int64_t kRetryBytes = 256 << 20;
// Each of these at work holds a few pieces of a snapshot.
inline constexpr int kMaxParksAndResumes = 6;
inline constexpr int kMaxImportsAndExports = 4;
inline constexpr int kRescueThreads = 6;

inline absl::Status CheckAtMost(absl::string_view what, int64_t count,
                                int64_t most) {
  if (count <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(what, " is ", count, ", but the limit is ", most));
}

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_LIMITS_H_
