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
  holes_[record.size_].push_back(record.offset_);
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
      "), so some windows keep only their warm pages; see backing_faults in "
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

bool BackingStore::CopyQueued(const Record& record,
                              std::vector<std::byte>& room) {
  if (!record.queued_) return false;
  const std::lock_guard lock(mutex_);
  const auto write = std::ranges::find(queue_, &record, &Write::record);
  if (write != queue_.end()) room = write->bytes;
  return write != queue_.end();
}

std::optional<std::span<const std::byte>> BackingStore::Get(
    Record& record, std::vector<std::byte>& room) {
  if (CopyQueued(record, room)) return room;
  if (record.lost()) return std::nullopt;
  room.resize(record.size_);
  const auto bytes = medium_->Read(record.offset_, room);
  if (bytes.ok() && Checksum(*bytes) == record.checksum_) return *bytes;
  Lose(record, bytes.ok() ? absl::DataLossError("a checksum is wrong")
                          : bytes.status());
  return std::nullopt;
}

}  // namespace kvtide::internal
