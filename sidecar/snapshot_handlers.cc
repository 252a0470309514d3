// The methods of Caller that use the store. None holds a whole snapshot.

#include <algorithm>
#include <chrono>
#include <optional>
#include <string>
#include <utility>

#include "base/status_macros.h"
#include "cachemgr/streams.h"
#include "sidecar/handlers.h"
#include "sidecar/messages.h"

namespace kvtide::server {
namespace {

constexpr int64_t kPieceBytes = 1 << 20;

Keeping KeepingOf(bool expendable) {
  return expendable ? Keeping::kExpendable : Keeping::kUntilExpiry;
}

absl::Status CheckNote(const std::string& note) {
  return CheckAtMost("the size of note", std::ssize(note), kMaxNoteBytes);
}

}  // namespace

absl::Status Caller::Park(const v1::ParkRequest& in, v1::Nothing& /*out*/) {
  return With(
      in.handle(), [&](Session& session, Sequence& sequence) -> absl::Status {
        KVTIDE_RETURN_IF_ERROR(components_.snapshots.CheckName(in.name()));
        KVTIDE_RETURN_IF_ERROR(CheckNote(in.note()));
        KVTIDE_ASSIGN_OR_RETURN(const auto turn,
                                components_.parks.Take(tenant_, call_));
        KVTIDE_RETURN_IF_ERROR(components_.snapshots.Put(
            tenant_, in.name(), KeepingOf(in.expendable()),
            [&](ByteSink sink) {
              return SaveTo(sequence.cache, in.note(), sink);
            },
            call_.wanted));
        if (!in.keep()) session.Remove(sequence);
        return absl::OkStatus();
      });
}

absl::Status Caller::Resume(const v1::ResumeRequest& in,
                            v1::ResumeResponse& out) {
  KVTIDE_ASSIGN_OR_RETURN(const Registry::ActiveSession session,
                          Enter(in.session()));
  std::optional<Reservation> reservation;
  Loading loading = {.backing = components_.registry.options().backing,
                     .note = out.mutable_note(),
                     .most_header_bytes = kMaxHeaderBytes,
                     .check = CheckWithinLimits,
                     .admit = [&](const Cache& empty) -> absl::Status {
                       KVTIDE_ASSIGN_OR_RETURN(
                           reservation, Reservation::Take(session->quotas(),
                                                          Needs::Of(empty)));
                       return absl::OkStatus();
                     }};
  if (in.has_model_id()) loading.expected.model_id = in.model_id();
  KVTIDE_ASSIGN_OR_RETURN(loading.expected.layers, FromMessage(in.layers()));
  KVTIDE_ASSIGN_OR_RETURN(const auto turn,
                          components_.parks.Take(tenant_, call_));
  KVTIDE_RETURN_IF_ERROR(components_.registry.RescueFirst(tenant_, in.name()));
  KVTIDE_ASSIGN_OR_RETURN(ByteSource source,
                          components_.snapshots.Open(tenant_, in.name()));
  source.read =
      [&, read = std::move(source.read)](std::span<char> to) -> absl::Status {
    KVTIDE_RETURN_IF_ERROR(call_.wanted());
    return read(to);
  };
  KVTIDE_ASSIGN_OR_RETURN(
      Cache cache, LoadFrom(std::move(source), session->pool(), loading));
  KVTIDE_RETURN_IF_ERROR(CheckNote(out.note()));
  // An earlier release rescued a sequence just as its client had left it.
  if (in.name().starts_with(kRescuePrefix)) UndoHalfStep(cache);
  Reservation& taken =
      *reservation;  // NOLINT(bugprone-unchecked-optional-access)
  // Its pins are known only now.
  KVTIDE_RETURN_IF_ERROR(
      taken.Change(cache, Needs::Of(cache), [] { return absl::OkStatus(); }));
  return Admit(*session, std::move(taken), std::move(cache),
               *out.mutable_sequence());
}

absl::Status Caller::ExportSnapshot(
    const v1::SnapshotName& in,
    absl::FunctionRef<bool(const v1::SnapshotPiece&)> send) {
  KVTIDE_ASSIGN_OR_RETURN(const auto turn,
                          components_.streams.Take(tenant_, call_));
  KVTIDE_RETURN_IF_ERROR(components_.registry.RescueFirst(tenant_, in.name()));
  KVTIDE_ASSIGN_OR_RETURN(const ByteSource source,
                          components_.snapshots.Open(tenant_, in.name()));
  v1::SnapshotPiece piece;
  for (int64_t left = source.size; left > 0; left -= kPieceBytes) {
    piece.mutable_data()->resize(std::min(left, kPieceBytes));
    KVTIDE_RETURN_IF_ERROR(source.read(*piece.mutable_data()));
    if (!components_.streams.AwaitClient(turn, [&] { return send(piece); }))
      return absl::CancelledError("");
  }
  return absl::OkStatus();
}

absl::Status Caller::ImportSnapshot(
    absl::FunctionRef<bool(v1::SnapshotPiece&)> receive) {
  KVTIDE_ASSIGN_OR_RETURN(const auto turn,
                          components_.streams.Take(tenant_, call_));
  v1::SnapshotPiece piece;
  const auto next = [&] {
    return components_.streams.AwaitClient(turn,
                                           [&] { return receive(piece); });
  };
  next();
  const auto fill = [&](ByteSink sink) -> absl::Status {
    SnapshotChecker checker;
    do {
      KVTIDE_RETURN_IF_ERROR(checker.Add(piece.data()));
      KVTIDE_RETURN_IF_ERROR(sink(piece.data()));
    } while (next());
    return checker.Finish(kMaxNoteBytes);
  };
  return components_.snapshots.Put(tenant_, std::string(piece.name()),
                                   KeepingOf(piece.expendable()), fill,
                                   call_.wanted);
}

absl::Status Caller::ListSnapshots(const v1::Nothing& /*in*/,
                                   v1::SnapshotList& out) {
  KVTIDE_ASSIGN_OR_RETURN(const auto entries,
                          components_.snapshots.List(tenant_));
  for (const auto& [name, bytes, expiry, keeping] : entries) {
    v1::SnapshotList::Entry& entry = *out.add_snapshots();
    entry.set_name(name);
    entry.set_bytes(bytes);
    entry.set_expires_in_ms(
        std::max<int64_t>(1, (expiry - WallClock::now()) / milliseconds(1)));
    entry.set_expendable(keeping == Keeping::kExpendable);
  }
  return absl::OkStatus();
}

absl::Status Caller::DeleteSnapshot(const v1::SnapshotName& in,
                                    v1::Nothing& /*out*/) {
  return components_.snapshots.Delete(tenant_, in.name(), call_.wanted);
}

}  // namespace kvtide::server
