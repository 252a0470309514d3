#ifndef KVTIDE_KERNELS_CPU_THREAD_POOL_H_
#define KVTIDE_KERNELS_CPU_THREAD_POOL_H_

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace kvtide::kernels {

// One for each processor, and at most 8.
inline int DefaultThreads() {
  return std::clamp<int>(std::thread::hardware_concurrency(), 1, 8);
}

// Runs loops on the calling thread and on workers. The workers start at the
// first loop that is worth sharing, and sleep between loops: they share their
// cores with the model's own threads.
class ThreadPool {
 public:
  // `thread` is below threads(), and no two running calls have the same one.
  using Body = absl::FunctionRef<void(int64_t index, int thread)>;

  explicit ThreadPool(int threads) : threads_(threads) {}
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls `body` for each index below `count`, and waits for all of them.
  // `operations` is a rough count of the whole loop's multiply-adds, which
  // decides how many threads are worth waking. Not thread-safe.
  void ParallelFor(int64_t count, int64_t operations, Body body);

 private:
  void Work(int thread);
  void TakeIndices(Body body, int thread);

  const int threads_;
  std::vector<std::thread> workers_;
  int64_t count_ = 0;
  std::atomic<int64_t> next_ = 0;

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable wake_;
  std::condition_variable idle_;
  const Body* body_ = nullptr;
  int wanted_ = 0;  // Workers that may still join the loop.
  int busy_ = 0;
  bool stopping_ = false;
};

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_CPU_THREAD_POOL_H_
