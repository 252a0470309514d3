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
#include "absl/strings/str_cat.h"
#include "base/crc32c.h"
#include "base/descriptor.h"
#include "cachemgr/internal/snapshot/header.h"
#include "cachemgr/internal/snapshot/stream.h"

namespace kvtide {
namespace {

using internal::CorruptSnapshot;
using internal::kSnapshotMagic;

constexpr size_t kWordBytes = sizeof(uint32_t);
constexpr size_t kStartBytes = internal::kSnapshotBufferBytes;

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

absl::Status SnapshotChecker::Finish(int64_t most_note_bytes) const {
  const bool is_all = std::ssize(start_) == bytes_;
  if (!is_all && LastWord(end_) != checksum_)
    return CorruptSnapshot("its checksum is wrong");
  // The start is read as a snapshot of its own.
  const uint32_t checksum = Crc32c(start_, 0);
  const std::string start = absl::StrCat(
      start_, absl::string_view(reinterpret_cast<const char*>(&checksum),
                                is_all ? 0 : kWordBytes));
  return internal::SnapshotReader::Read(
      ByteSource::Of(start), [&](internal::SnapshotReader& reader) {
        absl::Status status = internal::ReadHeader(reader).status();
        const int64_t note = reader.longest_text();
        if (is_all || reader.ok() || note > bytes_) return status;
        if (note <= most_note_bytes) return absl::OkStatus();
        return absl::InvalidArgumentError(
            absl::StrCat("the size of note is ", note, ", but the limit is ",
                         most_note_bytes));
      });
}

}  // namespace kvtide
