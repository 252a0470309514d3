// SaveTo and LoadFrom are in snapshot.cc.

#include "cachemgr/streams.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>

#include "absl/strings/match.h"
#include "base/crc32c.h"
#include "base/descriptor.h"
#include "cachemgr/internal/snapshot/stream.h"

namespace kvtide {
namespace {

using internal::CorruptSnapshot;
using internal::kSnapshotMagic;

constexpr size_t kWordBytes = sizeof(uint32_t);
constexpr size_t kStartBytes = kSnapshotMagic.size() + kWordBytes;

uint32_t LastWord(const std::string& bytes) {
  uint32_t word = 0;
  std::memcpy(&word, &bytes[bytes.size() - kWordBytes], kWordBytes);
  return word;
}

}  // namespace

ByteSource ByteSource::Of(absl::string_view bytes) {
  return {std::ssize(bytes), [bytes](std::span<char> to) mutable {
            bytes.remove_prefix(bytes.copy(to.data(), to.size()));
            return absl::OkStatus();
          }};
}

absl::StatusOr<ByteSource> ByteSource::OfFile(const std::string& path) {
  if (path.find('\0') != std::string::npos)
    return FileError("read", path, EINVAL);
  // Without O_NONBLOCK, a pipe with no writer would hang here.
  const auto file = std::make_shared<Descriptor>(
      open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat facts = {};
  if (!file->valid() || fstat(file->get(), &facts) != 0) {
    return FileError("read", path, errno);
  }
  if (S_ISDIR(facts.st_mode)) return FileError("read", path, EISDIR);
  return ByteSource{facts.st_size, [file, path](std::span<char> to) {
                      while (!to.empty()) {
                        const ssize_t got =
                            ::read(file->get(), to.data(), to.size());
                        if (got == 0) return CorruptSnapshot("it is cut short");
                        if (got < 0 && errno != EINTR)
                          return FileError("read", path, errno);
                        if (got > 0) to = to.subspan(got);
                      }
                      return absl::OkStatus();
                    }};
}

absl::Status SnapshotChecker::Add(absl::string_view bytes) {
  bytes_ += std::ssize(bytes);
  start_ += std::string(bytes.substr(0, kStartBytes - start_.size()));
  if (!absl::StartsWith(kSnapshotMagic,
                        start_.substr(0, kSnapshotMagic.size())))
    return internal::NotASnapshot();
  if (bytes.size() > kWordBytes) {
    const absl::string_view most = bytes.substr(0, bytes.size() - kWordBytes);
    checksum_ = Crc32c(most, Crc32c(end_, checksum_));
    end_.clear();
    bytes.remove_prefix(most.size());
  }
  end_ += std::string(bytes);
  const size_t excess = end_.size() - std::min(end_.size(), kWordBytes);
  checksum_ = Crc32c(end_.substr(0, excess), checksum_);
  end_.erase(0, excess);
  return absl::OkStatus();
}

absl::Status SnapshotChecker::Finish() const {
  if (start_.size() < kSnapshotMagic.size()) return internal::NotASnapshot();
  if (bytes_ < int64_t{kStartBytes + kWordBytes})
    return CorruptSnapshot("it is cut short");
  if (LastWord(end_) != checksum_)
    return CorruptSnapshot("its checksum is wrong");
  return internal::CheckVersion(LastWord(start_));
}

}  // namespace kvtide
