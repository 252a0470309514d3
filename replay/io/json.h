// JSON from outside.

#ifndef KVTIDE_REPLAY_IO_JSON_H_
#define KVTIDE_REPLAY_IO_JSON_H_

#include <nlohmann/json.hpp>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvtide::replay {

using Json = nlohmann::json;

inline constexpr int kMaxJsonDepth = 32;

// Reads UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.
absl::StatusOr<Json> ParseJson(absl::string_view text);

// The member `key` of an object; null if there is none.
const Json& Member(const Json& object, absl::string_view key);

// For a message: the value as JSON, in ASCII, and cut short if it is long.
std::string Excerpt(const Json& value);

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_IO_JSON_H_
