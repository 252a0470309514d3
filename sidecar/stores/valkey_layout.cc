#include "sidecar/stores/valkey_layout.h"

#include <algorithm>
#include <random>
#include <span>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"

namespace kvtide::server::valkey {
namespace {

constexpr char kMagic[] = "kvtide-pieces";
constexpr char kVersion[] = "1";
constexpr char kExpendable[] = "expendable";
constexpr size_t kKeysAtOnce = 500;
constexpr size_t kAskedOfEach = 3;
// For a key whose time to live somebody has removed.
constexpr std::chrono::years kForever(100);

// One of another version is taken for a snapshot, which then does not open.
Manifest Parse(const std::string& key, std::span<const Reply> replies) {
  const int64_t left = replies[1].integer;
  if (replies[0].integer == 0 || left < -1) return {{key}};
  Manifest manifest = {
      {key, replies[0].integer,
       WallClock::now() + (left == -1 ? kForever : milliseconds(left))}};
  const std::vector<std::string> words = absl::StrSplit(replies[2].text, ' ');
  if (words.size() == 5 && words[0] == kMagic && words[1] == kVersion &&
      absl::SimpleAtoi(words[3], &manifest.entry.bytes)) {
    manifest.id = words[2];
    if (words[4] == kExpendable) manifest.entry.keeping = Keeping::kExpendable;
  }
  return manifest;
}

void Ask(const std::string& key, std::vector<Command>& commands) {
  const std::string name = kSnapshotPrefix + key;
  commands.insert(
      commands.end(),
      {{"STRLEN", name}, {"PTTL", name}, {"GETRANGE", name, "0", "127"}});
}

}  // namespace

std::string Manifest::Text() const {
  return absl::StrCat(
      kMagic, " ", kVersion, " ", id, " ", entry.bytes, " ",
      entry.keeping == Keeping::kExpendable ? kExpendable : "kept");
}

absl::StatusOr<std::vector<Manifest>> ReadManifests(
    Connection& connection, const std::vector<std::string>& keys) {
  std::vector<Manifest> manifests;
  for (std::span rest = keys; !rest.empty();) {
    const std::span some = rest.first(std::min(kKeysAtOnce, rest.size()));
    rest = rest.subspan(some.size());
    std::vector<Command> commands;
    for (const std::string& key : some) Ask(key, commands);
    KVTIDE_ASSIGN_OR_RETURN(const auto replies, connection.Call(commands));
    for (size_t i = 0; i < some.size(); ++i) {
      manifests.push_back(
          Parse(some[i], std::span(replies).subspan(i * kAskedOfEach)));
    }
  }
  return manifests;
}

absl::StatusOr<Manifest> WatchManifest(Connection& connection,
                                       const std::string& key) {
  std::vector<Command> commands = {{"WATCH", kSnapshotPrefix + key}};
  Ask(key, commands);
  KVTIDE_ASSIGN_OR_RETURN(const auto replies, connection.Call(commands));
  return Parse(key, std::span(replies).last(kAskedOfEach));
}

std::string NewId() {
  std::random_device random;
  std::uniform_int_distribution<uint64_t> any;
  return absl::StrCat(absl::Hex(any(random), absl::kZeroPad16),
                      absl::Hex(any(random), absl::kZeroPad16));
}

std::string Milliseconds(milliseconds time) {
  return absl::StrCat(time.count());
}

}  // namespace kvtide::server::valkey
