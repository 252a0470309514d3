#include "bench/device_workload.h"

#include <algorithm>
#include <utility>

#include "base/status_macros.h"
#include "cachemgr/internal/pool_state.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/half.h"

namespace kvtide::bench {
namespace {

constexpr int kQueryHeads = 32;
constexpr int kKvHeads = 8;
constexpr int kDim = 128;
constexpr int64_t kTokenBytes = kQueryHeads * kDim * 2;
constexpr int64_t kChunkBytes = DeviceWorkload::kLongestChunk * kTokenBytes;
constexpr int64_t kSpareNoiseBytes = 1 << 20;

}  // namespace

absl::StatusOr<DeviceWorkload> DeviceWorkload::Create(
    std::unique_ptr<kernels::cuda::Device> device, int layers) {
  KVTIDE_ASSIGN_OR_RETURN(auto backend,
                          kernels::cuda::MakeBackend(std::move(device)));
  kernels::Backend* const seen = backend.get();
  const Pool pool(
      std::make_shared<internal::PoolState>(PoolOptions(), std::move(backend)));
  KVTIDE_ASSIGN_OR_RETURN(Buffer noise,
                          Buffer::Create(pool, kChunkBytes + kSpareNoiseBytes));
  KVTIDE_ASSIGN_OR_RETURN(Buffer output, Buffer::Create(pool, kChunkBytes));
  std::vector<uint16_t> numbers((kChunkBytes + kSpareNoiseBytes) / 2);
  std::minstd_rand random(1);
  std::normal_distribution<float> normal;
  for (uint16_t& number : numbers) number = kernels::ToF16(normal(random));
  noise.Write(std::as_bytes(std::span(numbers)));
  return DeviceWorkload(pool, seen, std::move(noise), std::move(output),
                        layers);
}

DeviceWorkload::DeviceWorkload(Pool pool, kernels::Backend* backend,
                               Buffer noise, Buffer output, int layers)
    : pool_(std::move(pool)),
      backend_(backend),
      noise_(std::move(noise)),
      output_(std::move(output)),
      layers_(layers) {}

absl::Status DeviceWorkload::AddSequence(int chunk) {
  KVTIDE_ASSIGN_OR_RETURN(
      Cache cache, Cache::Create({.layers = std::vector<LayerOptions>(
                                      layers_, {kQueryHeads, kKvHeads, kDim}),
                                  .budget = "10%",
                                  .max_tokens = kTokens},
                                 pool_));
  for (int left = kTokens - 7 * static_cast<int>(sequences_.size()); left > 0;
       left -= chunk) {
    KVTIDE_RETURN_IF_ERROR(Step({&cache, 1}, std::min(left, chunk)));
  }
  sequences_.push_back(std::move(cache));
  return pool_.Synchronize();
}

absl::Status DeviceWorkload::Decode(int steps) {
  for (int i = 0; i < steps; ++i) KVTIDE_RETURN_IF_ERROR(Step(sequences_, 1));
  return pool_.Synchronize();
}

absl::Status DeviceWorkload::Step(std::span<Cache> caches, int tokens) {
  std::vector<AttendRequest> batch;
  for (int layer = 0; layer < layers_; ++layer) {
    batch.clear();
    for (Cache& cache : caches) {
      batch.push_back(
          {&cache,
           Noise(tokens, kQueryHeads),
           {Noise(tokens, kKvHeads), Noise(tokens, kKvHeads)},
           MutableTokens::Dense(output_.data() + batch.size() * kTokenBytes,
                                DType::kF16, tokens, kQueryHeads, kDim)});
    }
    for (const absl::Status& status : pool_.Attend(layer, batch)) {
      KVTIDE_RETURN_IF_ERROR(status);
    }
  }
  return absl::OkStatus();
}

Tokens DeviceWorkload::Noise(int tokens, int heads) {
  return Tokens::Dense(noise_.data() + random_() % (kSpareNoiseBytes / 16) * 16,
                       DType::kF16, tokens, heads, kDim);
}

}  // namespace kvtide::bench
