// The descriptors that clients send; see Ticket in sidecar.proto.

#ifndef KVTIDE_SIDECAR_DESCRIPTOR_RECEIVER_H_
#define KVTIDE_SIDECAR_DESCRIPTOR_RECEIVER_H_

#include <chrono>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/descriptor.h"

namespace kvtide::server {

// Where descriptors wait for the call that claims them. Thread-safe, and
// nothing in it blocks.
class DescriptorReceiver {
 public:
  ~DescriptorReceiver();

  // Binds a datagram socket, in place of any stale one. Call it before sharing.
  absl::Status Listen(const std::string& path);

  absl::StatusOr<Descriptor> Claim(const std::string& ticket);
  // Takes in what has come, and closes what nobody has claimed in time.
  void Poll();

 private:
  struct Unclaimed {
    Descriptor file;
    std::chrono::steady_clock::time_point received_at;
  };

  bool Receive(const Descriptor& socket);

  std::vector<std::string> paths_;
  std::vector<Descriptor> sockets_;
  std::mutex mutex_;
  std::map<std::string, Unclaimed> unclaimed_;  // By ticket.
};

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_DESCRIPTOR_RECEIVER_H_
