#ifndef KVTIDE_SIDECAR_LOG_H_
#define KVTIDE_SIDECAR_LOG_H_

#include <cstdio>
#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace kvtide::server {

// One line on standard error, whatever a user has put in its parts.
template <typename... Parts>
void Log(const Parts&... parts) {
  const std::string line =
      absl::StrCat(absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ ", absl::Now(),
                                    absl::UTCTimeZone()),
                   absl::Utf8SafeCEscape(absl::StrCat(parts...)), "\n");
  std::fputs(line.c_str(), stderr);
}

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_LOG_H_
