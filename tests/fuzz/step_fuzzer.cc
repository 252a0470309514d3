// Any bytes on a step socket are served or refused, and stay within the shared
// memory.

#include <sys/socket.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <utility>
#include <vector>

#include "sidecar/step.h"
#include "sidecar/step_socket.h"

namespace kvtide::server {
namespace {

constexpr size_t kRegionBytes = 4096;

std::shared_ptr<Sequence> NewSequence(uint64_t id, const Session& session,
                                      Metrics& metrics) {
  Cache cache =
      Cache::Create({.layers = {{2, 1, 8}, {2, 2, 8}}, .budget = "64KiB"},
                    session.pool())
          .value();
  Reservation room =
      Reservation::Take(session.quotas(), Needs::Of(cache)).value();
  return std::make_shared<Sequence>(id, "", std::move(room), std::move(cache),
                                    metrics);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const Pool pool = Pool::Create({.threads = 1}).value();
  static Metrics metrics;
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0) std::abort();
  const Descriptor client(ends[0]);
  send(client.get(), data, size, MSG_DONTWAIT);
  shutdown(client.get(), SHUT_WR);
  StepSocket socket =
      StepSocket::Open(Descriptor(ends[1]), [] { return true; }).value();

  Quotas quotas(1 << 20, 0);
  Quota retry_room(1 << 10, "", "");
  Session session(1, {}, quotas, pool, {});
  const auto region = std::make_shared<std::vector<std::byte>>(kRegionBytes);
  session.set_region({{region, region->data()}, kRegionBytes});
  for (const uint64_t id : {1, 2})
    session.Add(NewSequence(id, session, metrics));

  for (v1::StepRequest request; socket.Read(&request);) {
    const auto response = RunStep(session, request, retry_room, metrics);
    if (!response.ok()) continue;
    if (response->results_size() != request.entries_size()) std::abort();
    if (!socket.Write(*response)) break;
  }
  return 0;
}

}  // namespace kvtide::server
