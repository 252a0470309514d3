// A file for each snapshot, whose age is that of its last change. The sticky
// bit, which means nothing else on a file, marks an expendable one.

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/status_macros.h"
#include "base/system.h"
#include "cachemgr/snapshot.h"
#include "sidecar/stores/key_set.h"
#include "sidecar/stores/store.h"

namespace kvtide::server {
namespace {

namespace fs = std::filesystem;

constexpr char kExtension[] = ".kvtide";

Store::Entry EntryOf(const fs::path& path, milliseconds life) {
  struct stat facts = {};
  if (stat(path.c_str(), &facts) != 0) return {path.stem()};
  return {path.stem(), facts.st_size,
          absl::ToChronoTime(absl::TimeFromTimespec(facts.st_mtim)) + life,
          (facts.st_mode & S_ISVTX) != 0 ? Keeping::kExpendable
                                         : Keeping::kUntilExpiry};
}

// A file's error is the store's, unless the disk is full.
absl::Status OfTheStore(const absl::Status& status) {
  if (!IsFileError(status) || absl::IsResourceExhausted(status)) return status;
  return absl::UnavailableError(status.message());
}

class DirectoryStore final : public Store {
 public:
  explicit DirectoryStore(const StoreOptions& options)
      : folder_(options.where), time_to_live_(options.time_to_live) {}

  absl::Status Prepare() {
    std::error_code error;
    if (fs::create_directories(folder_, error)) {
      fs::permissions(folder_, fs::perms::owner_all, error);
    }
    if (error) return Failure(error.value());
    if (access(folder_.c_str(), R_OK | W_OK | X_OK) != 0) return Failure(errno);
    watch_ = system::WatchFolder(folder_);
    return absl::OkStatus();
  }

  std::string kind() const override { return "directory"; }

  absl::Status Put(const std::string& key, Keeping keeping, Fill fill,
                   Consent consent) override {
    const mode_t mark = keeping == Keeping::kExpendable ? S_ISVTX : 0;
    return OfTheStore(WriteWholeFile(
        {PathOf(key), PathOf(key), S_IRUSR | S_IWUSR | mark,
         [&](auto rename) { return Change(key, consent, rename); }},
        fill));
  }

  absl::StatusOr<ByteSource> Open(const std::string& key) override {
    if (Look(key).expiry <= WallClock::now()) return absl::NotFoundError("");
    absl::StatusOr<ByteSource> source = ByteSource::OfFile(PathOf(key));
    if (source.ok() || absl::IsNotFound(source.status())) return source;
    return OfTheStore(source.status());
  }

  absl::Status Delete(const std::string& key, Consent consent) override {
    return Change(key, consent, [&] {
      if (unlink(PathOf(key).c_str()) == 0) return absl::OkStatus();
      return errno == ENOENT ? absl::NotFoundError("") : Failure(errno);
    });
  }

  // Also clears away the files of writes that were cut off.
  absl::StatusOr<Entries> List(const std::string& prefix) override {
    Entries entries;
    std::error_code error;
    for (fs::directory_iterator it(folder_, error), end; !error && it != end;
         it.increment(error)) {
      const fs::path& path = it->path();
      const std::string name = path.filename();
      if (path.extension() == kExtension && name.starts_with(prefix)) {
        entries.push_back(EntryOf(path, time_to_live_));
      } else if (name.starts_with(kPartialPrefix) &&
                 EntryOf(path, kLitterLife).expiry < WallClock::now()) {
        unlink(path.c_str());
      }
    }
    if (error) return Failure(error.value());
    return entries;
  }

  absl::StatusOr<std::optional<Entries>> Changes() override {
    std::set<std::string> keys = changed_here_.Take();
    const auto names = system::ChangedNames(watch_);
    if (!names.has_value()) return std::optional<Entries>();
    for (const fs::path name : *names) {
      if (name.extension() == kExtension) keys.insert(name.stem());
    }
    Entries entries;
    for (const std::string& key : keys) entries.push_back(Look(key));
    return std::optional(std::move(entries));
  }

 private:
  fs::path PathOf(const std::string& key) const {
    return folder_ / (key + kExtension);
  }

  Entry Look(const std::string& key) const {
    return EntryOf(PathOf(key), time_to_live_);
  }

  absl::Status Failure(int error) const {
    return absl::UnavailableError(
        absl::StrCat("the store ", folder_.string(),
                     " has failed: ", std::generic_category().message(error)));
  }

  // Servers take turns at this, by a lock on the folder.
  absl::Status Change(const std::string& key, Consent consent,
                      absl::FunctionRef<absl::Status()> change) {
    const auto deadline = WallClock::now() + kStoreTimeout;
    const std::unique_lock lock(changing_, deadline);
    if (!lock.owns_lock()) return Failure(EBUSY);
    const Descriptor folder(open(folder_.c_str(), O_RDONLY | O_CLOEXEC));
    if (!folder.valid()) return Failure(errno);
    while (flock(folder.get(), LOCK_EX | LOCK_NB) != 0 &&
           errno == EWOULDBLOCK) {
      if (WallClock::now() > deadline) return Failure(EBUSY);
      std::this_thread::sleep_for(milliseconds(1));
    }
    KVTIDE_RETURN_IF_ERROR(consent(Look(key)));
    absl::Status status = change();
    changed_here_.Add({key});
    return status;
  }

  const fs::path folder_;
  const milliseconds time_to_live_;
  Descriptor watch_;  // Not valid if the system has none to spare.
  KeySet changed_here_;
  std::timed_mutex changing_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> OpenDirectoryStore(
    const StoreOptions& options) {
  auto store = std::make_unique<DirectoryStore>(options);
  KVTIDE_RETURN_IF_ERROR(store->Prepare());
  return store;
}

}  // namespace kvtide::server
