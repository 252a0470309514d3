// Snapshots in Valkey or Redis. The pieces go first, under a name of their own,
// and one transaction then makes them the key's.

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "sidecar/log.h"
#include "sidecar/stores/key_set.h"
#include "sidecar/stores/store.h"
#include "sidecar/stores/valkey_client.h"
#include "sidecar/stores/valkey_layout.h"
#include "sidecar/stores/valkey_reader.h"

namespace kvtide::server {
namespace valkey {
namespace {

constexpr size_t kJournalEntries = 10'000;
constexpr int kChangeTries = 32;

Command JournalEntry(const std::string& key) {
  return {"XADD", kJournal, "MAXLEN", "~", absl::StrCat(kJournalEntries),
          "*",    "key",    key};
}

// A list of pieces on its way, which expires unless it is committed.
class Upload {
 public:
  explicit Upload(Connection& connection) : connection_(connection) {}

  const std::string& id() const { return id_; }
  int64_t bytes() const { return bytes_; }

  absl::Status Add(absl::string_view bytes) {
    bytes_ += std::ssize(bytes);
    while (!bytes.empty()) {
      if (piece_.size() == kPieceBytes) KVTIDE_RETURN_IF_ERROR(Flush());
      const absl::string_view part =
          bytes.substr(0, kPieceBytes - piece_.size());
      piece_.append(part.data(), part.size());
      bytes.remove_prefix(part.size());
    }
    return absl::OkStatus();
  }

  absl::Status Flush() {
    std::vector<Command> commands = {
        {"RPUSH", kPiecesPrefix + id_},
        {"PEXPIRE", kPiecesPrefix + id_, Milliseconds(kLitterLife)}};
    commands[0].push_back(std::exchange(piece_, {}));
    KVTIDE_ASSIGN_OR_RETURN(const Reply done,
                            connection_.Transact(std::move(commands)));
    if (!done.nil && done.items[0].integer == ++pieces_)
      return absl::OkStatus();
    return connection_.Failure("it has dropped a part of the snapshot");
  }

 private:
  Connection& connection_;
  const std::string id_ = NewId();
  std::string piece_;
  int64_t pieces_ = 0;
  int64_t bytes_ = 0;
};

// What to do with the pieces of a snapshot that goes.
absl::StatusOr<Command> Disposal(Connection& connection, const Manifest& old) {
  const std::string readers = kReadersPrefix + old.id;
  KVTIDE_ASSIGN_OR_RETURN(
      const auto replies,
      connection.Call({{"WATCH", readers}, {"EXISTS", readers}}));
  if (replies[1].integer == 0) return Command{"UNLINK", kPiecesPrefix + old.id};
  return Command{"PEXPIRE", kPiecesPrefix + old.id, Milliseconds(kLitterLife)};
}

absl::StatusOr<Store::Entries> Look(Connection& connection,
                                    const std::set<std::string>& keys) {
  KVTIDE_ASSIGN_OR_RETURN(
      auto manifests, ReadManifests(connection, {keys.begin(), keys.end()}));
  Store::Entries entries;
  for (Manifest& manifest : manifests)
    entries.push_back(std::move(manifest.entry));
  return entries;
}

class ValkeyStore final : public Store {
 public:
  ValkeyStore(std::unique_ptr<Client> client, milliseconds time_to_live)
      : client_(std::move(client)), time_to_live_(time_to_live) {}

  std::string kind() const override { return "valkey"; }

  absl::Status Put(const std::string& key, Keeping keeping, Fill fill,
                   Consent consent) override {
    KVTIDE_ASSIGN_OR_RETURN(const auto connection, client_->Connect());
    Upload upload(*connection);
    const std::string pieces = kPiecesPrefix + upload.id();
    // This sends nothing if the connection broke, when the commit may stand.
    absl::Cleanup undo = [&] {
      connection->CallOne({"UNLINK", pieces}).IgnoreError();
    };
    KVTIDE_RETURN_IF_ERROR(
        fill([&](absl::string_view bytes) { return upload.Add(bytes); }));
    KVTIDE_RETURN_IF_ERROR(upload.Flush());
    const Manifest manifest = {{key, upload.bytes(), {}, keeping}, upload.id()};
    const std::string life = Milliseconds(time_to_live_);
    KVTIDE_RETURN_IF_ERROR(
        Change(*connection, key, consent,
               {{"SET", kSnapshotPrefix + key, manifest.Text(), "PX", life},
                {"PEXPIRE", pieces, life}}));
    std::move(undo).Cancel();
    return absl::OkStatus();
  }

  absl::StatusOr<ByteSource> Open(const std::string& key) override {
    KVTIDE_ASSIGN_OR_RETURN(const auto connection, client_->Connect());
    return OpenSnapshot(connection, key);
  }

  absl::Status Delete(const std::string& key, Consent consent) override {
    KVTIDE_ASSIGN_OR_RETURN(const auto connection, client_->Connect());
    const auto if_there = [&](const Entry& entry) {
      return entry.bytes == 0 ? absl::NotFoundError("") : consent(entry);
    };
    absl::Status status =
        Change(*connection, key, if_there, {{"UNLINK", kSnapshotPrefix + key}});
    if (!absl::IsResourceExhausted(status)) return status;
    // A full Valkey takes no transaction, nor anybody's new snapshot.
    KVTIDE_ASSIGN_OR_RETURN(const auto old, ReadManifests(*connection, {key}));
    KVTIDE_RETURN_IF_ERROR(if_there(old[0].entry));
    const absl::Cleanup note = [&] { unannounced_.Add({key}); };
    return connection
        ->CallOne({"UNLINK", kSnapshotPrefix + key, kPiecesPrefix + old[0].id})
        .status();
  }

