#include "cachemgr/whole_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <random>
#include <system_error>

#include "absl/strings/cord.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/descriptor.h"
#include "base/status_macros.h"
#include "cachemgr/snapshot.h"

namespace kvtide {
namespace {

namespace fs = std::filesystem;

constexpr absl::string_view kFileErrorTag = "kvtide/file";

absl::Status Cannot(absl::StatusCode code, absl::string_view verb,
                    absl::string_view name, absl::string_view cause) {
  absl::Status status(
      code, absl::StrCat("cannot ", verb, " ", absl::Utf8SafeCEscape(name),
                         ": ", cause));
  status.SetPayload(kFileErrorTag, absl::Cord());
  return status;
}

// Where the path leads, which need not exist yet.
absl::StatusOr<fs::path> Target(const FileToWrite& file) {
  if (file.path.find('\0') != std::string::npos)
    return FileError("write", file.name, EINVAL);
  std::error_code error;
  const fs::file_status status = fs::status(file.path, error);
  if (error && error.value() != ENOENT)
    return FileError("write", file.name, error.value());
  if (fs::exists(status) && !fs::is_regular_file(status)) {
    return Cannot(
        absl::StatusCode::kInvalidArgument, "write", file.name,
        absl::StrCat("it is a ",
                     fs::is_directory(status) ? "folder" : "pipe or a device",
                     "; give a file name"));
  }
  fs::path path = file.path;
  while (fs::is_symlink(path, error)) {
    path = path.parent_path() / fs::read_symlink(path, error);
  }
  return path;
}

bool WriteAll(const Descriptor& file, absl::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(file.get(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes.remove_prefix(written);
  }
  return true;
}

}  // namespace

absl::Status WriteWholeFile(const FileToWrite& file,
                            absl::FunctionRef<absl::Status(ByteSink)> fill) {
  const auto check = [&](bool done) {
    return done ? absl::OkStatus() : FileError("write", file.name, errno);
  };
  KVTIDE_ASSIGN_OR_RETURN(const fs::path target, Target(file));
  const fs::path folder = target.parent_path() / ".";
  std::random_device random;
  const fs::path partial =
      folder /
      absl::StrCat(kPartialPrefix, absl::Hex(random()), absl::Hex(random()));
  const Descriptor opened(open(
      partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, file.mode));
  KVTIDE_RETURN_IF_ERROR(check(opened.valid()));
  absl::Status status = fill(
      [&](absl::string_view bytes) { return check(WriteAll(opened, bytes)); });
  const auto rename = [&] {
    return check(std::rename(partial.c_str(), target.c_str()) == 0);
  };
  if (status.ok()) status = check(fsync(opened.get()) == 0);
  if (status.ok()) status = file.commit ? file.commit(rename) : rename();
  if (!status.ok()) {
    unlink(partial.c_str());
    return status;
  }
  const Descriptor entries(open(folder.c_str(), O_RDONLY | O_CLOEXEC));
  return check(entries.valid() && fsync(entries.get()) == 0);
}

absl::Status FileError(absl::string_view verb, absl::string_view name,
                       int error) {
  absl::StatusCode code = absl::StatusCode::kPermissionDenied;
  if (error == ENOENT) code = absl::StatusCode::kNotFound;
  if (error == ENOSPC || error == EDQUOT || error == EFBIG) {
    code = absl::StatusCode::kResourceExhausted;
  }
  return Cannot(code, verb, name, std::generic_category().message(error));
}

bool IsFileError(const absl::Status& status) {
  return status.GetPayload(kFileErrorTag).has_value();
}

}  // namespace kvtide
