// The envelope of a snapshot, and the writing and reading of its fields. A
// Writer and a Reader are called alike, so one function describes each record
// to both.

#ifndef KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_FORMAT_H_
#define KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_FORMAT_H_

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "cachemgr/snapshot.h"

namespace kvtide::internal {

static_assert(std::endian::native == std::endian::little);

inline constexpr absl::string_view kSnapshotMagic = "kvtidesn";

class SnapshotWriter {
 public:
  explicit SnapshotWriter(SnapshotHeader header);

  template <typename... Numbers>
  void operator()(const Numbers&... numbers) {
    static_assert((std::is_arithmetic_v<Numbers> && ...));
    (bytes_.append(reinterpret_cast<const char*>(&numbers), sizeof(numbers)),
     ...);
  }

  // A count, and then `each(item)` for the items.
  template <typename List, typename Each>
  void Items(List& items, Each each, uint32_t /*most*/ = 0) {
    (*this)(static_cast<uint32_t>(items.size()));
    for (auto& item : items) each(item);
  }

  // Room at the end, which holds until the next call.
  char* Extend(size_t count) {
    bytes_.resize(bytes_.size() + count);
    return bytes_.data() + bytes_.size() - count;
  }

  std::string Finish() &&;

 private:
  std::string bytes_;
};

// Past the end it reads zeros, and is no longer ok.
class SnapshotReader {
 public:
  // Checks the envelope, and reads the header.
  static absl::StatusOr<SnapshotReader> Open(absl::string_view snapshot);

  const SnapshotHeader& header() const { return header_; }
  bool ok() const { return ok_; }
  absl::string_view rest() const { return rest_; }

  // Empty if there are not so many.
  absl::string_view Bytes(size_t count) {
    ok_ = ok_ && count <= rest_.size();
    if (!ok_) return {};
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  template <typename... Numbers>
  void operator()(Numbers&... numbers) {
    static_assert((std::is_arithmetic_v<Numbers> && ...));
    (Take(&numbers, sizeof(numbers)), ...);
  }

  // Grows the list only as its items really come, whatever the count claims.
  template <typename List, typename Each>
  void Items(List& items, Each each, uint32_t most = UINT32_MAX) {
    uint32_t count = 0;
    (*this)(count);
    ok_ = ok_ && count <= most;
    for (items.clear(); ok_ && items.size() < count; each(items.back())) {
      items.push_back({});
    }
    items.shrink_to_fit();
  }

 private:
  void Take(void* to, size_t count) {
    ok_ = ok_ && count <= rest_.size();
    std::memset(to, 0, count);
    if (!ok_) return;
    std::memcpy(to, rest_.data(), count);
    rest_.remove_prefix(count);
  }

  SnapshotHeader header_;
  absl::string_view rest_;
  bool ok_ = true;
};

absl::Status CorruptSnapshot(absl::string_view how);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_FORMAT_H_
