#ifndef KVTIDE_REPLAY_IO_TEXT_H_
#define KVTIDE_REPLAY_IO_TEXT_H_

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvtide::replay {

// Gives UTF-8 with no byte-order mark. `bytes` is UTF-8, UTF-16 or UTF-32, and
// begins with such a mark or with an ASCII character.
absl::StatusOr<std::string> DecodeText(absl::string_view bytes);

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_IO_TEXT_H_
