// One decode step of one layer through Cache, on one thread, with statistics
// and routing. Each step alternates with a plain read of the same cache in f16,
// and `vs_read` is the ratio of their total times. The read also clears the
// processor's caches.

#include <benchmark/benchmark.h>

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "bench/workload.h"

namespace kvtide::bench {
namespace {

constexpr int64_t kTokens = 32'768;
constexpr int kSteps = 64;  // Two windows, and so two routings.

CacheOptions Options(const std::string& policy, const std::string& budget,
                     const std::string& kv_types = "") {
  return {.layers = {{.query_heads = 32, .kv_heads = 8, .head_dim = 128}},
          .budget = budget,
          .max_tokens = kTokens,
          .policy = policy,
          .kv_types = kv_types};
}

#if defined(__x86_64__)
__attribute__((target_clones("avx2", "default")))
#endif
uint64_t
ReadAll(const std::vector<uint64_t>& words) {
  uint64_t sum = 0;
  for (const uint64_t word : words) sum += word;
  return sum;
}

template <typename Work>
double Seconds(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start)
      .count();
}

void Decode(benchmark::State& state, const CacheOptions& options) {
  Workload workload(options, state.range(0), 1);
  const std::vector<uint64_t> dense(
      kTokens * 8 * 128 * 2 * 2 / sizeof(uint64_t), 1);
  double ours = 0;
  double read = 0;
  for ([[maybe_unused]] auto step : state) {
    read += Seconds([&] { benchmark::DoNotOptimize(ReadAll(dense)); });
    const double seconds = Seconds([&] { workload.Step(); });
    state.SetIterationTime(seconds);
    ours += seconds;
  }
  state.counters["read_ms"] = 1e3 * read / kSteps;
  state.counters["vs_read"] = ours / read;
  state.SetLabel(workload.cache().pool().kernels());
}

void Configure(benchmark::internal::Benchmark* benchmark) {
  benchmark->Arg(kTokens)->Iterations(kSteps)->UseManualTime()->Unit(
      benchmark::kMillisecond);
}

BENCHMARK_CAPTURE(Decode, hot, Options("adaptive", "110%"))->Apply(Configure);
BENCHMARK_CAPTURE(Decode, tide8, Options("fixed", "100%", "tide8"))
    ->Apply(Configure);
BENCHMARK_CAPTURE(Decode, tide4, Options("fixed", "100%", "tide4"))
    ->Apply(Configure);
BENCHMARK_CAPTURE(Decode, tide2, Options("fixed", "100%", "tide2"))
    ->Apply(Configure);
// The same budget at greater lengths: the step time must stay flat.
BENCHMARK_CAPTURE(Decode, adaptive_10, Options("adaptive", "10%"))
    ->Apply(Configure)
    ->Arg(2 * kTokens)
    ->Arg(4 * kTokens);

}  // namespace
}  // namespace kvtide::bench

BENCHMARK_MAIN();
