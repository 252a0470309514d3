#include "sidecar/handlers.h"

#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "base/status_macros.h"
#include "cachemgr/snapshot.h"
#include "replay/contract/adjudicate.h"
#include "sidecar/messages.h"

namespace kvtide::server {

absl::StatusOr<Registry::ActiveSession> Caller::Enter(
    const v1::Session& session) {
  return components_.registry.Enter(tenant_, session.epoch(), session.id());
}

template <typename Use>
absl::Status Caller::With(const v1::Handle& handle, Use use) {
  KVTIDE_ASSIGN_OR_RETURN(const Registry::ActiveSession session,
                          Enter(handle.session()));
  KVTIDE_ASSIGN_OR_RETURN(const auto sequence,
                          session->Find(handle.sequence()));
  const std::lock_guard sequence_lock(sequence->mutex);
  if (sequence->released) return NoSuchSequence(sequence->id);
  return use(*session, *sequence);
}

void Caller::Describe(const Session& session, Sequence& sequence,
                      v1::SequenceInfo& out) {
  v1::Handle& handle = *out.mutable_handle();
  handle.mutable_session()->set_epoch(components_.registry.epoch());
  handle.mutable_session()->set_id(session.id());
  handle.set_sequence(sequence.id);
  ToMessage(sequence.CollectStats(), *out.mutable_stats());
  out.set_last_step(sequence.last_step);
  out.set_rescue_name(sequence.rescue_name);
}

template <typename Make>
absl::Status Caller::Admit(Session& session, const Cache& like, Make make,
                           v1::SequenceInfo& out) {
  KVTIDE_ASSIGN_OR_RETURN(Sequence::Reservation reservation,
                          components_.registry.Reserve(like));
  ToMessage(like.options(), *out.mutable_options());
  absl::StatusOr<Cache> cache = make();
  KVTIDE_RETURN_IF_ERROR(cache.status());
  Describe(session,
           *components_.registry.Admit(session, std::move(reservation),
                                       *std::move(cache)),
           out);
  return absl::OkStatus();
}

absl::Status Caller::GetServerInfo(const v1::Nothing& /*in*/,
                                   v1::ServerInfo& out) {
  out = components_.info;
  out.set_reserved_bytes(components_.registry.memory().taken());
  return absl::OkStatus();
}

absl::Status Caller::OpenSession(const v1::Nothing& /*in*/, v1::Lease& out) {
  KVTIDE_ASSIGN_OR_RETURN(const uint64_t id,
                          components_.registry.Open(tenant_));
  out.mutable_session()->set_epoch(components_.info.epoch());
  out.mutable_session()->set_id(id);
  out.set_lease_ms(components_.info.lease_ms());
  out.set_kernels(components_.info.kernels());
  return absl::OkStatus();
}

absl::Status Caller::KeepAlive(const v1::Session& in, v1::Nothing& /*out*/) {
  return Enter(in).status();
}

absl::Status Caller::CloseSession(const v1::Session& in, v1::Nothing& /*out*/) {
  KVTIDE_ASSIGN_OR_RETURN(const Registry::ActiveSession session, Enter(in));
  components_.registry.Close(*session);
  return absl::OkStatus();
}

absl::Status Caller::AttachMemory(const v1::Ticket& in, v1::Nothing& /*out*/) {
  KVTIDE_ASSIGN_OR_RETURN(const Registry::ActiveSession session,
                          Enter(in.session()));
  KVTIDE_ASSIGN_OR_RETURN(const Descriptor file,
                          components_.descriptors.Claim(in.ticket()));
  KVTIDE_ASSIGN_OR_RETURN(Region region, MapRegion(file));
  session->set_region(std::move(region));
  return absl::OkStatus();
}

absl::Status Caller::Create(const v1::CreateRequest& in,
                            v1::SequenceInfo& out) {
  KVTIDE_ASSIGN_OR_RETURN(const Registry::ActiveSession session,
                          Enter(in.session()));
  KVTIDE_ASSIGN_OR_RETURN(
      const CacheOptions options,
      FromMessage(in.options(), components_.registry.options().backing));
  KVTIDE_ASSIGN_OR_RETURN(Cache cache, Cache::Create(options, session->pool()));
  return Admit(
      *session, cache, [&] { return std::move(cache); }, out);
}

absl::Status Caller::Fork(const v1::Handle& in, v1::SequenceInfo& out) {
  return With(in, [&](Session& session, Sequence& sequence) {
    return Admit(
        session, sequence.cache, [&] { return sequence.cache.Fork(); }, out);
  });
}

absl::Status Caller::Truncate(const v1::TruncateRequest& in,
                              v1::Nothing& /*out*/) {
  return With(in.handle(), [&](Session&, Sequence& sequence) {
    return sequence.cache.Truncate(in.tokens());
  });
}

absl::Status Caller::Pin(const v1::PinRequest& in, v1::Nothing& /*out*/) {
  return With(in.handle(), [&](Session&, Sequence& sequence) {
    return sequence.cache.Pin(in.start(), in.end());
  });
}

absl::Status Caller::Unpin(const v1::PinRequest& in, v1::Nothing& /*out*/) {
  return With(in.handle(), [&](Session&, Sequence& sequence) {
    return sequence.cache.Unpin(in.start(), in.end());
  });
}

absl::Status Caller::SetBudget(const v1::SetBudgetRequest& in,
                               v1::Nothing& /*out*/) {
  return With(in.handle(), [&](Session&, Sequence& sequence) {
    return components_.registry.SetBudget(sequence, in.budget());
  });
}

absl::Status Caller::Reset(const v1::Handle& in, v1::Nothing& /*out*/) {
  return With(in, [](Session&, Sequence& sequence) {
    sequence.CollectStats();
    sequence.cache.Reset();
    sequence.CollectStats();
    return absl::OkStatus();
  });
}

absl::Status Caller::Release(const v1::Handle& in, v1::Nothing& /*out*/) {
  return With(in, [](Session& session, Sequence& sequence) {
    session.Remove(sequence);
    return absl::OkStatus();
  });
}

absl::Status Caller::GetSequence(const v1::Handle& in, v1::SequenceInfo& out) {
  return With(in, [&](Session& session, Sequence& sequence) {
    Describe(session, sequence, out);
    ToMessage(sequence.cache.options(), *out.mutable_options());
    return absl::OkStatus();
  });
}

absl::Status Caller::Read(const v1::HeadRequest& in, v1::KeptRows& out) {
  return With(in.handle(), [&](Session&, Sequence& sequence) -> absl::Status {
    const Cache& cache = sequence.cache;
    KVTIDE_ASSIGN_OR_RETURN(const auto spans,
                            cache.Tiers(in.layer(), in.kv_head()));
    const LayerOptions& layer = cache.options().layers[in.layer()];
    int64_t bytes = 0;
    for (const TierSpan& span : spans) {
      if (span.tier == Tier::kCold) continue;
      bytes += (span.end - span.start) *
               (layer.head_dim + layer.value_dim + 2) * sizeof(float);
    }
    KVTIDE_RETURN_IF_ERROR(
        CheckAtMost("the size of the rows", bytes, kMaxMessageBytes));
    KVTIDE_ASSIGN_OR_RETURN(const auto rows,
                            cache.Read(in.layer(), in.kv_head()));
    ToMessage(rows, out);
    return absl::OkStatus();
  });
}

absl::Status Caller::GetTiers(const v1::HeadRequest& in, v1::TierSpans& out) {
  return With(in.handle(), [&](Session&, Sequence& sequence) {
    const auto spans = sequence.cache.Tiers(in.layer(), in.kv_head());
    if (spans.ok()) ToMessage(*spans, out);
    return spans.status();
  });
}

absl::Status Caller::ListSequences(const v1::Nothing& /*in*/,
                                   v1::SequenceList& out) {
  for (const auto& session : components_.registry.LiveSessions()) {
    if (session->tenant() != tenant_) continue;
    for (const auto& sequence : session->sequences()) {
      Describe(*session, *sequence, *out.add_sequences());
    }
  }
  return absl::OkStatus();
}

absl::Status Caller::Park(const v1::ParkRequest& in, v1::Nothing& /*out*/) {
  return With(
      in.handle(), [&](Session& session, Sequence& sequence) -> absl::Status {
        KVTIDE_RETURN_IF_ERROR(components_.snapshots.CheckName(in.name()));
        KVTIDE_RETURN_IF_ERROR(CheckAtMost(
            "the size of note", std::ssize(in.note()), kMaxNoteBytes));
        KVTIDE_ASSIGN_OR_RETURN(const auto snapshot,
                                sequence.cache.Save(in.note()));
        KVTIDE_RETURN_IF_ERROR(
            components_.snapshots.Put(tenant_, in.name(), snapshot));
        if (!in.keep()) session.Remove(sequence);
        return absl::OkStatus();
      });
}

absl::StatusOr<std::string> Caller::Export(const std::string& name) {
  components_.registry.AwaitRescue(tenant_, name);
  return components_.snapshots.Get(tenant_, name);
}

absl::Status Caller::Import(const std::string& name,
                            const std::string& snapshot) {
  KVTIDE_ASSIGN_OR_RETURN(const SnapshotHeader header,
                          ReadSnapshotHeader(snapshot));
  KVTIDE_RETURN_IF_ERROR(
      CheckAtMost("the size of note", std::ssize(header.note), kMaxNoteBytes));
  return components_.snapshots.Put(tenant_, name, snapshot);
}

absl::Status Caller::Resume(const v1::ResumeRequest& in,
                            v1::ResumeResponse& out) {
  KVTIDE_ASSIGN_OR_RETURN(const Registry::ActiveSession session,
                          Enter(in.session()));
  ExpectedModel expected;
  if (in.has_model_id()) expected.model_id = in.model_id();
  KVTIDE_ASSIGN_OR_RETURN(expected.layers, FromMessage(in.layers()));
  KVTIDE_ASSIGN_OR_RETURN(const std::string snapshot, Export(in.name()));
  KVTIDE_ASSIGN_OR_RETURN(SnapshotHeader header, ReadSnapshotHeader(snapshot));
  KVTIDE_RETURN_IF_ERROR(CheckWithinLimits(header.options));
  KVTIDE_ASSIGN_OR_RETURN(Cache cache,
                          Cache::Load(snapshot, session->pool(), expected,
                                      components_.registry.options().backing));
  // An earlier release rescued a sequence just as its client had left it.
  if (in.name().starts_with(kRescuePrefix)) UndoHalfStep(cache);
  out.set_note(std::move(header.note));
  return Admit(
      *session, cache, [&] { return std::move(cache); },
      *out.mutable_sequence());
}

absl::Status Caller::ListSnapshots(const v1::Nothing& /*in*/,
                                   v1::SnapshotList& out) {
  KVTIDE_ASSIGN_OR_RETURN(const auto entries,
                          components_.snapshots.List(tenant_));
  for (const auto& [name, bytes, time_left] : entries) {
    v1::SnapshotList::Entry& entry = *out.add_snapshots();
    entry.set_name(name);
    entry.set_bytes(bytes);
    entry.set_expires_in_ms(time_left.count());
  }
  return absl::OkStatus();
}

absl::Status Caller::DeleteSnapshot(const v1::SnapshotName& in,
                                    v1::Nothing& /*out*/) {
  return components_.snapshots.Delete(tenant_, in.name());
}

absl::Status Caller::Adjudicate(const v1::AdjudicateRequest& in,
                                v1::ContractResult& out) {
  KVTIDE_RETURN_IF_ERROR(CheckAtMost("the size of json", std::ssize(in.json()),
                                     replay::kMaxRequestBytes));
  KVTIDE_ASSIGN_OR_RETURN(out, replay::Adjudicate(in.json()));
  return absl::OkStatus();
}

}  // namespace kvtide::server
