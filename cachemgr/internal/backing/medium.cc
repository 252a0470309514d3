#include "cachemgr/internal/backing/medium.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <mutex>
#include <system_error>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/descriptor.h"
#include "base/status_macros.h"
#include "base/system.h"

namespace kvtide::internal {
namespace {

class MemoryMedium final : public Medium {
 public:
  explicit MemoryMedium(kernels::Backend& backend) : backend_(backend) {}
  ~MemoryMedium() override { Clear(); }

  bool is_file() const override { return false; }
  bool in_memory() const override { return true; }

  std::byte* Address(int64_t offset) override {
    const std::lock_guard lock(mutex_);
    return chunks_[offset / kMediumChunkBytes] + offset % kMediumChunkBytes;
  }

  absl::Status Write(int64_t offset,
                     std::span<const std::byte> bytes) override {
    std::unique_lock lock(mutex_);
    while (std::ssize(chunks_) <= offset / kMediumChunkBytes) {
      KVTIDE_ASSIGN_OR_RETURN(std::byte* const chunk,
                              backend_.AllocateOnHost(kMediumChunkBytes));
      chunks_.push_back(chunk);
    }
    lock.unlock();
    std::ranges::copy(bytes, Address(offset));
    return absl::OkStatus();
  }

  absl::StatusOr<std::span<const std::byte>> Read(
      int64_t offset, std::span<std::byte> room) override {
    return std::span<const std::byte>(Address(offset), room.size());
  }

  void Clear() override {
    const std::lock_guard lock(mutex_);
    for (std::byte* chunk : std::exchange(chunks_, {})) {
      backend_.FreeOnHost(chunk, kMediumChunkBytes);
    }
  }

 private:
  kernels::Backend& backend_;
  std::mutex mutex_;
  std::vector<std::byte*> chunks_;
};

std::string LastError() { return std::generic_category().message(errno); }

class FileMedium final : public Medium {
 public:
  explicit FileMedium(Descriptor file) : file_(std::move(file)) {}

  bool is_file() const override { return true; }

  absl::Status Write(int64_t offset,
                     std::span<const std::byte> bytes) override {
    return Transfer(pwrite, "write", offset, bytes);
  }

  absl::StatusOr<std::span<const std::byte>> Read(
      int64_t offset, std::span<std::byte> room) override {
    KVTIDE_RETURN_IF_ERROR(Transfer(pread, "read", offset, room));
    return room;
  }

  void ReadAhead(int64_t offset, int bytes) override {
    system::ReadAhead(file_, offset, bytes);
  }

  void Clear() override { std::ignore = ftruncate(file_.get(), 0); }

 private:
  template <typename Call, typename Byte>
  absl::Status Transfer(Call call, const char* verb, int64_t offset,
                        std::span<Byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t done =
          call(file_.get(), bytes.data(), bytes.size(), offset);
      if (done < 0 && errno == EINTR) continue;
      if (done <= 0) {
        return absl::DataLossError(absl::StrCat(
            "cannot ", verb,
            " its file: ", done < 0 ? LastError() : "it is cut short"));
      }
      bytes = bytes.subspan(done);
      offset += done;
    }
    return absl::OkStatus();
  }

  const Descriptor file_;
};

Descriptor OpenNameless(const std::string& directory) {
  Descriptor file = system::OpenNamelessFile(directory);
  if (file.valid() || errno != EOPNOTSUPP) return file;
  std::string name = directory + "/.kvtide-backing-XXXXXX";
  file = Descriptor(mkostemp(name.data(), O_CLOEXEC));
  if (file.valid()) unlink(name.c_str());
  return file;
}

}  // namespace

std::unique_ptr<Medium> NewMemoryMedium(kernels::Backend& backend) {
  return std::make_unique<MemoryMedium>(backend);
}

absl::StatusOr<std::unique_ptr<Medium>> NewFileMedium(
    const std::string& directory) {
  const bool is_path = directory.find('\0') == std::string::npos;
  Descriptor file = is_path ? OpenNameless(directory) : Descriptor();
  if (file.valid()) return std::make_unique<FileMedium>(std::move(file));
  const std::string cause = is_path ? LastError() : "it holds a null";
  return absl::InvalidArgumentError(
      absl::StrCat("backing is \"", absl::Utf8SafeCEscape(directory),
                   "\", where no file can be made (", cause,
                   "); give a writable directory, or \"memory\""));
}

}  // namespace kvtide::internal
