// Times decode steps through Cache on a device, for bench/gpu_bench.py: 32
// query heads, 8 KV heads of size 128, f16, with statistics and routing.
//
//   kvtide_device_bench DEVICE TOKENS tide4|adaptive
//
// For each batch size that it reads from standard input, it prints the seconds
// that one layer's step takes, and the bytes of the pages that it attends.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <iostream>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "base/status_macros.h"
#include "cachemgr/buffer.h"
#include "cachemgr/cache.h"
#include "kernels/half.h"

namespace kvtide::bench {
namespace {

constexpr int kLayers = 8;  // So that even one sequence outgrows the L2 cache.
constexpr int kQueryHeads = 32;
constexpr int kKvHeads = 8;
constexpr int kDim = 128;
constexpr int kChunk = 512;  // Also the largest batch.
constexpr int kWarmUpSteps = 32;
constexpr int kSteps = 64;  // Two windows, and so two routings.
constexpr int64_t kTokenBytes = kQueryHeads * kDim * 2;
constexpr int64_t kNoiseTokens = 8 * kChunk;

class Decoder {
 public:
  Decoder(Buffer noise, Buffer output)
      : noise_(std::move(noise)), output_(std::move(output)) {
    std::vector<uint16_t> numbers((kNoiseTokens + kChunk) * kTokenBytes / 2);
    std::normal_distribution<float> normal;
    for (uint16_t& number : numbers) number = kernels::ToF16(normal(random_));
    noise_.Write(std::as_bytes(std::span(numbers)));
  }

  // Gives every layer of every cache that many tokens.
  absl::Status Step(std::span<Cache> caches, int tokens) {
    for (int layer = 0; layer < kLayers; ++layer) {
      std::vector<AttendRequest> batch;
      for (Cache& cache : caches) {
        batch.push_back(
            {&cache,
             Noise(tokens, kQueryHeads),
             {Noise(tokens, kKvHeads), Noise(tokens, kKvHeads)},
             MutableTokens::Dense(output_.data() + batch.size() * kTokenBytes,
                                  DType::kF16, tokens, kQueryHeads, kDim)});
      }
      for (const absl::Status& status : caches[0].pool().Attend(layer, batch)) {
        KVTIDE_RETURN_IF_ERROR(status);
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<double> SecondsPerLayer(std::span<Cache> caches, int steps) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < steps; ++i) KVTIDE_RETURN_IF_ERROR(Step(caches, 1));
    KVTIDE_RETURN_IF_ERROR(caches[0].pool().Synchronize());
    const std::chrono::duration<double> time =
        std::chrono::steady_clock::now() - start;
    return time.count() / steps / kLayers;
  }

 private:
  Tokens Noise(int tokens, int heads) {
    const auto offset = random_() % (kNoiseTokens * kTokenBytes / 16) * 16;
    return Tokens::Dense(noise_.data() + offset, DType::kF16, tokens, heads,
                         kDim);
  }

  Buffer noise_;
  Buffer output_;
  std::mt19937 random_{1};
};

absl::Status Serve(const std::vector<std::string>& arguments) {
  int tokens = 0;
  if (arguments.size() != 3 || !absl::SimpleAtoi(arguments[1], &tokens) ||
      (arguments[2] != "tide4" && arguments[2] != "adaptive")) {
    return absl::InvalidArgumentError(
        "usage: kvtide_device_bench DEVICE TOKENS tide4|adaptive");
  }
  const bool adaptive = arguments[2] == "adaptive";
  KVTIDE_ASSIGN_OR_RETURN(const Pool pool,
                          Pool::Create({.device = arguments[0]}));
  KVTIDE_ASSIGN_OR_RETURN(
      Cache filled,
      Cache::Create({.layers = {kLayers, {kQueryHeads, kKvHeads, kDim}},
                     .budget = adaptive ? "10%" : "100%",
                     .max_tokens = tokens,
                     .policy = adaptive ? "adaptive" : "fixed"},
                    pool));
  KVTIDE_ASSIGN_OR_RETURN(
      Buffer noise,
      Buffer::Create(pool, (kNoiseTokens + kChunk) * kTokenBytes));
  KVTIDE_ASSIGN_OR_RETURN(Buffer output,
                          Buffer::Create(pool, kChunk * kTokenBytes));
  Decoder decoder(std::move(noise), std::move(output));
  for (int left = tokens; left > 0; left -= kChunk) {
    KVTIDE_RETURN_IF_ERROR(decoder.Step({&filled, 1}, std::min(left, kChunk)));
  }
  for (int batch = 0; std::cin >> batch && batch > 0 && batch <= kChunk;) {
    std::vector<Cache> caches;
    while (std::ssize(caches) < batch) {
      KVTIDE_ASSIGN_OR_RETURN(Cache copy, filled.Fork());
      caches.push_back(std::move(copy));
    }
    KVTIDE_RETURN_IF_ERROR(
        decoder.SecondsPerLayer(caches, kWarmUpSteps).status());
    KVTIDE_ASSIGN_OR_RETURN(const double seconds,
                            decoder.SecondsPerLayer(caches, kSteps));
    const CacheStats stats = caches[0].stats();
    std::cout << seconds << " "
              << batch * (stats.hot_bytes + stats.warm_bytes) / kLayers
              << std::endl;
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace kvtide::bench

int main(int argc, char** argv) {
  const absl::Status status = kvtide::bench::Serve({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
