// Internal: snapshots in pieces, for the project's own programs.

#ifndef KVTIDE_CACHEMGR_STREAMS_H_
#define KVTIDE_CACHEMGR_STREAMS_H_

#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "cachemgr/snapshot.h"
#include "cachemgr/whole_file.h"

namespace kvtide {

class Cache;
class Pool;

// Bytes of a known number, to be read in order.
struct ByteSource {
  // The bytes must outlive it.
  static ByteSource Of(absl::string_view bytes);
  static absl::StatusOr<ByteSource> OfFile(const std::string& path);

  int64_t size = 0;
  std::function<absl::Status(std::span<char>)> read;
};

// As Cache::Save.
absl::Status SaveTo(const Cache& cache, absl::string_view note, ByteSink sink);

// As the arguments of Cache::Load.
struct Loading {
  ExpectedModel expected;
  std::string backing;
  std::string* note = nullptr;
  int64_t most_header_bytes = INT64_MAX;  // With the note.
  // Each of these that there is may refuse: the options, and then the cache
  // while that is still empty.
  std::function<absl::Status(const CacheOptions&)> check;
  std::function<absl::Status(const Cache&)> admit;
};

absl::StatusOr<Cache> LoadFrom(ByteSource source, const Pool& pool,
                               const Loading& loading);

// Checks the header and the checksum of a snapshot as it goes by.
class SnapshotChecker {
 public:
  absl::Status Add(absl::string_view bytes);
  absl::Status Finish(int64_t most_note_bytes) const;

 private:
  std::string start_;
  std::string end_;  // The last few bytes, which the checksum lacks.
  uint32_t checksum_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace kvtide

#endif  // KVTIDE_CACHEMGR_STREAMS_H_
