// Attention for several tokens. A thread block decodes each page of its span
// once, into a tile, for 32 rows of queries; a warp takes eight of them.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_CHUNK_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_CHUNK_CUH_

#include "kernels/cuda/device/pages.cuh"
#include "kernels/cuda/device/softmax.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/launch.h"

namespace kvtide::kernels::cuda {

inline constexpr int kWarpRows = kChunkRows / kWarps;

template <int D>
struct ChunkShared {
  Tile<D> tile;  // The keys, and then the values.
  alignas(16) float queries[kChunkRows][D];
  Pack<float, kWarpRows> weights[kWarps][kPageTokens];
};

// The products of the warp's queries with the lane's key.
template <int D>
KVTIDE_DEVICE void MultiplyKeys(const ChunkShared<D>& shared,
                                float (&products)[kWarpRows]) {
  using Four = Pack<float, 4>;
  for (int c = 0; c < D; c += 4) {
    const Four key =
        *reinterpret_cast<const Four*>(&shared.tile.rows[Lane()][c]);
    KVTIDE_UNROLL
    for (int r = 0; r < kWarpRows; ++r) {
      const Four query = *reinterpret_cast<const Four*>(
          &shared.queries[Warp() * kWarpRows + r][c]);
      KVTIDE_UNROLL
      for (int i = 0; i < 4; ++i) products[r] += query.at[i] * key.at[i];
    }
  }
}

template <int D>
KVTIDE_DEVICE void GatherValues(const ChunkShared<D>& shared, int tokens,
                                const float (&rescale)[kWarpRows],
                                LaneChannels<D> (&outputs)[kWarpRows]) {
  KVTIDE_UNROLL
  for (int r = 0; r < kWarpRows; ++r) {
    KVTIDE_UNROLL
    for (float& output : outputs[r].at) output *= rescale[r];
  }
  for (int t = 0; t < tokens; ++t) {
    const auto weights = shared.weights[Warp()][t];
    const auto value =
        reinterpret_cast<const LaneChannels<D>*>(shared.tile.rows[t])[Lane()];
    KVTIDE_UNROLL
    for (int r = 0; r < kWarpRows; ++r) {
      KVTIDE_UNROLL
      for (int i = 0; i < D / kLanes; ++i) {
        outputs[r].at[i] += weights.at[r] * value.at[i];
      }
    }
  }
}

template <int D>
KVTIDE_KERNEL(2)
void ChunkKernel(const void* items) {
  const QueryBlock block = At(static_cast<const QueryBlock*>(items), Block().z);
  const int span = Block().y;
  const int first_row = Block().x * kChunkRows;
  if (block.tokens == 1 || span >= block.spans || first_row >= block.rows)
    return;
  const Job& job = At(block.job);
  auto& shared = Shared<ChunkShared<D>>();
  for (int i = Thread(); i < kChunkRows * D; i += kThreads) {
    shared.queries[i / D][i % D] = QueryOf(block, first_row + i / D, i % D);
  }

  RunningSoftmax<kWarpRows> softmax(block, first_row + Warp() * kWarpRows);
  LaneChannels<D> outputs[kWarpRows] = {};
  for (int w = block.SpanStart(span); w < block.SpanStart(span + 1); ++w) {
    const WindowView& window = WindowOf(job, block.first_window + w);
    LoadTile(PageOf(job, window, Role::kKeys), Basis::kPlain, shared.tile);
    SyncBlock();
    Pack<float, kWarpRows> weights = {};
    float rescale[kWarpRows];
    MultiplyKeys(shared, weights.at);
    softmax.Add(block, w, window, weights.at, rescale);
    shared.weights[Warp()][Lane()] = weights;
    SyncBlock();
    LoadTile(PageOf(job, window, Role::kValues), Basis::kPlain, shared.tile);
    SyncBlock();
    GatherValues(shared, window.tokens, rescale, outputs);
    SyncBlock();
  }
  KVTIDE_UNROLL
  for (int r = 0; r < kWarpRows; ++r) {
    StoreSpan<D>(block, span, softmax.first_row + r, outputs[r],
                 {softmax.max[r], softmax.sum[r]});
  }
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_CHUNK_CUH_
