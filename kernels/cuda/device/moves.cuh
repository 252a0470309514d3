// The kernels that append, demote, promote, measure and copy pages. A thread
// block takes one page.

#ifndef KVTIDE_KERNELS_CUDA_DEVICE_MOVES_CUH_
#define KVTIDE_KERNELS_CUDA_DEVICE_MOVES_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/device/pages.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/launch.h"

namespace kvtide::kernels::cuda {

// A page as floats. The padding spreads a column over the banks.
template <int D>
struct alignas(16) Tile {
  float rows[kPageTokens][D + 4];
};

// The block decodes a page into the rotated basis, or the plain one. Rows past
// the page's last become zero. It is whole after the next SyncBlock.
template <int D>
KVTIDE_DEVICE void LoadTile(const ShapedPage& of, Basis basis, Tile<D>& tile) {
  constexpr int kOwn = D / kLanes;
  constexpr int kRows = kPageTokens / kWarps;
  const int first = Warp() * kRows;
  const auto cell = [&](int i) -> float& {
    return tile.rows[first + i / kOwn][i % kOwn * kLanes + Lane()];
  };
  KVTIDE_NO_UNROLL
  for (int i = 0; i < kRows * kOwn; ++i) {
    const int token = first + i / kOwn;
    cell(i) = token < of.tokens
                  ? Element<D>(of, token, i % kOwn * kLanes + Lane())
                  : 0;
  }
  if (IsTide(of.page.format) == (basis == Basis::kRotated)) return;
  constexpr int kAtOnce = (IsWide(D) ? 2 : kRows) * kOwn;  // Fit the registers.
  KVTIDE_NO_UNROLL
  for (int start = 0; start < kRows * kOwn; start += kAtOnce) {
    float rows[kAtOnce];
    KVTIDE_UNROLL
    for (int i = 0; i < kAtOnce; ++i) rows[i] = cell(start + i);
    if (basis == Basis::kRotated) {
      RotateRows<D>(rows);
    } else {
      UnrotateRows<D>(rows);
    }
    KVTIDE_UNROLL
    for (int i = 0; i < kAtOnce; ++i) cell(start + i) = rows[i];
  }
}

template <int D>
struct MoveShared {
  Tile<D> tile;
  uint32_t codes[kPageTokens * D / 4];  // The new page's, as they gather.
  float columns[D];                     // A number for each channel.
};

template <int D>
KVTIDE_DEVICE void PutCode(MoveShared<D>& shared, CodeSlot slot, float code) {
  AtomicOr(shared.codes[slot.byte / 4],
           static_cast<uint32_t>(Truncate(code))
               << (slot.byte % 4 * 8 + slot.shift));
}

// Gives the page its mean key, and takes that from the tile's rows.
template <int D>
KVTIDE_DEVICE void CenterKeys(const PageMove& move, MoveShared<D>& shared) {
  const Page& from = move.from.page;
  // A further demotion keeps the mean.
  const bool keeps = IsTide(from.format);
  float scale = 0;
  if (keeps) {
    scale = Load<float>(from.scales + kTideMeanScaleOffset);
  } else {
    for (int c = Thread(); c < D; c += kThreads) {
      float mean = 0;
      for (const auto& row : shared.tile.rows) mean += row[c];
      mean /= static_cast<float>(move.from.tokens);
      shared.columns[c] = mean;
    }
    SyncBlock();
    float largest = 0;
    for (const float mean : shared.columns)
      largest = fmaxf(largest, fabsf(mean));
    if (largest * largest >= kTideLeastEnergy) scale = largest / 127;
  }
  if (Thread() == 0) Store(move.to.scales + kTideMeanScaleOffset, 0, scale);
  for (int c = Thread(); c < D; c += kThreads) {
    float level = 0;
    if (keeps) {
      level = Load<int8_t>(from.scales + kTideMeanOffset, c);
    } else if (scale > 0) {
      level = fminf(fmaxf(rintf(shared.columns[c] / scale), -127), 127);
    }
    Store(move.to.scales + kTideMeanOffset, c,
          static_cast<int8_t>(Truncate(level)));
    for (auto& row : shared.tile.rows) row[c] -= scale * level;
  }
  SyncBlock();
}

// A warp codes eight rows at once. Gives the size of the codes.
template <int D>
KVTIDE_DEVICE int EncodeTide(const PageMove& move, MoveShared<D>& shared) {
  constexpr int kRows = kPageTokens / kWarps;
  if (move.from.role == Role::kKeys) CenterKeys(move, shared);
  const int bits = TideBits(move.to.format);
  const auto half = static_cast<float>(1 << (bits - 1));
  const int first = Warp() * kRows;
  float energy[kRows] = {};
  float overlap[kRows] = {};
  KVTIDE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const float* row = shared.tile.rows[first + r];
    for (int c = Lane(); c < D; c += kLanes) energy[r] += row[c] * row[c];
  }
  WarpSum(energy);
  KVTIDE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    if (energy[r] < kTideLeastEnergy) continue;
    const float* row = shared.tile.rows[first + r];
    const float step = TideStep(bits) * sqrtf(energy[r] / D);
    for (int c = Lane(); c < D; c += kLanes) {
      const float level = fminf(fmaxf(floorf(row[c] / step), -half), half - 1);
      overlap[r] += row[c] * (level + 0.5F);
      PutCode(shared, TideSlot(move.from.role, bits, D, first + r, c),
              level + half);
    }
  }
  WarpSum(overlap);
  KVTIDE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    if (Lane() != r) continue;
    Store(
        move.to.scales, first + r,
        NarrowBF16(energy[r] < kTideLeastEnergy ? 0 : energy[r] / overlap[r]));
  }
  return kPageTokens * D * bits / 8;
}

