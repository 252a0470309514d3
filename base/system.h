// All that kvtide uses of Linux beyond POSIX. A port begins here.

#ifndef KVTIDE_BASE_SYSTEM_H_
#define KVTIDE_BASE_SYSTEM_H_

#include <fcntl.h>
#include <linux/magic.h>
#include <malloc.h>
#include <sys/auxv.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "base/descriptor.h"

namespace kvtide::system {

inline constexpr char kOwnProgram[] = "/proc/self/exe";
inline constexpr char kProcessorFacts[] = "/proc/cpuinfo";

#if defined(__aarch64__)
inline bool HasArmDotProducts() {
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
}
inline bool HasArmMatrices() {
  return (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
}
#endif

// Gives whole pages of a mapping back at once. They can still be used.
inline void DiscardPages(void* start, size_t bytes) {
  madvise(start, bytes, MADV_DONTNEED);
}

// The C library otherwise has up to eight heaps for each processor, and each
// keeps what its threads have freed.
inline void UseFewHeaps() {
#ifdef M_ARENA_MAX
  mallopt(M_ARENA_MAX, 2);
#endif
}

inline void ReadAhead(const Descriptor& file, int64_t offset, int64_t bytes) {
  std::ignore = posix_fadvise(file.get(), offset, bytes, POSIX_FADV_WILLNEED);
}

// A function that gives a Descriptor sets errno if that is not valid.

// A file that never has a name. Some file systems give EOPNOTSUPP.
inline Descriptor OpenNamelessFile(const std::string& folder) {
  return Descriptor(open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
}

// Allocated memory to share with another process, whose size cannot change.
inline Descriptor NewSealedMemory(int64_t bytes) {
  Descriptor file(memfd_create("kvtide", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const bool made =
      file.valid() && (errno = posix_fallocate(file.get(), 0, bytes)) == 0 &&
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0;
  return made ? std::move(file) : Descriptor();
}

// Either of these could otherwise end in SIGBUS: a file that shrinks, and one
// of huge pages that has holes.
inline bool IsSealedMemory(const Descriptor& file) {
  const int seals = fcntl(file.get(), F_GET_SEALS);
  struct statfs facts = {};
  return seals >= 0 && (seals & F_SEAL_SHRINK) != 0 &&
         fstatfs(file.get(), &facts) == 0 && facts.f_type == TMPFS_MAGIC;
}

// For ChangedNames. It sees only what this host does.
inline Descriptor WatchFolder(const std::string& folder) {
  Descriptor watch(inotify_init1(IN_NONBLOCK | IN_CLOEXEC));
  const bool made =
      watch.valid() &&
      inotify_add_watch(watch.get(), folder.c_str(),
                        IN_MOVE | IN_DELETE | IN_CLOSE_WRITE | IN_ATTRIB) >= 0;
  return made ? std::move(watch) : Descriptor();
}

// The files that have come, gone or changed since the last call; or nothing, if
// there have been too many to list.
inline std::optional<std::vector<std::string>> ChangedNames(
    const Descriptor& watch) {
  std::vector<std::string> names;
  bool whole = true;
  alignas(inotify_event) std::array<char, 4096> events;
  for (ssize_t size = 0;
       (size = read(watch.get(), events.data(), events.size())) > 0;) {
    for (const char* at = events.data(); at < events.data() + size;) {
      const auto& event = *reinterpret_cast<const inotify_event*>(at);
      whole = whole && (event.mask & IN_Q_OVERFLOW) == 0;
      if (event.len > 0) names.emplace_back(at + sizeof(event));
      at += sizeof(event) + event.len;
    }
  }
  return whole ? std::optional(std::move(names)) : std::nullopt;
}

}  // namespace kvtide::system

#endif  // KVTIDE_BASE_SYSTEM_H_
