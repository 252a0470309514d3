#include "cachemgr/internal/snapshot/stream.h"

#include <algorithm>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/crc32c.h"
#include "base/status_macros.h"

namespace kvtide::internal {

namespace {

absl::Status CheckVersion(uint32_t version) {
  if (version >= 1 && version <= kSnapshotVersion) return absl::OkStatus();
  return absl::UnimplementedError(absl::StrCat(
      "the snapshot is of version ", version, ", but this kvtide reads 1 to ",
      kSnapshotVersion, "; use a newer kvtide"));
}

}  // namespace

absl::Status NotASnapshot() {
  return absl::DataLossError("this is not a kvtide snapshot");
}

absl::Status CorruptSnapshot(absl::string_view how) {
  return absl::DataLossError(absl::StrCat("the snapshot is corrupt: ", how,
                                          "; read the prompt again"));
}

absl::Status FromLaterRelease(absl::string_view what) {
  return absl::UnimplementedError(
      absl::StrCat("the snapshot has ", absl::CEscape(what.substr(0, 100)),
                   ", which this kvtide does not know; use a newer kvtide"));
}

SnapshotWriter::SnapshotWriter(ByteSink sink)
    : sink_(sink), buffer_(kSnapshotMagic) {
  buffer_.reserve(kSnapshotBufferBytes);
  (*this)(kSnapshotVersion);
}

void SnapshotWriter::Text(absl::string_view text) {
  (*this)(static_cast<uint32_t>(text.size()));
  while (!text.empty()) {
    const size_t count = std::min(text.size(), kSnapshotBufferBytes);
    std::memcpy(Extend(count).data(), text.data(), count);
    text.remove_prefix(count);
  }
}

std::span<std::byte> SnapshotWriter::Extend(size_t count) {
  if (!Fits(count)) Flush();
  buffer_.resize(buffer_.size() + count);
  return std::as_writable_bytes(std::span(buffer_).last(count));
}

void SnapshotWriter::Flush() {
  checksum_ = Crc32c(buffer_, checksum_);
  if (status_.ok()) status_ = sink_(buffer_);
  buffer_.clear();
}

absl::Status SnapshotWriter::Finish() {
  (*this)(Crc32c(buffer_, checksum_));
  Flush();
  return status_;
}

SnapshotReader::SnapshotReader(ByteSource source)
    : source_(std::move(source)),
      unread_(std::max<int64_t>(0, source_.size - int64_t{sizeof(checksum_)})) {
}

absl::Status SnapshotReader::Read(
    ByteSource source, absl::FunctionRef<absl::Status(SnapshotReader&)> body) {
  SnapshotReader reader(std::move(source));
  const std::span magic = std::as_bytes(std::span(kSnapshotMagic));
  if (!std::ranges::equal(reader.Bytes(magic.size()), magic)) {
    KVTIDE_RETURN_IF_ERROR(reader.status_);
    return NotASnapshot();
  }
  reader(reader.version_);
  if (!reader.ok()) return CorruptSnapshot("it is cut short");
  absl::Status status = CheckVersion(reader.version_);
  if (status.ok()) status = body(reader);
  KVTIDE_RETURN_IF_ERROR(reader.Finish());
  return status;
}

// Keeps what is left of the buffer, and reads on behind it.
void SnapshotReader::Refill() {
  const size_t kept = rest_.size();
  const auto more = std::min<size_t>(kSnapshotBufferBytes - kept, unread_);
  buffer_.erase(0, buffer_.size() - kept);
  buffer_.resize(kept + more);
  const std::span<char> fresh = std::span(buffer_).last(more);
  if (status_.ok()) status_ = source_.read(fresh);
  checksum_ = Crc32c({fresh.data(), fresh.size()}, checksum_);
  unread_ -= static_cast<int64_t>(more);
  rest_ = buffer_;
}

std::span<const std::byte> SnapshotReader::Bytes(size_t count) {
  ok_ = ok_ && std::cmp_less_equal(count, bytes_left());
  if (ok_ && count > rest_.size()) Refill();
  ok_ = ok_ && status_.ok() && count <= rest_.size();
  if (!ok_) return {};
  return std::as_bytes(
      std::span(std::exchange(rest_, rest_.substr(count)).data(), count));
}

void SnapshotReader::Take(void* to, size_t count) {
  std::memset(to, 0, count);
  std::ranges::copy(Bytes(count), static_cast<std::byte*>(to));
}

void SnapshotReader::Text(std::string& text) {
  uint32_t count = 0;
  (*this)(count);
  longest_text_ = std::max(longest_text_, count);
  ok_ = ok_ && count <= bytes_left();
  text.resize(ok_ ? count : 0);
  for (size_t at = 0; at < text.size(); at += kSnapshotBufferBytes) {
    Take(&text[at], std::min(kSnapshotBufferBytes, text.size() - at));
  }
}

// Every version ends in this checksum.
absl::Status SnapshotReader::Finish() {
  while (status_.ok() && unread_ > 0) {
    rest_ = {};
    Refill();
  }
  KVTIDE_RETURN_IF_ERROR(status_);
  uint32_t stated = 0;
  KVTIDE_RETURN_IF_ERROR(
      source_.read({reinterpret_cast<char*>(&stated), sizeof(stated)}));
  return stated == checksum_ ? absl::OkStatus()
                             : CorruptSnapshot("its checksum is wrong");
}

}  // namespace kvtide::internal
