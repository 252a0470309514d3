#include "sidecar/step.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace kvtide::server {
namespace {

// Less than a message, to leave room for the rest of the response.
constexpr int64_t kMaxOutputBytes = kMaxMessageBytes - (1 << 20);

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

int64_t BytesOf(const MutableTokens& rows) {
  return rows.tokens * rows.token_stride * ElementBytes(rows.dtype);
}

bool IsShared(const v1::Tensor& tensor) {
  return tensor.place_case() == v1::Tensor::kOffset;
}

// With no data yet, unless it is in shared memory.
absl::StatusOr<MutableTokens> ViewOf(absl::string_view field,
                                     const v1::Tensor& tensor,
                                     const Region& region) {
  KVTIDE_ASSIGN_OR_RETURN(
      const DType dtype,
      DTypeNamed(absl::StrCat(field, ".dtype"), tensor.dtype().substr(0, 32)));
  if (tensor.tokens() < 0 || tensor.tokens() > kMaxStepRows ||
      std::min(tensor.heads(), tensor.dim()) < 1 ||
      std::max(tensor.heads(), tensor.dim()) > 1 << 16) {
    return Invalid(field, " has the impossible shape [", tensor.tokens(), ", ",
                   tensor.heads(), ", ", tensor.dim(), "]");
  }
  auto rows = MutableTokens::Dense(nullptr, dtype, tensor.tokens(),
                                   tensor.heads(), tensor.dim());
  if (!IsShared(tensor)) return rows;
  const uint64_t offset = tensor.offset();
  if (offset % 4 != 0 || offset > region.bytes ||
      static_cast<uint64_t>(BytesOf(rows)) > region.bytes - offset) {
    return Invalid(field, " has ", BytesOf(rows), " bytes at offset ", offset,
                   ", but must lie at a multiple of 4 within the session's ",
                   region.bytes, " bytes of shared memory");
  }
  rows.data = region.data.get() + offset;
  return rows;
}

absl::StatusOr<Tokens> InputOf(absl::string_view field,
                               const v1::Tensor& tensor, const Region& region) {
  KVTIDE_ASSIGN_OR_RETURN(const MutableTokens rows,
                          ViewOf(field, tensor, region));
  if (!IsShared(tensor) && std::ssize(tensor.data()) != BytesOf(rows)) {
    return Invalid(field, ".data has ", tensor.data().size(),
                   " bytes, but its shape needs ", BytesOf(rows));
  }
  return Tokens::Dense(IsShared(tensor) ? rows.data : tensor.data().data(),
                       rows.dtype, rows.tokens, rows.heads, rows.dim);
}

// One entry on its way. Attention writes to the server's own memory, so what is
// kept for a retry is never the client's to change.
struct PendingEntry {
  std::shared_ptr<Sequence> sequence;
  AttendRequest request;
  std::byte* shared_output = nullptr;
  std::string output;
  absl::Status status;
};

absl::Status Prepare(const Session& session,
                     const v1::StepRequest::Entry& entry, const Region& region,
                     int64_t& output_bytes, PendingEntry& item) {
  KVTIDE_ASSIGN_OR_RETURN(item.sequence, session.Find(entry.sequence()));
  auto& [cache, queries, fresh, output] = item.request;
  cache = &item.sequence->cache;
  KVTIDE_ASSIGN_OR_RETURN(queries, InputOf("queries", entry.queries(), region));
  KVTIDE_ASSIGN_OR_RETURN(fresh.keys, InputOf("keys", entry.keys(), region));
  KVTIDE_ASSIGN_OR_RETURN(fresh.values,
                          InputOf("values", entry.values(), region));
  KVTIDE_ASSIGN_OR_RETURN(output, ViewOf("output", entry.output(), region));
  if (fresh.keys.tokens * fresh.keys.heads > kMaxStepRows ||
      BytesOf(output) > kMaxOutputBytes - output_bytes) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a step takes at most ", kMaxStepRows,
                     " rows of keys and gives at most ", kMaxOutputBytes,
                     " bytes; send fewer tokens at a time"));
  }
  output_bytes += BytesOf(output);
  item.shared_output = static_cast<std::byte*>(output.data);
  item.output.resize(BytesOf(output));
  output.data = item.output.data();
  return absl::OkStatus();
}

