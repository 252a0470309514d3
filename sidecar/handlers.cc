// The calls on snapshots are in snapshot_handlers.cc.

#include "sidecar/handlers.h"

#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "base/status_macros.h"
#include "cachemgr/setup.h"
#include "replay/contract/adjudicate.h"
#include "sidecar/messages.h"

namespace kvtide::server {

absl::StatusOr<Registry::ActiveSession> Caller::Enter(
    const v1::Session& session) {
  return components_.registry.Enter(tenant_, session.epoch(), session.id());
}

absl::Status Caller::With(
    const v1::Handle& handle,
    absl::FunctionRef<absl::Status(Session&, Sequence&)> use) {
  KVTIDE_ASSIGN_OR_RETURN(const Registry::ActiveSession session,
                          Enter(handle.session()));
  KVTIDE_ASSIGN_OR_RETURN(const auto sequence,
                          session->Find(handle.sequence()));
  const std::lock_guard sequence_lock(sequence->mutex);
  KVTIDE_RETURN_IF_ERROR(sequence->BeginCall(handle.round()));
  return use(*session, *sequence);
}

void Caller::Describe(const Session& session, const Sequence& sequence,
                      const CacheStats& stats, v1::SequenceInfo& out) {
  v1::Handle& handle = *out.mutable_handle();
  handle.mutable_session()->set_epoch(components_.registry.epoch());
  handle.mutable_session()->set_id(session.id());
  handle.set_sequence(sequence.id);
  ToMessage(stats, *out.mutable_stats());
  out.set_last_step(sequence.last_step);
  out.set_rescue_name(sequence.rescue_name);
}

absl::Status Caller::Admit(Session& session, Reservation reservation,
                           Cache cache, v1::SequenceInfo& out) {
  // Nobody would ever release a sequence whose handle came too late.
  KVTIDE_RETURN_IF_ERROR(call_.wanted());
  ToMessage(cache.options(), *out.mutable_options());
  const auto sequence = components_.registry.Admit(
      session, std::move(reservation), std::move(cache));
  Describe(session, *sequence, sequence->RecentStats(), out);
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
  KVTIDE_ASSIGN_OR_RETURN(
      Reservation reservation,
      Reservation::Take(session->quotas(), Needs::Of(cache)));
  return Admit(*session, std::move(reservation), std::move(cache), out);
}

absl::Status Caller::Fork(const v1::Handle& in, v1::SequenceInfo& out) {
  return With(in, [&](Session& session, Sequence& sequence) -> absl::Status {
    KVTIDE_ASSIGN_OR_RETURN(
        Reservation reservation,
        Reservation::Take(session.quotas(), Needs::Of(sequence.cache)));
    KVTIDE_ASSIGN_OR_RETURN(Cache fork, sequence.cache.Fork());
    return Admit(session, std::move(reservation), std::move(fork), out);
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
    Cache& cache = sequence.cache;
    const int64_t tokens =
        0 <= in.start() && in.start() <= in.end() ? in.end() - in.start() : 0;
    return sequence.reservation.Change(cache, Needs::Of(cache, tokens), [&] {
      return cache.Pin(in.start(), in.end());
    });
  });
}

absl::Status Caller::Unpin(const v1::PinRequest& in, v1::Nothing& /*out*/) {
  return With(in.handle(), [&](Session&, Sequence& sequence) {
    return sequence.cache.Unpin(in.start(), in.end());
  });
}

absl::Status Caller::SetBudget(const v1::SetBudgetRequest& in,
                               v1::Nothing& /*out*/) {
  return With(in.handle(), [&](Session&, Sequence& sequence) -> absl::Status {
    Cache& cache = sequence.cache;
    CacheOptions options = cache.options();
    options.budget = in.budget();
    KVTIDE_RETURN_IF_ERROR(CheckWithinLimits(options));
    // An empty cache tells what the budget comes to.
    KVTIDE_ASSIGN_OR_RETURN(const Cache like,
                            Cache::Create(options, cache.pool()));
    Needs wanted = Needs::Of(like);
    wanted.memory_bytes += MostBytesPinned(cache);
    return sequence.reservation.Change(
        cache, wanted, [&] { return cache.SetBudget(in.budget()); });
  });
}

absl::Status Caller::Reset(const v1::Handle& in, v1::Nothing& /*out*/) {
  return With(in, [](Session&, Sequence& sequence) {
    sequence.CollectStats();
    return sequence.reservation.Change(sequence.cache, {}, [&] {
      sequence.cache.Reset();
      sequence.CollectStats();
      return absl::OkStatus();
    });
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
    Describe(session, sequence, sequence.CollectStats(), out);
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
      Describe(*session, *sequence, sequence->RecentStats(),
               *out.add_sequences());
    }
  }
  return absl::OkStatus();
}

absl::Status Caller::Adjudicate(const v1::AdjudicateRequest& in,
                                v1::ContractResult& out) {
  KVTIDE_RETURN_IF_ERROR(CheckAtMost("the size of json", std::ssize(in.json()),
                                     replay::kMaxRequestBytes));
  KVTIDE_ASSIGN_OR_RETURN(out, replay::Adjudicate(in.json()));
  return absl::OkStatus();
}

}  // namespace kvtide::server
