#include "sidecar/step_socket.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>

#include "absl/strings/string_view.h"
#include "sidecar/limits.h"

namespace kvtide::server {
namespace {

using Length = uint32_t;

constexpr int kLookMilliseconds = 200;

bool IsUnixStream(const Descriptor& socket) {
  int type = -1;
  socklen_t size = sizeof(type);
  getsockopt(socket.get(), SOL_SOCKET, SO_TYPE, &type, &size);
  sockaddr address = {};
  size = sizeof(address);
  getsockname(socket.get(), &address, &size);
  return type == SOCK_STREAM && address.sa_family == AF_UNIX;
}

bool MayTryAgain() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

absl::StatusOr<StepSocket> StepSocket::Open(Descriptor socket,
                                            std::function<bool()> cancelled) {
  if (!IsUnixStream(socket)) {
    return absl::InvalidArgumentError(
        "the descriptor must be a Unix stream socket");
  }
  return StepSocket(std::move(socket), std::move(cancelled));
}

bool StepSocket::Await(short event) const {  // NOLINT(google-runtime-int)
  pollfd wanted = {.fd = socket_.get(), .events = event};
  while (poll(&wanted, 1, kLookMilliseconds) <= 0) {
    if (cancelled_()) return false;
  }
  return true;
}

bool StepSocket::ReceiveAtLeast(size_t bytes) {
  while (received_.size() < bytes) {
    if (!Await(POLLIN)) return false;
    std::array<char, 16 << 10> piece;
    const ssize_t got =
        recv(socket_.get(), piece.data(), piece.size(), MSG_DONTWAIT);
    if (got == 0 || (got < 0 && (!MayTryAgain() || cancelled_()))) return false;
    if (got > 0) received_.append(piece.data(), got);
  }
  return true;
}

bool StepSocket::Read(v1::StepRequest* request) {
  Length length = 0;
  if (!ReceiveAtLeast(sizeof(length))) return false;
  std::memcpy(&length, received_.data(), sizeof(length));
  status_ = CheckAtMost("the size of a request on the socket", length,
                        kMaxSocketRequestBytes);
  if (!status_.ok() || !ReceiveAtLeast(sizeof(length) + length)) return false;
  if (!request->ParseFromArray(received_.data() + sizeof(length),
                               static_cast<int>(length))) {
    status_ = absl::InvalidArgumentError("that is not a StepRequest");
  }
  received_.erase(0, sizeof(length) + length);
  return status_.ok();
}

bool StepSocket::Write(const v1::StepResponse& response) {
  const auto length = static_cast<Length>(response.ByteSizeLong());
  std::string frame(reinterpret_cast<const char*>(&length), sizeof(length));
  response.AppendToString(&frame);
  for (absl::string_view rest = frame; !rest.empty();) {
    const ssize_t sent = send(socket_.get(), rest.data(), rest.size(),
                              MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && !(MayTryAgain() && Await(POLLOUT))) return false;
    if (sent > 0) rest.remove_prefix(sent);
  }
  return true;
}

}  // namespace kvtide::server
