// Messages as JSON, in the form that verdict.proto describes. Protobuf's own
// mapping quotes 64-bit integers, and spells enums in capitals.

#ifndef KVTIDE_REPLAY_IO_PROTO_JSON_H_
#define KVTIDE_REPLAY_IO_PROTO_JSON_H_

#include <google/protobuf/message.h>

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "absl/status/status.h"

namespace kvtide::replay {

enum class JsonStyle { kOneLine, kIndented };

// Fields come in the order of their definition, and map keys sorted. The text
// ends with a newline.
std::string ToJson(const google::protobuf::Message& message, JsonStyle style);

// An absent or null field reads as its zero value, and an unknown one is
// ignored. A value of the wrong type is an error that gives its path. The
// message may hold strings, booleans, doubles, 64-bit integers, messages and
// lists of messages.
absl::Status FromJson(const nlohmann::json& object,
                      google::protobuf::Message& message);

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_IO_PROTO_JSON_H_
