// The calls of sidecar.proto, but for steps, with nothing of gRPC in them.

#ifndef KVTIDE_SIDECAR_HANDLERS_H_
#define KVTIDE_SIDECAR_HANDLERS_H_

#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kvtide/v1/sidecar.pb.h"
#include "sidecar/descriptor_receiver.h"
#include "sidecar/registry.h"
#include "sidecar/stores/snapshot_store.h"
#include "sidecar/turns.h"

namespace kvtide::server {

// What every call can reach.
struct Components {
  Registry& registry;
  SnapshotStore& snapshots;
  DescriptorReceiver& descriptors;
  Metrics& metrics;
  Turns& parks;         // And resumes.
  Turns& streams;       // Imports and exports.
  v1::ServerInfo info;  // The part of it that never changes.
};

// One call by one tenant.
class Caller {
 public:
  Caller(const Components& components, Tenant tenant, Call call)
      : components_(components),
        tenant_(std::move(tenant)),
        call_(std::move(call)) {}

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

  // `send` and `receive` give false once the stream has ended.
  absl::Status ExportSnapshot(
      const v1::SnapshotName& in,
      absl::FunctionRef<bool(const v1::SnapshotPiece&)> send);
  absl::Status ImportSnapshot(
      absl::FunctionRef<bool(v1::SnapshotPiece&)> receive);

  absl::StatusOr<Registry::ActiveSession> Enter(const v1::Session& session);

 private:
  // Calls `use` with the sequence's mutex held.
  absl::Status With(const v1::Handle& handle,
                    absl::FunctionRef<absl::Status(Session&, Sequence&)> use);
  absl::Status Admit(Session& session, Reservation reservation, Cache cache,
                     v1::SequenceInfo& out);
  void Describe(const Session& session, const Sequence& sequence,
                const CacheStats& stats, v1::SequenceInfo& out);

  const Components& components_;
  const Tenant tenant_;
  const Call call_;
};

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_HANDLERS_H_