// A thread codes one group. Gives the size of the codes.
template <int D>
KVTIDE_DEVICE int EncodeInt2(const PageMove& move, MoveShared<D>& shared) {
  const ShapedPage& shape = move.from;
  const bool keys = shape.role == Role::kKeys;
  if (const int pairs = shape.rope.pairs; keys && pairs > 0) {
    for (int i = Thread(); i < shape.tokens * pairs; i += kThreads) {
      float* row = shared.tile.rows[i / pairs];
      Turn(shape.rope, i % pairs, -(shape.position + i / pairs), row[i % pairs],
           row[i % pairs + pairs]);
    }
    SyncBlock();
  }
  const int groups = keys ? D : shape.tokens;
  const int members = keys ? shape.tokens : D;
  for (int g = Thread(); g < groups; g += kThreads) {
    const auto member = [&](int m) {
      return keys ? shared.tile.rows[m][g] : shared.tile.rows[g][m];
    };
    float low = member(0);
    float high = low;
    for (int m = 1; m < members; ++m) {
      low = fminf(low, member(m));
      high = fmaxf(high, member(m));
    }
    const float zero = WidenF16(NarrowF16(low));
    float scale = WidenF16(NarrowF16((high - low) / 3));
    if (scale == 0) scale = 1;
    Store(move.to.scales, g, NarrowF16(scale));
    Store(move.to.scales, groups + g, NarrowF16(zero));
    for (int m = 0; m < members; ++m) {
      const int token = keys ? m : g;
      PutCode(shared, {token / 4 * D + (keys ? g : m), token % 4 * 2},
              rintf(fminf(fmaxf((member(m) - zero) / scale, 0), 3)));
    }
  }
  return CeilDiv(shape.tokens, 4) * D;
}

template <int D>
KVTIDE_KERNEL(kThreads, 2)
void TranscodeKernel(const void* items) {
  const PageMove& move = At(static_cast<const PageMove*>(items), Block().x);
  const Page to = move.to;
  auto& shared = Shared<MoveShared<D>>();
  LoadTile(move.from, IsTide(to.format) ? Basis::kRotated : Basis::kPlain,
           shared.tile);
  for (int i = Thread(); i < kPageTokens * D / 4; i += kThreads) {
    shared.codes[i] = 0;
  }
  SyncBlock();
  if (IsHot(to.format)) {
    for (int i = Thread(); i < move.from.tokens * D; i += kThreads) {
      StoreNumber(to.codes + i / D * to.row_bytes, HotDType(to.format), i % D,
                  shared.tile.rows[i / D][i % D]);
    }
    return;
  }
  const int bytes =
      IsTide(to.format) ? EncodeTide(move, shared) : EncodeInt2(move, shared);
  SyncBlock();
  for (int i = Thread(); i < bytes / 4; i += kThreads) {
    Store(to.codes, i, shared.codes[i]);
  }
}

template <int D>
KVTIDE_KERNEL(kThreads, 2)
void MeasureKernel(const void* items) {
  const PageMoment& item = At(static_cast<const PageMoment*>(items), Block().x);
  const int tokens = item.of.tokens;
  auto& columns = Shared<float[D]>();
  for (int c = Thread(); c < D; c += kThreads) {
    float center = 0;
    for (int t = 0; t < tokens && item.of.role == Role::kKeys; ++t) {
      center += Element<D>(item.of, t, c) / static_cast<float>(tokens);
    }
    float square = 0;
    for (int t = 0; t < tokens; ++t) {
      const float deviation = Element<D>(item.of, t, c) - center;
      square += deviation * deviation;
    }
    columns[c] = square;
  }
  SyncBlock();
  if (Thread() != 0) return;
  float sum = 0;
  for (const float square : columns) sum += square;
  At(item.result) = sum / static_cast<float>(tokens * D);
}

// The same for every head size.
template <int>
KVTIDE_KERNEL(kThreads, 2)
void CopyKernel(const void* items) {
  using Line = Pack<uint32_t, 4>;
  const BlockCopy copy = At(static_cast<const BlockCopy*>(items), Block().x);
  const int64_t lines = copy.bytes / 16;
  for (int64_t i = Thread(); i < lines; i += kThreads) {
    Store(copy.to, i, Load<Line>(copy.from, i));
  }
  if (const int64_t i = lines * 16 + Thread(); i < copy.bytes) {
    Store(copy.to, i, Load<uint8_t>(copy.from, i));
  }
}

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_DEVICE_MOVES_CUH_
