#ifndef KVTIDE_BASE_AFTER_FORK_H_
#define KVTIDE_BASE_AFTER_FORK_H_

#include <pthread.h>

#include <functional>
#include <list>
#include <mutex>
#include <utility>

namespace kvtide {

// While it lives, calls a function in every child that fork(2) makes, before
// that child runs anything else. The child has none of the parent's other
// threads, and a lock that one of them held is never released there.
//
// Declare it as its owner's last member, so that the rest is whole.
class AfterFork {
 public:
  explicit AfterFork(std::function<void()> in_child) {
    const std::lock_guard lock(All().mutex);
    place_ = All().calls.insert(All().calls.end(), std::move(in_child));
  }
  AfterFork(const AfterFork&) = delete;
  AfterFork& operator=(const AfterFork&) = delete;
  ~AfterFork() {
    const std::lock_guard lock(All().mutex);
    All().calls.erase(place_);
  }

 private:
  struct Registry {
    Registry() {
      pthread_atfork([] { All().mutex.lock(); }, [] { All().mutex.unlock(); },
                     [] {
                       for (const auto& call : All().calls) call();
                       All().mutex.unlock();
                     });
    }

    std::mutex mutex;
    std::list<std::function<void()>> calls;
  };

  static Registry& All() {
    static auto* const registry = new Registry;
    return *registry;
  }

  std::list<std::function<void()>>::iterator place_;
};

}  // namespace kvtide

#endif  // KVTIDE_BASE_AFTER_FORK_H_
