#ifndef KVTIDE_BENCH_SECONDS_H_
#define KVTIDE_BENCH_SECONDS_H_

#include <chrono>

namespace kvtide::bench {

template <typename Work>
double Seconds(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start)
      .count();
}

}  // namespace kvtide::bench

#endif  // KVTIDE_BENCH_SECONDS_H_
