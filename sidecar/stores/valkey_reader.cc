#include "sidecar/stores/valkey_reader.h"

#include <cstdint>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "sidecar/stores/valkey_layout.h"

namespace kvtide::server::valkey {
namespace {

constexpr int kOpenTries = 8;

// While it is among a snapshot's readers, whoever replaces that leaves the
// pieces, for the last reader to remove.
class Reader {
 public:
  // The connection watches the snapshot's key.
  Reader(std::shared_ptr<Connection> connection, Manifest manifest)
      : connection_(std::move(connection)), manifest_(std::move(manifest)) {}

  ~Reader() {
    if (!name_.empty()) Leave().IgnoreError();
  }

  absl::Status Begin() {
    if (!manifest_.id.empty() && manifest_.entry.bytes > int64_t{kPieceBytes}) {
      name_ = NewId();
      const std::string readers = kReadersPrefix + manifest_.id;
      // A full Valkey refuses this, and can still be read.
      connection_
          ->Call({{"SADD", readers, name_},
                  {"PEXPIRE", readers, Milliseconds(kLitterLife)}})
          .IgnoreError();
    }
    return Fetch();
  }

  absl::Status Read(std::span<char> to) {
    while (!to.empty()) {
      if (rest_.empty()) {
        const absl::Status status = Fetch();
        if (absl::IsNotFound(status)) {
          return connection_->Failure(
              "the snapshot changed while it was read; try again");
        }
        KVTIDE_RETURN_IF_ERROR(status);
      }
      const size_t count = rest_.copy(to.data(), to.size());
      rest_.remove_prefix(count);
      to = to.subspan(count);
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Leave() {
    const std::string readers = kReadersPrefix + manifest_.id;
    KVTIDE_ASSIGN_OR_RETURN(
        const auto replies,
        connection_->Call({{"SREM", readers, name_}, {"EXISTS", readers}}));
    KVTIDE_ASSIGN_OR_RETURN(const auto now,
                            ReadManifests(*connection_, {manifest_.entry.key}));
    if (replies[1].integer > 0 || now[0].id == manifest_.id)
      return absl::OkStatus();
    return connection_->CallOne({"UNLINK", kPiecesPrefix + manifest_.id})
        .status();
  }

  // kNotFound if the piece is no longer to be had.
  absl::Status Fetch() {
    const bool whole = manifest_.id.empty();
    const Command ask =
        whole ? Command{"GETRANGE", kSnapshotPrefix + manifest_.entry.key,
                        absl::StrCat(fetched_bytes_),
                        absl::StrCat(fetched_bytes_ + kPieceBytes - 1)}
              : Command{"LINDEX", kPiecesPrefix + manifest_.id,
                        absl::StrCat(fetched_pieces_++)};
    KVTIDE_ASSIGN_OR_RETURN(Reply reply, connection_->CallOne(ask));
    piece_ = std::move(reply.text);
    rest_ = piece_;
    fetched_bytes_ += std::ssize(piece_);
    if (piece_.empty()) return absl::NotFoundError("");
    if (fetched_bytes_ < manifest_.entry.bytes) return absl::OkStatus();
    // Ends the watch. A list of pieces never changes, but a string may have.
    KVTIDE_ASSIGN_OR_RETURN(reply, connection_->Transact({}));
    return whole && reply.nil ? absl::NotFoundError("") : absl::OkStatus();
  }

  const std::shared_ptr<Connection> connection_;
  const Manifest manifest_;
  std::string name_;  // Among the readers.
  int64_t fetched_pieces_ = 0;
  int64_t fetched_bytes_ = 0;
  std::string piece_;
  absl::string_view rest_;  // The end of the piece.
};

}  // namespace

absl::StatusOr<ByteSource> OpenSnapshot(
    const std::shared_ptr<Connection>& connection, const std::string& key) {
  for (int tries = 0; tries < kOpenTries; ++tries) {
    KVTIDE_ASSIGN_OR_RETURN(const Manifest manifest,
                            WatchManifest(*connection, key));
    if (manifest.entry.bytes > 0) {
      const auto reader = std::make_shared<Reader>(connection, manifest);
      absl::Status status = reader->Begin();
      if (status.ok()) {
        return ByteSource{manifest.entry.bytes, [reader](std::span<char> to) {
                            return reader->Read(to);
                          }};
      }
      if (!absl::IsNotFound(status)) return status;
    }
    // Either there is none, or it has been replaced just now.
    KVTIDE_ASSIGN_OR_RETURN(const Reply unchanged, connection->Transact({}));
    if (!unchanged.nil && (manifest.entry.bytes == 0 || tries > 0))
      return absl::NotFoundError("");
  }
  return connection->Failure("the snapshot keeps changing; try again");
}

}  // namespace kvtide::server::valkey
