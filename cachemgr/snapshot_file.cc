#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <system_error>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/descriptor.h"
#include "cachemgr/internal/snapshot_format.h"
#include "cachemgr/snapshot.h"

namespace kvtide {
namespace {

absl::Status Cannot(absl::string_view verb, const std::string& path) {
  const int error = errno;
  absl::StatusCode code = absl::StatusCode::kPermissionDenied;
  if (error == ENOENT) code = absl::StatusCode::kNotFound;
  if (error == ENOSPC || error == EDQUOT || error == EFBIG) {
    code = absl::StatusCode::kResourceExhausted;
  }
  return {code, absl::StrCat("cannot ", verb, " ", absl::Utf8SafeCEscape(path),
                             ": ", std::generic_category().message(error))};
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

absl::Status WriteSnapshotFile(const std::string& path,
                               absl::string_view snapshot) {
  const std::filesystem::path folder =
      std::filesystem::path(path).parent_path() / ".";
  std::string partial = folder / absl::StrCat(kPartialPrefix, "XXXXXX");
  const Descriptor file(mkostemp(partial.data(), O_CLOEXEC));
  if (!file.valid()) return Cannot("write", path);
  if (!WriteAll(file, snapshot) || fsync(file.get()) != 0 ||
      std::rename(partial.c_str(), path.c_str()) != 0) {
    absl::Status status = Cannot("write", path);
    unlink(partial.c_str());
    return status;
  }
  const Descriptor entries(open(folder.c_str(), O_RDONLY | O_CLOEXEC));
  return entries.valid() && fsync(entries.get()) == 0 ? absl::OkStatus()
                                                      : Cannot("sync", folder);
}

absl::StatusOr<std::string> ReadSnapshotFile(const std::string& path) {
  // Without O_NONBLOCK, a pipe with no writer would hang here.
  const Descriptor file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat facts = {};
  if (!file.valid() || fstat(file.get(), &facts) != 0) {
    return Cannot("read", path);
  }
  // Any other file is refused on its first bytes, however large it is.
  std::string bytes(internal::kSnapshotMagic.size(), '\0');
  for (size_t got = 0; got < bytes.size();) {
    const ssize_t more = read(file.get(), &bytes[got], bytes.size() - got);
    if (more < 0 && errno != EINTR) return Cannot("read", path);
    if (more == 0) bytes.resize(got);
    if (more > 0) got += more;
    if (bytes == internal::kSnapshotMagic) bytes.resize(facts.st_size);
  }
  return bytes;
}

}  // namespace kvtide
