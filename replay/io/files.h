// Reading and writing the files that users name. Errors give the cause, and
// leave it to the caller to name the file.

#ifndef KVTIDE_REPLAY_IO_FILES_H_
#define KVTIDE_REPLAY_IO_FILES_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvtide::replay {

// A regular file, mapped for reading. Copies share the mapping.
class MappedFile {
 public:
  static absl::StatusOr<MappedFile> Open(const std::string& path);

  absl::string_view bytes() const { return {data_.get(), size_}; }

  // In hexadecimal. Reading the file for it leaves none of it resident.
  std::string Sha256() const;

 private:
  std::shared_ptr<char> data_;
  size_t size_ = 0;
};

// The whole of a file or a pipe; "-" is standard input.
absl::StatusOr<std::string> ReadFile(const std::string& path,
                                     int64_t most_bytes);

// Says now what would otherwise fail only after a long run.
absl::Status CheckWritable(const std::string& path);

// Writes all of `contents`, or leaves `path` as it was. "-" is standard output.
absl::Status WriteFile(const std::string& path, absl::string_view contents);

// `status`, with "`subject`: " before its message.
absl::Status About(absl::string_view subject, const absl::Status& status);

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_IO_FILES_H_
