#include "kernels/cpu/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <tuple>
#include <utility>
#include <vector>

namespace kvtide::kernels {
namespace {

// About 100 microseconds of work, or a few times what a wake-up costs.
constexpr int64_t kOperationsPerThread = 2'000'000;
// Lent threads are spinning, and so need no waking.
constexpr int64_t kOperationsPerLentThread = 100'000;
// A worker's last index mostly ends sooner than a sleeper could be woken.
constexpr std::chrono::microseconds kLongestSpin(200);

struct Loop {
  void TakeIndices(int thread) {
    for (int64_t i = next++; i < count; i = next++) body(i, thread);
  }

  ThreadPool::Body body;
  int64_t count;
  int wanted;  // Workers that may still join.
  std::atomic<int64_t> next = 0;
  std::atomic<int> busy = 0;
};

}  // namespace

class ThreadPool::Workers {
 public:
  ~Workers() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  void Run(Loop& loop) {
    std::unique_lock lock(mutex_);
    while (std::ssize(threads_) < loop.wanted) {
      threads_.emplace_back(&Workers::Work, this);
    }
    wanting_.push_back(&loop);
    lock.unlock();
    wake_.notify_all();
    loop.TakeIndices(0);
    const auto patience = std::chrono::steady_clock::now() + kLongestSpin;
    while (loop.busy > 0 && std::chrono::steady_clock::now() < patience) {
      std::this_thread::yield();
    }
    lock.lock();
    // A worker that wakes only now is not waited for.
    std::erase(wanting_, &loop);
    idle_.wait(lock, [&] { return loop.busy == 0; });
  }

 private:
  void Work() {
    std::unique_lock lock(mutex_);
    while (true) {
      wake_.wait(lock, [&] { return stopping_ || !wanting_.empty(); });
      if (stopping_) return;
      Loop& loop = *wanting_.front();
      const int thread = loop.wanted--;
      if (loop.wanted == 0) wanting_.erase(wanting_.begin());
      ++loop.busy;
      lock.unlock();
      loop.TakeIndices(thread);
      lock.lock();
      if (--loop.busy == 0) idle_.notify_all();
    }
  }

  std::mutex mutex_;  // Guards what follows, and each loop's `wanted`.
  std::condition_variable wake_;
  std::condition_variable idle_;
  std::vector<std::thread> threads_;
  std::vector<Loop*> wanting_;
  bool stopping_ = false;
};

ThreadPool::ThreadPool(int threads, Lender lender)
    : threads_(threads),
      lender_(std::move(lender)),
      workers_(std::make_unique<Workers>()),
      after_fork_([this] {
        // The parent's workers are not here to be joined.
        std::ignore = workers_.release();
        workers_ = std::make_unique<Workers>();
      }) {}

ThreadPool::~ThreadPool() = default;

void ThreadPool::ParallelFor(int64_t count, int64_t operations, Body body) {
  const int64_t worth =
      operations / (lender_ ? kOperationsPerLentThread : kOperationsPerThread);
  const int threads = std::min({int64_t{threads_}, count, worth});
  Loop loop = {body, count, threads - 1};
  if (threads <= 1) return loop.TakeIndices(0);
  if (!lender_) return workers_->Run(loop);
  lender_(threads, [&] {
    if (const int thread = loop.busy++; thread < threads)
      loop.TakeIndices(thread);
  });
}

}  // namespace kvtide::kernels
