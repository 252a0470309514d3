// A file for each snapshot, whose age is that of its last change.

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "cachemgr/snapshot.h"
#include "sidecar/store.h"

namespace kvtide::server {
namespace {

namespace fs = std::filesystem;

constexpr char kExtension[] = ".kvtide";
// No write that is still going on leaves its file alone for this long.
constexpr std::chrono::minutes kPartialLife(10);

std::optional<milliseconds> AgeOf(const fs::path& path) {
  std::error_code missing;
  const auto changed = fs::last_write_time(path, missing);
  if (missing) return std::nullopt;
  return std::chrono::duration_cast<milliseconds>(
      fs::file_time_type::clock::now() - changed);
}

class DirectoryStore final : public Store {
 public:
  DirectoryStore(fs::path folder, milliseconds time_to_live)
      : folder_(std::move(folder)), time_to_live_(time_to_live) {}

  std::string kind() const override { return "directory"; }

  absl::Status Put(const std::string& key, absl::string_view bytes) override {
    const std::shared_lock lock(writing_);
    const absl::Status status = WriteSnapshotFile(PathOf(key), bytes);
    return status.ok() || absl::IsResourceExhausted(status)
               ? status
               : absl::UnavailableError(status.message());
  }

  absl::StatusOr<std::string> Get(const std::string& key) override {
    if (!IsLive(PathOf(key))) return absl::NotFoundError("");
    auto bytes = ReadSnapshotFile(PathOf(key));
    if (bytes.ok() || absl::IsNotFound(bytes.status())) return bytes;
    return absl::UnavailableError(bytes.status().message());
  }

  absl::Status Delete(const std::string& key) override {
    if (!IsLive(PathOf(key))) return absl::NotFoundError("");
    std::error_code error;
    fs::remove(PathOf(key), error);
    return error ? Failure(error) : absl::OkStatus();
  }

  absl::StatusOr<std::vector<Entry>> List() override {
    std::vector<Entry> entries;
    std::error_code error;
    for (fs::directory_iterator it(folder_, error), end; !error && it != end;
         it.increment(error)) {
      const fs::path& path = it->path();
      const bool whole = path.extension() == kExtension;
      if (!whole && !path.filename().string().starts_with(kPartialPrefix)) {
        continue;
      }
      const milliseconds life = whole ? time_to_live_ : kPartialLife;
      const milliseconds left = life - AgeOf(path).value_or(life);
      std::error_code gone;
      if (left.count() <= 0) {
        RemoveIfOlder(path, life);
      } else if (const auto bytes = it->file_size(gone); whole && !gone) {
        entries.push_back({path.stem(), static_cast<int64_t>(bytes), left});
      }
    }
    if (error) return Failure(error);
    return entries;
  }

  absl::Status Failure(std::error_code error) const {
    return absl::UnavailableError(absl::StrCat(
        "the store ", folder_.string(), " has failed: ", error.message()));
  }

 private:
  fs::path PathOf(const std::string& key) const {
    return folder_ / (key + kExtension);
  }

  bool IsLive(const fs::path& path) const {
    return AgeOf(path).value_or(time_to_live_) < time_to_live_;
  }

  // Never while a new snapshot could be taking the old one's place.
  void RemoveIfOlder(const fs::path& path, milliseconds life) {
    const std::unique_lock lock(writing_, std::try_to_lock);
    if (lock.owns_lock() && AgeOf(path) >= life) unlink(path.c_str());
  }

  const fs::path folder_;
  const milliseconds time_to_live_;
  std::shared_mutex writing_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> OpenDirectoryStore(
    const std::string& path, milliseconds time_to_live) {
  auto store = std::make_unique<DirectoryStore>(path, time_to_live);
  std::error_code error;
  if (fs::create_directories(path, error)) {
    fs::permissions(path, fs::perms::owner_all, error);
  }
  if (!error && access(path.c_str(), W_OK | X_OK) != 0) {
    error.assign(errno, std::generic_category());
  }
  if (error) return store->Failure(error);
  return store;
}

}  // namespace kvtide::server
