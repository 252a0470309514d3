#include "cachemgr/internal/room.h"

namespace kvtide::internal {
namespace {

void Follow(Sequence& sequence, const Relocation& relocation) {
  if (!relocation.empty()) sequence.table.Relocate(relocation);
}

}  // namespace

absl::Status SecureRoom(Sequence& sequence, const Room& room) {
  PageMemory& memory = *sequence.memory;
  if (room.written_bytes == 0) return absl::OkStatus();
  if (memory.shared() && memory.ReserveMore(room.written_bytes).ok()) {
    return absl::OkStatus();
  }
  memory.left_alone() ? Shrink(sequence) : Compact(sequence);
  return memory.ReserveTotal(room.total_bytes);
}

void ReleaseRoom(Sequence& sequence) {
  const int64_t used = sequence.used_bytes();
  sequence.table.NotePeak(used);
  sequence.memory->Settle(sequence.table.counts().peak_bytes - used);
}

WindowBlocks Allocate(Sequence& sequence, const Storage& storage) {
  return {sequence.memory->Allocate(storage.bytes.keys),
          sequence.memory->Allocate(storage.bytes.values)};
}

void Free(Sequence& sequence, const WindowBlocks& blocks,
          const Storage& storage) {
  sequence.memory->Free(blocks.keys, storage.bytes.keys);
  sequence.memory->Free(blocks.values, storage.bytes.values);
}

void Compact(Sequence& sequence) {
  Follow(sequence, sequence.memory->Compact());
}

void Shrink(Sequence& sequence) {
  Compact(sequence);
  Follow(sequence, sequence.memory->Shrink(sequence.table.charged_bytes()));
}

}  // namespace kvtide::internal
