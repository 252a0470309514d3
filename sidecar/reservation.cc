#include "sidecar/reservation.h"

#include <algorithm>
#include <utility>

#include "base/status_macros.h"
#include "cachemgr/setup.h"
#include "sidecar/limits.h"
#include "sidecar/messages.h"

namespace kvtide::server {

Quotas::Quotas(int64_t memory_bytes, int64_t backing_bytes)
    : sessions(kMaxSessions, "session", "close one"),
      sequences(kMaxSequences, "sequence", "release one"),
      memory(memory_bytes, "bytes of the server's memory",
             "lower the budget, park a sequence or raise --memory"),
      disk(backing_bytes, "bytes of the server's backing directory",
           "lower backing_limit, park a sequence or raise --backing-size") {}

Quotas::Quotas(const Allowance& allowance, Quotas& server)
    : sessions(allowance.sessions, "of the tenant's quota of sessions",
               "close one", &server.sessions),
      sequences(allowance.sequences, "of the tenant's quota of sequences",
                "release one", &server.sequences),
      memory(allowance.memory_bytes, "bytes of the tenant's memory quota",
             "lower the budget, or park a sequence", &server.memory),
      disk(allowance.backing_bytes, "bytes of the tenant's backing quota",
           "lower backing_limit, or park a sequence", &server.disk) {}

Needs Needs::Of(const Cache& cache, int64_t more_pinned_tokens) {
  const CacheStats stats = cache.stats();
  const int64_t most =
      MostBytesUnpinned(cache) + MostBytesPinned(cache, more_pinned_tokens);
  const int64_t on_disk =
      IsOnDisk(cache.options()) ? stats.backing_limit_bytes : 0;
  return {std::max(stats.used_bytes, most) + stats.index_limit_bytes +
              stats.backing_limit_bytes - on_disk,
          on_disk};
}

absl::StatusOr<Reservation> Reservation::Take(Quotas& quotas, Needs needs) {
  Reservation taken(quotas);
  KVTIDE_ASSIGN_OR_RETURN(taken.slot_, quotas.sequences.Take(1));
  KVTIDE_ASSIGN_OR_RETURN(taken.memory_,
                          quotas.memory.Take(needs.memory_bytes));
  KVTIDE_ASSIGN_OR_RETURN(taken.disk_, quotas.disk.Take(needs.disk_bytes));
  return taken;
}

absl::Status Reservation::Change(const Cache& cache, Needs wanted,
                                 absl::FunctionRef<absl::Status()> change) {
  KVTIDE_ASSIGN_OR_RETURN(Quota::Share more_memory,
                          quotas_->memory.Take(std::max<int64_t>(
                              0, wanted.memory_bytes - memory_.amount())));
  KVTIDE_ASSIGN_OR_RETURN(Quota::Share more_disk,
                          quotas_->disk.Take(std::max<int64_t>(
                              0, wanted.disk_bytes - disk_.amount())));
  KVTIDE_RETURN_IF_ERROR(change());
  const Needs needs = Needs::Of(cache);
  memory_.Adjust(std::move(more_memory), needs.memory_bytes);
  disk_.Adjust(std::move(more_disk), needs.disk_bytes);
  return absl::OkStatus();
}

}  // namespace kvtide::server
