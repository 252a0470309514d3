#ifndef KVTIDE_REPLAY_STOPWATCH_H_
#define KVTIDE_REPLAY_STOPWATCH_H_

#include <chrono>

namespace kvtide::replay {

// The time since it was made.
class Stopwatch {
 public:
  double ns() const {
    return std::chrono::duration<double, std::nano>(Clock::now() - start_)
        .count();
  }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point start_ = Clock::now();
};

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_STOPWATCH_H_
