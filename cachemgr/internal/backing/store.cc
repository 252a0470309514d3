#include "cachemgr/internal/backing/store.h"

#include <algorithm>
#include <iostream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/crc32c.h"

namespace kvtide::internal {
namespace {

uint32_t Checksum(std::span<const std::byte> bytes) {
  return Crc32c({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

}  // namespace

BackingStore::Record::Record(BackingStore& store,
                             std::span<const std::byte> bytes)
    : store_(store),
      offset_(store.Place(static_cast<int>(bytes.size()))),
      size_(static_cast<int>(bytes.size())),
      checksum_(Checksum(bytes)) {}

BackingStore::~BackingStore() {
  if (!writer_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  writer_.join();
}

int64_t BackingStore::Place(int size) {
  const std::lock_guard lock(mutex_);
  ++records_;
  quota_->used_bytes += size;
  if (std::vector<int64_t>& holes = holes_[size]; !holes.empty()) {
    const int64_t offset = holes.back();
    holes.pop_back();
    return offset;
  }
  if (end_ % kMediumChunkBytes + size > kMediumChunkBytes) {
    end_ = kernels::RoundUp(end_, kMediumChunkBytes);
  }
  return std::exchange(end_, end_ + size);
}

void BackingStore::Release(const Record& record) {
  std::unique_lock lock(mutex_);
  if (record.queued_) {
    const auto write = std::ranges::find(queue_, &record, &Write::record);
    if (write != queue_.end()) write->record = nullptr;
  }
  if (record.kept_.has_value()) {
    kept_bytes_ -= record.size_;
    kept_.erase(*record.kept_);
  }
  holes_[record.size_].push_back(record.offset_);
  quota_->used_bytes -= record.size_;
  if (--records_ > 0) return;
  changed_.wait(lock, [&] { return queue_.empty() || records_ > 0; });
  if (records_ > 0) return;
  holes_.clear();
  end_ = 0;
  medium_->Clear();
}

void BackingStore::Lose(Record& record, const absl::Status& cause) {
  record.lost_ = true;
  if (losses_++ > 0) return;
  std::cerr << absl::StrCat(
      "kvtide: warning: the backing store has failed (", cause.message(),
      "), so some windows have lost their exact pages; see backing_faults in "
      "the statistics\n");
}

std::shared_ptr<BackingStore::Record> BackingStore::Put(
    std::vector<std::byte> bytes) {
  auto record = std::make_shared<Record>(*this, bytes);
  if (!medium_->is_file()) {
    const absl::Status status = medium_->Write(record->offset_, bytes);
    if (!status.ok()) Lose(*record, status);
    return record;
  }
  std::unique_lock lock(mutex_);
  if (!writer_.joinable()) {
    writer_ = std::thread(&BackingStore::WriteQueued, this);
  }
  changed_.wait(lock,
                [&] { return queued_bytes_ + record->size_ <= kQueueBytes; });
  record->queued_ = true;
  queued_bytes_ += record->size_;
  queue_.push_back({record.get(), record->offset_, std::move(bytes)});
  changed_.notify_all();
  return record;
}

void BackingStore::WriteQueued() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (stopping_) return;
    const Write& write = queue_.front();
    if (write.record != nullptr) {
      lock.unlock();
      const absl::Status status = medium_->Write(write.offset, write.bytes);
      lock.lock();
      if (write.record != nullptr) {
        if (!status.ok()) Lose(*write.record, status);
        write.record->queued_ = false;  // It may be gone at once after this.
      }
    }
    queued_bytes_ -= std::ssize(write.bytes);
    queue_.pop_front();
    changed_.notify_all();
  }
}

// From what is still to be written, or what has been kept.
bool BackingStore::CopyHeld(const Record& record, std::span<std::byte> room) {
  if (!is_file()) return false;
  const std::lock_guard lock(mutex_);
  if (record.kept_.has_value()) {
    kept_.splice(kept_.begin(), kept_, *record.kept_);
    std::ranges::copy(kept_.front().bytes, room.begin());
    return true;
  }
  if (!record.queued_) return false;
  const auto write = std::ranges::find(queue_, &record, &Write::record);
  if (write != queue_.end()) std::ranges::copy(write->bytes, room.begin());
  return write != queue_.end();
}

std::optional<std::span<const std::byte>> BackingStore::Get(
    Record& record, std::span<std::byte> room) {
  if (CopyHeld(record, room)) return room;
  if (record.lost()) return std::nullopt;
  const auto bytes = medium_->Read(record.offset_, room);
  if (bytes.ok() && Checksum(*bytes) == record.checksum_) return *bytes;
  Lose(record, bytes.ok() ? absl::DataLossError("a checksum is wrong")
                          : bytes.status());
  return std::nullopt;
}

std::optional<std::span<const std::byte>> BackingStore::GetAndKeep(
    Record& record, std::span<std::byte> room) {
  const auto bytes = Get(record, room);
  if (!is_file() || !bytes.has_value()) return bytes;
  const std::lock_guard lock(mutex_);
  if (record.kept_.has_value()) return bytes;
  kept_.push_front({&record, {bytes->begin(), bytes->end()}});
  record.kept_ = kept_.begin();
  record.read_ahead_ = true;
  for (kept_bytes_ += record.size_; kept_bytes_ > most_kept_bytes_;
       kept_.pop_back()) {
    Record& oldest = *kept_.back().record;
    kept_bytes_ -= oldest.size_;
    oldest.kept_.reset();
    oldest.read_ahead_ = false;
  }
  return bytes;
}

void BackingStore::KeepUpTo(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  most_kept_bytes_ = std::max<int64_t>(most_kept_bytes_, bytes);
}

void BackingStore::ReadAhead(Record& record) {
  if (record.queued_ || record.read_ahead_.exchange(true)) return;
  medium_->ReadAhead(record.offset_, record.size_);
}

}  // namespace kvtide::internal
