#ifndef KVTIDE_CACHEMGR_INTERNAL_BACKING_STORE_H_
#define KVTIDE_CACHEMGR_INTERNAL_BACKING_STORE_H_

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "base/after_fork.h"
#include "cachemgr/internal/backing/medium.h"

namespace kvtide::internal {

// What the stores of one pool hold together, and may.
struct BackingQuota {
  std::atomic<int64_t> used_bytes = 0;
  std::atomic<int64_t> limit_bytes = INT64_MAX;
};

// Immutable, checksummed records on a medium. The caches of a pool share one
// store for each place. A record that fails is lost for good, and the first
// such failure is told on standard error. Thread-safe; no lock is held while
// the medium is read or written.
class BackingStore {
  struct Kept;

 public:
  // Put waits while this much is still to be written.
  static constexpr int64_t kQueueBytes = 8 << 20;

  // Its space is free again once nothing refers to it. It must not outlive the
  // store.
  class Record {
   public:
    Record(BackingStore& store, std::span<const std::byte> bytes);
    Record(const Record&) = delete;
    Record& operator=(const Record&) = delete;
    ~Record() { store_.Release(*this); }

    bool lost() const { return lost_; }

   private:
    friend class BackingStore;

    BackingStore& store_;
    const int64_t offset_;
    const int size_;
    const uint32_t checksum_;
    std::atomic<bool> lost_ = false;
    std::atomic<bool> queued_ = false;
    std::atomic<bool> read_ahead_ = false;
    std::optional<std::list<Kept>::iterator> kept_;  // Under the store's mutex.
  };

  explicit BackingStore(
      std::unique_ptr<Medium> medium,
      std::shared_ptr<BackingQuota> quota = std::make_shared<BackingQuota>())
      : medium_(std::move(medium)), quota_(std::move(quota)) {}
  BackingStore(const BackingStore&) = delete;
  BackingStore& operator=(const BackingStore&) = delete;
  ~BackingStore();

  // What is left of the quota, which Put does not check.
  int64_t free_bytes() const {
    return quota_->limit_bytes - quota_->used_bytes;
  }
  // At most kMediumChunkBytes. A file is written to later.
  std::shared_ptr<Record> Put(std::vector<std::byte> bytes);
  // Nothing if it is lost. The bytes are in `room`, which has their size, or
  // else last as long as the record.
  std::optional<std::span<const std::byte>> Get(Record& record,
                                                std::span<std::byte> room);
  // As Get, for a record that will be wanted again. Of those from a file, the
  // latest stay in memory.
  std::optional<std::span<const std::byte>> GetAndKeep(
      Record& record, std::span<std::byte> room);
  // Lets at least so many bytes stay.
  void KeepUpTo(int64_t bytes);
  void ReadAhead(Record& record);

  bool is_file() const { return medium_->is_file(); }
  bool in_memory() const { return medium_->in_memory(); }
  // Where a record that is not lost lies, unchecked; null if not in memory.
  const std::byte* Address(const Record& record) const {
    return medium_->Address(record.offset_);
  }

  // Whether this is a child of fork(2), and the medium is its parent's file.
  // The store must then be neither used nor destroyed.
  bool inherited() const { return inherited_; }
  int64_t losses() const { return losses_; }
  int64_t scratch_bytes() const {
    return is_file() ? kQueueBytes + most_kept_bytes_ : 0;
  }

 private:
  struct Write {
    Record* record;  // Null once it has been released.
    int64_t offset;
    std::vector<std::byte> bytes;
  };

  struct Kept {
    Record* record;
    std::vector<std::byte> bytes;
  };

  int64_t Place(int size);
  void Release(const Record& record);
  void Lose(Record& record, const absl::Status& cause);
  bool CopyHeld(const Record& record, std::span<std::byte> room);
  void WriteQueued();

  const std::unique_ptr<Medium> medium_;
  const std::shared_ptr<BackingQuota> quota_;
  std::atomic<int64_t> losses_ = 0;
  std::atomic<int64_t> most_kept_bytes_ = 0;
  bool inherited_ = false;

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable changed_;
  std::thread writer_;
  int64_t records_ = 0;
  int64_t end_ = 0;
  std::map<int, std::vector<int64_t>> holes_;  // By size.
  // In order, so a place that is used again ends with its latest bytes. The
  // first stays here while it is being written.
  std::deque<Write> queue_;
  int64_t queued_bytes_ = 0;
  std::list<Kept> kept_;  // The latest first.
  int64_t kept_bytes_ = 0;
  bool stopping_ = false;

  AfterFork after_fork_{[this] { inherited_ = medium_->is_file(); }};
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_BACKING_STORE_H_
