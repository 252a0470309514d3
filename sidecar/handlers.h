// The unary calls of sidecar.proto, with nothing of gRPC in them.

#ifndef KVTIDE_SIDECAR_HANDLERS_H_
#define KVTIDE_SIDECAR_HANDLERS_H_

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "kvtide/v1/sidecar.pb.h"
#include "sidecar/descriptor_receiver.h"
#include "sidecar/registry.h"
#include "sidecar/snapshot_store.h"

namespace kvtide::server {

// What every call can reach.
struct Components {
  Registry& registry;
  SnapshotStore& snapshots;
  DescriptorReceiver& descriptors;
  Metrics& metrics;
  v1::ServerInfo info;  // The part of it that never changes.
};

// One call by one tenant.
class Caller {
 public:
  Caller(const Components& components, Tenant tenant)
      : components_(components), tenant_(std::move(tenant)) {}

  absl::Status GetServerInfo(const v1::Nothing& in, v1::ServerInfo& out);
  absl::Status OpenSession(const v1::Nothing& in, v1::Lease& out);
  absl::Status KeepAlive(const v1::Session& in, v1::Nothing& out);
  absl::Status CloseSession(const v1::Session& in, v1::Nothing& out);
  absl::Status AttachMemory(const v1::Ticket& in, v1::Nothing& out);
  absl::Status Create(const v1::CreateRequest& in, v1::SequenceInfo& out);
  absl::Status Fork(const v1::Handle& in, v1::SequenceInfo& out);
  absl::Status Truncate(const v1::TruncateRequest& in, v1::Nothing& out);
  absl::Status Pin(const v1::PinRequest& in, v1::Nothing& out);
  absl::Status Unpin(const v1::PinRequest& in, v1::Nothing& out);
  absl::Status SetBudget(const v1::SetBudgetRequest& in, v1::Nothing& out);
  absl::Status Reset(const v1::Handle& in, v1::Nothing& out);
  absl::Status Release(const v1::Handle& in, v1::Nothing& out);
  absl::Status GetSequence(const v1::Handle& in, v1::SequenceInfo& out);
  absl::Status Read(const v1::HeadRequest& in, v1::KeptRows& out);
  absl::Status GetTiers(const v1::HeadRequest& in, v1::TierSpans& out);
  absl::Status ListSequences(const v1::Nothing& in, v1::SequenceList& out);
  absl::Status Park(const v1::ParkRequest& in, v1::Nothing& out);
  absl::Status Resume(const v1::ResumeRequest& in, v1::ResumeResponse& out);
  absl::Status ListSnapshots(const v1::Nothing& in, v1::SnapshotList& out);
  absl::Status DeleteSnapshot(const v1::SnapshotName& in, v1::Nothing& out);
  absl::Status Adjudicate(const v1::AdjudicateRequest& in,
                          v1::ContractResult& out);

  // For the streaming calls.
  absl::StatusOr<Registry::ActiveSession> Enter(const v1::Session& session);
  absl::StatusOr<std::string> Export(const std::string& name);
  absl::Status Import(const std::string& name, const std::string& snapshot);

 private:
  // Calls `use(session, sequence)` with the sequence's mutex held.
  template <typename Use>
  absl::Status With(const v1::Handle& handle, Use use);
  // Reserves the room for a cache `like` that one, which `make` then gives.
  template <typename Make>
  absl::Status Admit(Session& session, const Cache& like, Make make,
                     v1::SequenceInfo& out);
  void Describe(const Session& session, Sequence& sequence,
                v1::SequenceInfo& out);

  const Components& components_;
  const Tenant tenant_;
};

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_HANDLERS_H_
