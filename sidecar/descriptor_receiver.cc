#include "sidecar/descriptor_receiver.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "sidecar/limits.h"

namespace kvtide::server {
namespace {

constexpr size_t kTicketBytes = 16;
constexpr size_t kMostUnclaimed = 2 * kMaxSessions;
constexpr std::chrono::seconds kTimeToClaim(5);

std::string LastError() { return std::generic_category().message(errno); }

}  // namespace

DescriptorReceiver::~DescriptorReceiver() {
  for (const std::string& path : paths_) unlink(path.c_str());
}

absl::Status DescriptorReceiver::Listen(const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof(address.sun_path)) {
    return absl::InvalidArgumentError(
        absl::StrCat(path, " is too long for a socket; use a shorter path"));
  }
  path.copy(address.sun_path, path.size());
  if (std::error_code missing; std::filesystem::is_socket(path, missing)) {
    unlink(path.c_str());
  }
  Descriptor bound(socket(AF_UNIX, SOCK_DGRAM, 0));
  if (!bound.valid() || bind(bound.get(), reinterpret_cast<sockaddr*>(&address),
                             sizeof(address)) != 0) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", path, ": ", LastError()));
  }
  paths_.push_back(path);
  sockets_.push_back(std::move(bound));
  return absl::OkStatus();
}

bool DescriptorReceiver::Receive(const Descriptor& socket) {
  std::array<char, kTicketBytes + 1> ticket{};
  iovec text = {ticket.data(), ticket.size()};
  // The kernel closes the descriptors that do not fit, which is all but one.
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message = {.msg_iov = &text,
                    .msg_iovlen = 1,
                    .msg_control = control.data(),
                    .msg_controllen = CMSG_LEN(sizeof(int))};
  const ssize_t size = recvmsg(socket.get(), &message, MSG_DONTWAIT);
  if (size < 0) return false;
  const cmsghdr* rights = CMSG_FIRSTHDR(&message);
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) return true;
  int number = -1;
  std::memcpy(&number, CMSG_DATA(rights), sizeof(number));
  Unclaimed entry = {Descriptor(number), std::chrono::steady_clock::now()};
  if (size == kTicketBytes && unclaimed_.size() < kMostUnclaimed) {
    unclaimed_[{ticket.data(), kTicketBytes}] = std::move(entry);
  }
  return true;
}

void DescriptorReceiver::Poll() {
  const std::lock_guard lock(mutex_);
  const auto oldest = std::chrono::steady_clock::now() - kTimeToClaim;
  std::erase_if(unclaimed_,
                [&](const auto& l) { return l.second.received_at < oldest; });
  for (const Descriptor& socket : sockets_) {
    for (size_t n = 0; n < 2 * kMostUnclaimed && Receive(socket);) ++n;
  }
}

absl::StatusOr<Descriptor> DescriptorReceiver::Claim(
    const std::string& ticket) {
  Poll();
  const std::lock_guard lock(mutex_);
  auto entry = unclaimed_.extract(ticket);
  if (!entry.empty()) return std::move(entry.mapped().file);
  return absl::FailedPreconditionError(
      "no descriptor has come with that ticket; that needs a Unix "
      "socket on the same host");
}

}  // namespace kvtide::server
