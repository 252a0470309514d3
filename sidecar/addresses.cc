#include "sidecar/addresses.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace kvtide::server {

absl::StatusOr<std::string> DefaultAddress() {
  const char* runtime = std::getenv("XDG_RUNTIME_DIR");
  const std::string folder = runtime != nullptr && *runtime != '\0'
                                 ? runtime
                                 : absl::StrCat("/tmp/kvtide-", getuid());
  mkdir(folder.c_str(), S_IRWXU);
  struct stat facts = {};
  if (lstat(folder.c_str(), &facts) != 0 || !S_ISDIR(facts.st_mode) ||
      facts.st_uid != getuid() || (facts.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    return absl::FailedPreconditionError(
        absl::StrCat(folder, " is not a folder of yours alone; give --listen"));
  }
  return absl::StrCat("unix:", folder, "/kvtide.sock");
}

absl::StatusOr<bool> IsLoopback(const std::string& address) {
  const size_t colon = address.rfind(':');
  int port = -1;
  if (colon == std::string::npos || colon == 0 ||
      !absl::SimpleAtoi(address.substr(colon + 1), &port) || port < 0 ||
      port > 65535) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the address \"", address, "\" is neither unix:PATH nor HOST:PORT"));
  }
  const std::string host = address.substr(0, colon);
  in_addr number = {};
  return host == "localhost" || host == "[::1]" ||
         (inet_pton(AF_INET, host.c_str(), &number) == 1 &&
          ntohl(number.s_addr) >> 24 == IN_LOOPBACKNET);
}

absl::StatusOr<Descriptor> ClaimSocket(const std::string& path) {
  struct stat facts = {};
  if (path.empty() ||
      (lstat(path.c_str(), &facts) == 0 && !S_ISSOCK(facts.st_mode))) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot listen on \"", path, "\": it is not a socket"));
  }
  Descriptor lock(open((path + ".lock").c_str(),
                       O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (lock.valid() && flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  return absl::UnavailableError(absl::StrCat(
      "cannot listen on ", path, ": ",
      lock.valid() ? "another server is there" : std::strerror(errno)));
}

}  // namespace kvtide::server