// Whether the step is a new one. If it is the last again, gives its output.
absl::StatusOr<bool> IsNew(const v1::StepRequest::Entry& entry,
                           PendingEntry& item) {
  Sequence& sequence = *item.sequence;
  KVTIDE_RETURN_IF_ERROR(sequence.BeginCall(entry.round()));
  const uint64_t step = entry.step();
  if (step == sequence.last_step + 1) return true;
  if (step == 0 || step != sequence.last_step) {
    return absl::FailedPreconditionError(
        absl::StrCat("step is ", step, ", but the sequence's last was ",
                     sequence.last_step.load()));
  }
  if (!sequence.last_output ||
      sequence.last_output->size() != item.output.size()) {
    return absl::FailedPreconditionError(
        absl::StrCat("step ", step,
                     " was applied, but no such output is kept; truncate the "
                     "sequence and send its tokens as a new step"));
  }
  item.output = *sequence.last_output;
  return false;
}

void Commit(PendingEntry& item, Quota& retry_room) {
  Sequence& sequence = *item.sequence;
  ++sequence.last_step;
  sequence.RefreshStats();
  sequence.last_output.reset();
  sequence.last_output_room = {};
  if (auto room = retry_room.Take(std::ssize(item.output)); room.ok()) {
    sequence.last_output_room = *std::move(room);
    sequence.last_output = item.output;
  }
}

}  // namespace

absl::StatusOr<v1::StepResponse> RunStep(Session& session,
                                         const v1::StepRequest& request,
                                         Quota& retry_room, Metrics& metrics) {
  KVTIDE_RETURN_IF_ERROR(CheckAtMost("the number of entries",
                                     request.entries_size(), kMaxEntries));
  const Region region = session.region();
  std::vector<PendingEntry> items(request.entries_size());
  std::map<uint64_t, int> entries;  // Locks are taken in this order.
  int64_t output_bytes = 0;
  for (int i = 0; i < request.entries_size(); ++i) {
    const v1::StepRequest::Entry& entry = request.entries(i);
    items[i].status = Prepare(session, entry, region, output_bytes, items[i]);
    if (items[i].status.ok() && !entries.emplace(entry.sequence(), i).second) {
      items[i].status =
          Invalid("sequence ", entry.sequence(), " is in the batch twice");
    }
  }

  std::vector<std::unique_lock<std::mutex>> locks;
  std::vector<PendingEntry*> fresh;
  std::vector<AttendRequest> batch;
  for (const auto& [id, i] : entries) {
    locks.emplace_back(items[i].sequence->mutex);
    const absl::StatusOr<bool> is_new = IsNew(request.entries(i), items[i]);
    items[i].status = is_new.status();
    if (!is_new.value_or(false)) continue;
    fresh.push_back(&items[i]);
    batch.push_back(items[i].request);
  }
  const std::vector<absl::Status> statuses =
      session.pool().Attend(request.layer(), batch);
  for (size_t i = 0; i < fresh.size(); ++i) {
    fresh[i]->status = statuses[i];
    if (statuses[i].ok()) Commit(*fresh[i], retry_room);
  }
  locks.clear();

  v1::StepResponse response;
  for (PendingEntry& item : items) {
    v1::StepResponse::Result& result = *response.add_results();
    metrics.CountRefusal(item.status);
    if (!item.status.ok()) {
      result.set_code(item.status.raw_code());
      result.set_message(std::string(item.status.message()));
    } else if (item.shared_output != nullptr) {
      std::ranges::copy(item.output,
                        reinterpret_cast<char*>(item.shared_output));
    } else {
      result.set_output(std::move(item.output));
    }
  }
  return response;
}

}  // namespace kvtide::server
