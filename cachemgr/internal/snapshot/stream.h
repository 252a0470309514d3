// The envelope of a snapshot, and the numbers, texts and lists in it. They pass
// through a buffer of a fixed size, however long the snapshot is.

#ifndef KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_STREAM_H_
#define KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_STREAM_H_

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <type_traits>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "cachemgr/streams.h"
#include "cachemgr/whole_file.h"

namespace kvtide::internal {

static_assert(std::endian::native == std::endian::little);

inline constexpr absl::string_view kSnapshotMagic = "kvtidesn";
inline constexpr uint32_t kSnapshotVersion = 3;
inline constexpr size_t kSnapshotBufferBytes = 1 << 20;

// After the sink's first failure it writes nothing.
class SnapshotWriter {
 public:
  explicit SnapshotWriter(ByteSink sink);

  template <typename... Numbers>
  void operator()(const Numbers&... numbers) {
    static_assert((std::is_arithmetic_v<Numbers> && ...));
    (std::memcpy(Extend(sizeof(numbers)).data(), &numbers, sizeof(numbers)),
     ...);
  }
  void Text(absl::string_view text);

  // A count, and then `each(item)` for the items.
  template <typename List, typename Each>
  void Items(const List& items, Each each) {
    (*this)(static_cast<uint32_t>(items.size()));
    for (const auto& item : items) each(item);
  }

  // Room for the next bytes, at most kSnapshotBufferBytes. It may be filled at
  // any time until something is written that does not fit.
  std::span<std::byte> Extend(size_t count);
  bool Fits(size_t count) const {
    return buffer_.size() + count <= kSnapshotBufferBytes;
  }

  absl::Status Finish();

 private:
  void Flush();

  const ByteSink sink_;
  std::string buffer_;
  uint32_t checksum_ = 0;
  absl::Status status_;
};

// Past the end it reads zeros, and is no longer ok.
class SnapshotReader {
 public:
  // Checks the envelope, and has `body` read what is inside. Damage is what is
  // reported if there is any, since it may be the cause of the body's error.
  static absl::Status Read(
      ByteSource source, absl::FunctionRef<absl::Status(SnapshotReader&)> body);

  uint32_t version() const { return version_; }
  bool ok() const { return ok_; }
  // As stated, whether or not it was all there.
  uint32_t longest_text() const { return longest_text_; }
  int64_t bytes_left() const { return unread_ + std::ssize(rest_) - withheld_; }
  // Until the next such call, it acts as if it ended after that many bytes.
  void AllowOnly(int64_t bytes) {
    withheld_ = std::max<int64_t>(0, unread_ + std::ssize(rest_) - bytes);
  }

  // At most kSnapshotBufferBytes, which last until the next call. Empty if
  // there are not so many.
  std::span<const std::byte> Bytes(size_t count);

  template <typename... Numbers>
  void operator()(Numbers&... numbers) {
    static_assert((std::is_arithmetic_v<Numbers> && ...));
    (Take(&numbers, sizeof(numbers)), ...);
  }
  void Text(std::string& text);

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
  explicit SnapshotReader(ByteSource source);

  void Take(void* to, size_t count);
  void Refill();
  absl::Status Finish();

  ByteSource source_;
  int64_t unread_;  // Of the source, before its checksum.
  int64_t withheld_ = 0;
  std::string buffer_;
  absl::string_view rest_;  // The end of the buffer.
  uint32_t checksum_ = 0;
  uint32_t version_ = 0;
  uint32_t longest_text_ = 0;
  bool ok_ = true;
  absl::Status status_;  // The source's.
};

absl::Status NotASnapshot();
absl::Status CorruptSnapshot(absl::string_view how);
// For a snapshot that holds `what`, which this release does not know.
absl::Status FromLaterRelease(absl::string_view what);

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_SNAPSHOT_STREAM_H_
