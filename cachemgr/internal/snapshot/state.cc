#include "cachemgr/internal/snapshot/state.h"

#include <algorithm>
#include <utility>

#include "base/status_macros.h"
#include "cachemgr/internal/budget.h"
#include "cachemgr/internal/checks.h"
#include "cachemgr/internal/edits.h"
#include "cachemgr/internal/room.h"
#include "cachemgr/internal/snapshot/old_versions.h"
#include "cachemgr/internal/snapshot/saved_table.h"
#include "cachemgr/internal/snapshot/table.h"

namespace kvtide::internal {
namespace {

using eviction::Accounting;

// Calls `visit(block, bytes)` for the bytes in use of every block. The rest is
// never written out: it may hold what another sequence left there.
template <typename Visit>
void ForEachBlock(PageTable& table, Visit visit) {
  table.ForEachWindow([&](const LayerLayout& layer, const Storage& storage,
                          const WindowBlocks& blocks, TokenRun run) {
    for (const kernels::Role role : kRoles) {
      const auto [codes, scales] = layer.UsedBytes(storage, role, run.tokens);
      if (codes > 0) visit(blocks[role].codes, codes);
      if (scales > 0) visit(blocks[role].scales, scales);
    }
  });
}

// Each page follows a mark, and not a count, as it may turn out to be lost.
enum Mark : uint8_t { kEnd, kInTable, kInIndex };

void WriteExactPages(ExactPages& exact, SnapshotWriter& writer) {
  for (const WindowId& id : exact.List()) {
    const auto page = exact.Read(id);
    if (!page.has_value()) continue;
    const WindowIndex::Entry* indexed = exact.index().Find(id);
    writer(uint8_t{indexed == nullptr ? kInTable : kInIndex}, id.layer, id.head,
           id.index, exact.Find(id)->recalls);
    if (indexed != nullptr) writer(indexed->wanted_until);
    std::ranges::copy(*page, writer.Extend(page->size()).begin());
  }
  const auto [recalls, read_bytes, faults] = exact.counts();
  writer(uint8_t{kEnd}, recalls, read_bytes, faults);
}

absl::Status ReadExactPages(SnapshotReader& reader, const PageTable& table,
                            ExactPages& exact) {
  const auto corrupt = [] {
    return CorruptSnapshot("its exact pages do not match its table");
  };
  for (uint8_t mark = kEnd; reader(mark), mark != kEnd;) {
    WindowId id;
    int64_t recalls = 0;
    reader(id.layer, id.head, id.index, recalls);
    int64_t wanted_until = 0;
    if (mark == kInIndex) reader(wanted_until);
    const bool placed = mark == kInIndex ? CanBeIndexed(table, id)
                                         : FullWindow(table, id) != nullptr;
    if (!placed || !exact.WithinLimit(id.layer) || exact.Has(id) ||
        !IsCount(recalls) || !IsCount(wanted_until))
      return corrupt();
    if (!exact.HasRoom(id.layer)) {
      return absl::ResourceExhaustedError(
          "the snapshot's exact pages would pass the limit of the pool's "
          "backing stores; release a cache");
    }
    const auto page = reader.Bytes(exact.PageBytes(id.layer));
    if (!reader.ok()) return corrupt();
    exact.Adopt(id, page, recalls);
    if (mark != kInIndex) continue;
    const TokenRun run = table.RunOf(id.layer, {.index = id.index});
    exact.index().Add(id, exact.ViewOf(id.layer, run, page)).wanted_until =
        wanted_until;
  }
  auto& [recalls, read_bytes, faults] = exact.counts();
  reader(recalls, read_bytes, faults);
  const bool whole =
      reader.ok() && IsCount(recalls) && IsCount(read_bytes) && IsCount(faults);
  return whole ? absl::OkStatus() : corrupt();
}

// Its pages alone must fit. If this release charges more for the rest than the
// writer's did, a policy that makes room will do so.
bool CanFit(const Sequence& sequence, int64_t page_bytes) {
  const PageTable& table = sequence.table;
  const int64_t budget = sequence.limits.budget_bytes;
  if (sequence.layout->accounting == Accounting::kKeepsAll)
    return table.charged_bytes() <= budget;
  return LeastBudget(table, table.pins(), kMaxTokens) <= budget &&
         (page_bytes <= budget || !sequence.layout->hard_budget());
}

absl::Status ReadPages(SnapshotReader& reader, Sequence& sequence) {
  PageTable& table = sequence.table;
  int64_t size = 0;
  ForEachBlock(table, [&](Block /*block*/, int bytes) { size += bytes; });
  if (size != reader.bytes_left())
    return CorruptSnapshot("its pages do not match its table");
  if (!CanFit(sequence, size))
    return CorruptSnapshot("it holds more than its budget");
  if (size == 0) return absl::OkStatus();
  KVTIDE_RETURN_IF_ERROR(
      SecureRoom(sequence, {table.charged_bytes(), table.charged_bytes()}));
  table.ForEachWindow([&](const LayerLayout& /*layer*/, const Storage& storage,
                          WindowBlocks& blocks, TokenRun /*run*/) {
    blocks = Allocate(sequence, storage);
  });
  ForEachBlock(table, [&](Block block, int bytes) {
    sequence.backend().Upload(sequence.memory->Address(block),
                              reader.Bytes(bytes));
  });
  ReleaseRoom(sequence);
  return sequence.status();
}

}  // namespace

void WriteState(Sequence& sequence, SnapshotWriter& writer) {
  WriteTable(sequence.table, *sequence.policy, writer);
  if (sequence.exact.store() != nullptr)
    WriteExactPages(sequence.exact, writer);
  kernels::Backend& backend = sequence.backend();
  ForEachBlock(sequence.table, [&](Block block, int bytes) {
    if (!writer.Fits(bytes)) backend.Synchronize();
    backend.Download(writer.Extend(bytes), sequence.memory->Address(block));
  });
  backend.Synchronize();
}

absl::Status ReadState(SnapshotReader& reader, Sequence& sequence) {
  const Layout& layout = *sequence.layout;
  SavedTable saved = reader.version() < 3 ? ReadOldTable(reader, layout)
                                          : ReadTable(reader, layout);
  if (!reader.ok()) return CorruptSnapshot("its table of windows is cut short");
  KVTIDE_RETURN_IF_ERROR(RestorePolicy(saved, *sequence.policy));
  KVTIDE_ASSIGN_OR_RETURN(sequence.table,
                          RestoreTable(std::move(saved), layout));
  if (sequence.exact.store() != nullptr) {
    KVTIDE_RETURN_IF_ERROR(
        ReadExactPages(reader, sequence.table, sequence.exact));
  }
  KVTIDE_RETURN_IF_ERROR(ReadPages(reader, sequence));
  const Limits limits = sequence.limits;
  if (!layout.hard_budget() ||
      sequence.table.charged_bytes() <= limits.budget_bytes)
    return absl::OkStatus();
  sequence.limits.budget_bytes = sequence.table.charged_bytes();
  return SetLimits(sequence, limits);
}

}  // namespace kvtide::internal
