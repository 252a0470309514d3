// What the plugin tells the user. It goes past llama.cpp's log, which most of
// its programs silence.

#ifndef KVTIDE_LLAMA_MESSAGES_H_
#define KVTIDE_LLAMA_MESSAGES_H_

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "c/kvtide.h"

namespace kvtide::llama {

template <typename... Parts>
void Say(const Parts&... parts) {
  std::fputs(absl::StrCat("kvtide: ", parts..., "\n").c_str(), stderr);
}

// For a setting that kvtide cannot serve. Failing the step would not do:
// llama.cpp goes on after some failures, and with a wrong cache.
template <typename... Parts>
[[noreturn]] void Stop(const Parts&... parts) {
  std::fflush(stdout);
  Say(parts...);
  std::_Exit(2);
}

inline absl::Status Called(kvtide_code code) {
  if (code == KVTIDE_OK) return absl::OkStatus();
  return {static_cast<absl::StatusCode>(code), kvtide_last_error()};
}

inline std::string MiB(int64_t bytes) {
  return absl::StrFormat("%.2f MiB", static_cast<double>(bytes) / (1 << 20));
}

}  // namespace kvtide::llama

#endif  // KVTIDE_LLAMA_MESSAGES_H_
