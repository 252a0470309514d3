// What forks cost, in time and in memory.

#include <algorithm>
#include <cstdint>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "bench/cache_contender.h"
#include "cachemgr/size.h"

namespace kvtide::bench {
namespace {

constexpr int kTimedForks = 9;
constexpr int kForks = 64;
constexpr int kDecodedTokens = 256;

// The forks all stay alive, so that none is given memory that another has used.
absl::Status TimeForks(const std::string& label, const Shape& shape,
                       const CacheOptions& options) {
  KVTIDE_ASSIGN_OR_RETURN(const auto parent,
                          CacheContender::Create(*GaussianWorkload(shape),
                                                 options, {.threads = 1}));
  std::vector<absl::StatusOr<Cache>> forks(kTimedForks);
  std::vector<double> ms;
  for (absl::StatusOr<Cache>& fork : forks) {
    ms.push_back(1e3 * Seconds([&] { fork = parent->cache().Fork(); }));
    KVTIDE_RETURN_IF_ERROR(fork.status());
  }
  std::ranges::sort(ms);
  std::cout << absl::StrFormat(
      "Forking %s %s: median %.1f ms, slowest %.1f ms\n",
      FormatBytes(parent->cache().stats().used_bytes), label,
      ms[kTimedForks / 2], ms.back());
  return absl::OkStatus();
}

absl::Status MeasureSharing() {
  const Shape shape;
  const auto workload = GaussianWorkload(shape);
  KVTIDE_ASSIGN_OR_RETURN(
      const auto parent,
      CacheContender::Create(*workload, {.budget = "10%"}, {.threads = 1}));
  std::vector<float> output(int64_t{shape.query_heads} * shape.head_dim);
  std::vector<std::unique_ptr<CacheContender>> forks(kForks);
  int64_t position = shape.tokens;
  int64_t as_copies = 0;
  for (auto& fork : forks) {
    KVTIDE_ASSIGN_OR_RETURN(fork, parent->Fork());
    for (int token = 0; token < kDecodedTokens; ++token) {
      Step step = workload->At(0, position++, 1);
      step.output = output.data();
      KVTIDE_RETURN_IF_ERROR(fork->Attend(0, step));
    }
    as_copies += fork->cache().stats().used_bytes;
  }
  // Page tables are outside the pool's extents, and each fork has its own.
  int64_t held = parent->cache().pool().held_bytes();
  for (const auto& fork : forks) held += fork->cache().stats().overhead_bytes;
  std::cout << absl::StrFormat(
      "%d forks of %d tokens at 10%%, each %d tokens on: %s with their parent, "
      "which is %.1f%% of the %s of as many copies\n",
      kForks, shape.tokens, kDecodedTokens, FormatBytes(held),
      100.0 * held / as_copies, FormatBytes(as_copies));
  return absl::OkStatus();
}

absl::Status Run() {
  // Each is 256 MiB, and ends within a window, whose pages must be copied.
  const Shape coded = {.layers = 32, .tokens = 20'480};
  KVTIDE_RETURN_IF_ERROR(TimeForks(
      "of hot pages", {.layers = 32, .tokens = 2'048}, {.budget = "1TiB"}));
  KVTIDE_RETURN_IF_ERROR(TimeForks("at 10%", coded, {.budget = "10%"}));
  KVTIDE_RETURN_IF_ERROR(
      TimeForks("at 10%, with a backing store", coded,
                {.budget = "10%", .backing = kMemoryBacking}));
  return MeasureSharing();
}

}  // namespace
}  // namespace kvtide::bench

int main() {
  const absl::Status status = kvtide::bench::Run();
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
