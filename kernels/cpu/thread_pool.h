#ifndef KVTIDE_KERNELS_CPU_THREAD_POOL_H_
#define KVTIDE_KERNELS_CPU_THREAD_POOL_H_

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

#include "absl/functional/function_ref.h"
#include "base/after_fork.h"

namespace kvtide::kernels {

// One for each processor, and at most 8.
inline int DefaultThreads() {
  return std::clamp<int>(std::thread::hardware_concurrency(), 1, 8);
}

// Calls `work` on from one to `threads` threads at once, and waits for them.
using Lender = std::function<void(int threads, absl::FunctionRef<void()> work)>;

// Runs loops on the calling thread and on workers. The workers start at the
// first loop that is worth sharing, and sleep between loops: they share their
// cores with the model's own threads. Thread-safe: loops that run at once share
// the workers, and none waits for another.
class ThreadPool {
 public:
  // `thread` is below threads(), and differs between a loop's running calls.
  using Body = absl::FunctionRef<void(int64_t index, int thread)>;

  // With a lender it has no workers, and borrows threads for each loop.
  explicit ThreadPool(int threads, Lender lender = nullptr);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls `body` for each index below `count`, and waits for all of them.
  // `operations` is a rough count of the whole loop's multiply-adds, which
  // decides how many threads are worth waking.
  void ParallelFor(int64_t count, int64_t operations, Body body);

 private:
  class Workers;

  const int threads_;
  const Lender lender_;
  std::unique_ptr<Workers> workers_;
  AfterFork after_fork_;
};

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_CPU_THREAD_POOL_H_