  absl::StatusOr<Entries> List(const std::string& prefix) override {
    KVTIDE_ASSIGN_OR_RETURN(const auto connection, client_->Connect());
    std::set<std::string> keys;
    Command scan = {"SCAN",  "0",
                    "MATCH", absl::StrCat(kSnapshotPrefix, prefix, "*"),
                    "COUNT", "1000"};
    do {
      KVTIDE_ASSIGN_OR_RETURN(const Reply reply, connection->CallOne(scan));
      if (reply.items.size() != 2) return connection->Failure("an odd reply");
      scan[1] = reply.items[0].text;
      for (const Reply& name : reply.items[1].items) {
        keys.emplace(absl::StripPrefix(name.text, kSnapshotPrefix));
      }
    } while (scan[1] != "0");
    return Look(*connection, keys);
  }

  absl::StatusOr<std::optional<Entries>> Changes() override {
    KVTIDE_ASSIGN_OR_RETURN(const auto connection, client_->Connect());
    std::set<std::string> keys = unannounced_.Take();
    std::vector<Command> late(keys.size());
    std::ranges::transform(keys, late.begin(), JournalEntry);
    if (!connection->Call(late).ok()) unannounced_.Add(keys);
    KVTIDE_ASSIGN_OR_RETURN(
        const Reply journal,
        connection->CallOne(
            {"XRANGE", kJournal, last_seen_.empty() ? "-" : last_seen_, "+"}));
    // The journal has no gap if it still has the entry that was seen last.
    bool whole = last_seen_.empty() && journal.items.size() < kJournalEntries;
    std::string last;
    for (const Reply& line : journal.items) {
      if (line.items.size() != 2 || line.items[1].items.size() < 2)
        return connection->Failure("an odd reply");
      last = line.items[0].text;
      whole = whole || last == last_seen_;
      if (last != last_seen_) keys.insert(line.items[1].items[1].text);
    }
    std::optional<Entries> entries;
    if (whole) {
      KVTIDE_ASSIGN_OR_RETURN(entries, Look(*connection, keys));
    }
    last_seen_ = last;
    return entries;
  }

 private:
  absl::Status Change(Connection& connection, const std::string& key,
                      Consent consent, const std::vector<Command>& change) {
    for (int tries = 0; tries < kChangeTries; ++tries) {
      KVTIDE_ASSIGN_OR_RETURN(const Manifest old,
                              WatchManifest(connection, key));
      if (absl::Status refusal = consent(old.entry); !refusal.ok()) {
        connection.Transact({}).IgnoreError();  // Ends the watch.
        return refusal;
      }
      std::vector<Command> commands = change;
      if (!old.id.empty()) {
        KVTIDE_ASSIGN_OR_RETURN(commands.emplace_back(),
                                Disposal(connection, old));
      }
      commands.push_back(JournalEntry(key));
      KVTIDE_ASSIGN_OR_RETURN(const Reply done,
                              connection.Transact(std::move(commands)));
      if (!done.nil) return absl::OkStatus();
    }
    return connection.Failure("the snapshot keeps changing; try again");
  }

  const std::unique_ptr<Client> client_;
  const milliseconds time_to_live_;
  KeySet unannounced_;     // Changed, but not in the journal yet.
  std::string last_seen_;  // In the journal.
};

absl::Status CheckFit(Connection& connection, const StoreOptions& options) {
  // A replica refuses this.
  KVTIDE_RETURN_IF_ERROR(connection.CallOne({"UNLINK", "kvtide:a"}).status());
  const absl::StatusOr<Reply> info = connection.CallOne({"INFO"});
  const auto says = [&](absl::string_view line) {
    return info.ok() && absl::StrContains(info->text, line);
  };
  if (!options.may_evict && !says("maxmemory_policy:noeviction")) {
    return absl::FailedPreconditionError(absl::StrCat(
        "Valkey could drop snapshots that were acknowledged, as ",
        info.ok() ? "its maxmemory-policy is not noeviction; set that"
                  : "it refuses INFO, which would show its maxmemory-policy; "
                    "allow that",
        ", or accept the risk with --store-may-evict"));
  }
  if (says("aof_enabled:0")) {
    Log("Valkey has appendonly off, so its restart would lose recent "
        "snapshots");
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace valkey

absl::StatusOr<std::unique_ptr<Store>> OpenValkeyStore(
    const StoreOptions& options) {
  KVTIDE_ASSIGN_OR_RETURN(auto client, valkey::Client::Create(options));
  KVTIDE_ASSIGN_OR_RETURN(const auto connection, client->Connect());
  KVTIDE_RETURN_IF_ERROR(valkey::CheckFit(*connection, options));
  return std::make_unique<valkey::ValkeyStore>(std::move(client),
                                               options.time_to_live);
}

}  // namespace kvtide::server
