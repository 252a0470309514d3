#include "replay/io/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <string>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/descriptor.h"
#include "cachemgr/size.h"
#include "cachemgr/whole_file.h"

namespace kvtide::replay {
namespace {

namespace fs = std::filesystem;

absl::Status Cannot(absl::string_view verb) {
  return absl::UnavailableError(
      absl::StrCat("cannot ", verb, " it: ", std::strerror(errno)));
}

absl::Status WriteAndClose(std::FILE* file, absl::string_view contents) {
  if (file == nullptr) return Cannot("write");
  const size_t written = std::fwrite(contents.data(), 1, contents.size(), file);
  const int ended = file == stdout ? std::fflush(file) : std::fclose(file);
  return written == contents.size() && ended == 0 ? absl::OkStatus()
                                                  : Cannot("write");
}

// Devices and pipes are written through, and never replaced.
bool IsReplaceable(const std::string& path) {
  std::error_code missing;
  const fs::file_status status = fs::status(path, missing);
  return !fs::exists(status) || fs::is_regular_file(status);
}

}  // namespace

absl::StatusOr<MappedFile> MappedFile::Open(const std::string& path) {
  // Without O_NONBLOCK, a pipe with no writer would hang here.
  const Descriptor opened(
      open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat facts = {};
  if (!opened.valid() || fstat(opened.get(), &facts) != 0) {
    return Cannot("read");
  }
  if (!S_ISREG(facts.st_mode)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "it is a ", S_ISDIR(facts.st_mode) ? "folder" : "pipe or a device",
        "; give a file"));
  }
  MappedFile file;
  file.size_ = facts.st_size;
  if (file.size_ == 0) return file;
  void* data =
      mmap(nullptr, file.size_, PROT_READ, MAP_PRIVATE, opened.get(), 0);
  if (data == MAP_FAILED) return Cannot("map");
  file.data_.reset(static_cast<char*>(data),
                   [size = file.size_](char* start) { munmap(start, size); });
  return file;
}

absl::StatusOr<std::string> ReadFile(const std::string& path,
                                     int64_t most_bytes) {
  std::FILE* file = path == "-" ? stdin : std::fopen(path.c_str(), "rb");
  if (file == nullptr) return Cannot("read");
  const absl::Cleanup closer = [file] {
    if (file != stdin) std::fclose(file);
  };
  std::string contents;
  std::array<char, 1 << 16> buffer;
  while (const size_t got = std::fread(buffer.data(), 1, buffer.size(), file)) {
    if (std::ssize(contents) + static_cast<int64_t>(got) > most_bytes) {
      return absl::InvalidArgumentError(
          absl::StrCat("it is over the limit of ", FormatBytes(most_bytes)));
    }
    contents.append(buffer.data(), got);
  }
  if (std::ferror(file) != 0) return Cannot("read");
  return contents;
}

absl::Status CheckWritable(const std::string& path) {
  if (path == "-") return absl::OkStatus();
  std::error_code missing;
  if (fs::is_directory(path, missing)) {
    return absl::InvalidArgumentError("it is a folder; give a file name");
  }
  if (!IsReplaceable(path)) return absl::OkStatus();
  const fs::path folder = fs::path(path).parent_path() / ".";
  return access(folder.c_str(), W_OK) == 0 ? absl::OkStatus() : Cannot("write");
}

absl::Status WriteFile(const std::string& path, absl::string_view contents) {
  if (path == "-") return WriteAndClose(stdout, contents);
  if (!IsReplaceable(path)) {
    return WriteAndClose(std::fopen(path.c_str(), "wb"), contents);
  }
  // Ctrl-C waits until the partial file is renamed or removed.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  absl::Status status = WriteWholeFile(
      {path, "it", 0666}, [&](ByteSink sink) { return sink(contents); });
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return status;
}

absl::Status About(absl::string_view subject, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(),
          absl::StrCat(absl::Utf8SafeCEscape(subject), ": ", status.message())};
}

}  // namespace kvtide::replay
