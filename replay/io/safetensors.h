// The safetensors container: a header's length, the header as JSON, and data.

#ifndef KVTIDE_REPLAY_IO_SAFETENSORS_H_
#define KVTIDE_REPLAY_IO_SAFETENSORS_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvtide::replay {

inline constexpr uint64_t kMaxHeaderBytes = 4 << 20;

struct Tensor {
  std::string dtype;  // Such as "F16".
  std::vector<uint64_t> shape;
  absl::string_view data;  // Within the file's bytes, and not aligned.
};

struct Safetensors {
  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> metadata;
};

// Checks that the tensors tile the data exactly, and that each one of type F16,
// BF16 or F32 has the bytes that its shape needs. Reads only the header.
absl::StatusOr<Safetensors> ParseSafetensors(absl::string_view file);

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_IO_SAFETENSORS_H_
