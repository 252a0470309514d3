#include "kernels/cpu/thread_pool.h"

#include <algorithm>
#include <cstdint>
#include <mutex>

namespace kvtide::kernels {
namespace {

// About 100 microseconds of work, or a few times what a wake-up costs.
constexpr int64_t kOperationsPerThread = 2'000'000;

}  // namespace

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::ParallelFor(int64_t count, int64_t operations, Body body) {
  const int helpers = static_cast<int>(
      std::min({int64_t{threads_}, count, operations / kOperationsPerThread}) -
      1);
  count_ = count;
  next_ = 0;
  if (helpers <= 0) {
    TakeIndices(body, 0);
    return;
  }
  while (std::ssize(workers_) < helpers) {
    workers_.emplace_back(&ThreadPool::Work, this, workers_.size() + 1);
  }
  std::unique_lock lock(mutex_);
  body_ = &body;
  wanted_ = helpers;
  lock.unlock();
  wake_.notify_all();
  TakeIndices(body, 0);
  lock.lock();
  wanted_ = 0;  // A worker that wakes only now is not waited for.
  idle_.wait(lock, [&] { return busy_ == 0; });
  body_ = nullptr;
}

void ThreadPool::Work(int thread) {
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [&] { return stopping_ || wanted_ > 0; });
    if (stopping_) return;
    --wanted_;
    ++busy_;
    const Body body = *body_;
    lock.unlock();
    TakeIndices(body, thread);
    lock.lock();
    if (--busy_ == 0) idle_.notify_one();
  }
}

void ThreadPool::TakeIndices(Body body, int thread) {
  for (int64_t i = next_++; i < count_; i = next_++) body(i, thread);
}

}  // namespace kvtide::kernels
