// llama.cpp saves a slot as the f16 rows of each tensor in turn: every layer's
// keys, and then every layer's values. The plugin fills those bytes with a
// snapshot if one fits, and otherwise with the rows. docs/llama.md has the
// format. Neither direction can report a failure, so a bad slot fails later.

#ifndef KVTIDE_LLAMA_SAVED_SLOT_H_
#define KVTIDE_LLAMA_SAVED_SLOT_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "c/kvtide.h"
#include "llama/rows.h"
#include "llama/slots.h"

namespace kvtide::llama {

// One tensor's part of a saved slot.
struct Piece {
  int layer;  // Among those that are served, or -1.
  Role role;
  size_t offset;  // Of its bytes, in all the pieces'.
};

class SlotWriter {
 public:
  // `cache` holds `tokens`. The first piece has `first_bytes` of the `bytes`.
  SlotWriter(const Model& model, absl::StatusOr<Owned<kvtide_cache>> cache,
             int64_t tokens, size_t first_bytes, size_t bytes);

  void Write(const Piece& piece, std::span<std::byte> to);

 private:
  absl::Status Prepare(size_t first_bytes, size_t bytes);
  absl::Status WriteRows(const Piece& piece, std::span<std::byte> to) const;

  const Model& model_;
  absl::StatusOr<Owned<kvtide_cache>> cache_;
  const int64_t tokens_;
  std::string framed_;  // Empty if it writes rows.
};

class SlotReader {
 public:
  explicit SlotReader(int64_t tokens) : tokens_(tokens) {}

  int64_t tokens() const { return tokens_; }
  // Takes every piece, in order.
  void Read(const Piece& piece, std::span<const std::byte> from);
  absl::StatusOr<Owned<kvtide_cache>> Finish(const Slots& slots) const;

 private:
  absl::StatusOr<Owned<kvtide_cache>> FromSnapshot(const Slots& slots) const;
  absl::StatusOr<Owned<kvtide_cache>> FromRows(const Slots& slots) const;

  const int64_t tokens_;
  bool framed_ = false;
  size_t wanted_bytes_ = SIZE_MAX;
  std::vector<std::byte> bytes_;
  std::vector<size_t> offsets_[2];  // Of each served layer's, by Role.
};

}  // namespace kvtide::llama

#endif  // KVTIDE_LLAMA_SAVED_SLOT_H_
