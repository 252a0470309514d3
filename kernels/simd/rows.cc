// The row-by-row routines that the codecs use.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/formats/tide_layout.h"
#include "kernels/half.h"
#include "kernels/simd/isas.h"
#include "kernels/simd/simd.h"

KVTIDE_BEGIN_SIMD
namespace kvtide::kernels::KVTIDE_ISA {
namespace {

void LoadRow(const std::byte* from, DType dtype, int dim, float* to) {
  const int whole = dim / 8 * 8;  // The rest is padded.
  WithConstant<Format::kF16, Format::kBF16, Format::kF32>(
      HotFormat(dtype), [&](auto format) {
        for (int c = 0; c < whole; c += kLanes) {
          Store(to + c, LoadChannels<format()>(from, c));
        }
      });
  if (whole == dim) return;
  ReferenceIsa().load_row(from + whole * ElementBytes(dtype), dtype,
                          dim - whole, to + whole);
}

void StoreRow(const float* from, int dim, DType dtype, std::byte* to) {
  if (dtype == DType::kF32) {
    std::memcpy(to, from, dim * sizeof(float));
    return;
  }
  int c = 0;
  for (; c + kLanes <= dim; c += kLanes) {
    const Floats x = Load(from + c);
    if (dtype == DType::kF16) {
      StoreF16(to + c * 2, Max(Min(x, Splat(kMaxF16)), Splat(-kMaxF16)));
    } else {
      const auto bits = BitsAs<Words>(x);
      StoreLowHalves(to + c * 2,
                     BitsAs<Bytes>((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
    }
  }
  if (c < dim) ReferenceIsa().store_row(from + c, dim - c, dtype, to + c * 2);
}

// The row stays in registers, as far as there are enough.
template <int kVectors>
void HadamardOf(float* row) {
  Floats x[kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < kVectors; ++i)
    x[i] = HadamardOfLanes(Load(row + i * kLanes));
#pragma GCC unroll 8
  for (int half = 1; half < kVectors; half *= 2) {
#pragma GCC unroll 32
    for (int i = 0; i < kVectors; ++i) {
      if ((i & half) != 0) continue;
      const Floats sum = x[i] + x[i + half];
      x[i + half] = x[i] - x[i + half];
      x[i] = sum;
    }
  }
  const float norm = 1 / std::sqrt(static_cast<float>(kVectors * kLanes));
#pragma GCC unroll 32
  for (int i = 0; i < kVectors; ++i) Store(row + i * kLanes, x[i] * norm);
}

void Hadamard(float* row, int size) {
  WithConstant<128, 64, 256, 512, 32, 16, 8>(
      size, [&](auto constant) { HadamardOf<constant() / kLanes>(row); });
}

float Quantize(const float* row, int width, int bits, uint8_t* codes) {
  Floats squares = Splat(0);
  for (int c = 0; c < width; c += kLanes) {
    squares = Fma(Load(row + c), Load(row + c), squares);
  }
  const float energy = SumLanes(squares);
  if (energy < kTideLeastEnergy) {
    std::memset(codes, 0, width);
    return 0;
  }
  const float per_step =
      1 / (TideStep(bits) * std::sqrt(energy / static_cast<float>(width)));
  const auto half = static_cast<float>(1 << (bits - 1));
  Floats overlap = Splat(0);
  const auto codes_at = [&](int c) {
    const Floats x = Load(row + c);
    const Floats level =
        Min(Max(Floor(x * per_step), Splat(-half)), Splat(half - 1));
    overlap = Fma(x, level + 0.5F, overlap);
    return level + half;
  };
  int c = 0;
  for (; c + 4 * kLanes <= width; c += 4 * kLanes) {
    Floats parts[4];
    for (int i = 0; i < 4; ++i) parts[i] = codes_at(c + i * kLanes);
    StoreBytes(codes + c, parts);
  }
  for (; c < width; c += kLanes) StoreLowBytes(codes + c, codes_at(c));
  return energy / SumLanes(overlap);
}

// The centred codes of one token, for a vector of channels from `channel` on.
template <Format kFormat, Role kRole>
Floats LoadCodes(const std::byte* codes, int width, int token, int channel) {
  constexpr int kBits = TideBits(kFormat);
  const auto [byte, shift] = TideSlot(kRole, kBits, width, token, 0);
  if constexpr (kBits == 8) return LoadChannels<kFormat>(codes + byte, channel);
  Ints fields;
  if constexpr (kRole == Role::kKeys) {
    Ints shifts;
    for (int i = 0; i < kLanes; ++i) shifts[i] = i % 4 * 8;
    const std::byte* word = codes + channel * kBits * 4 + byte;
    fields = BitsAs<Ints>(SplatWords(word, kBits * 16)) >> (shifts + shift);
  } else {
    const int within = kLanes < 8 ? channel % 8 : 0;
    const std::byte* group =
        codes + (channel - within) * kBits * 4 + (byte & ~31);
    fields = BitsAs<Ints>(LoadGroups(group + within * 4)) >>
             ((byte & 3) * 8 + shift);
  }
  return __builtin_convertvector(fields & ((1 << kBits) - 1), Floats) -
         TideCenter(kBits);
}

template <Format kFormat, Role kRole>
void DequantizeAs(Page page, int width, float* tile) {
  for (int t = 0; t < kPageTokens; ++t) {
    const float scale = FromBF16(LoadAt<uint16_t>(page.scales, t));
    for (int c = 0; c < width; c += kLanes) {
      Store(tile + t * width + c,
            LoadCodes<kFormat, kRole>(page.codes, width, t, c) * scale);
    }
  }
}

void Dequantize(const Page& page, Role role, int width, float* tile) {
  WithConstant<Format::kTide8, Format::kTide4, Format::kTide2>(
      page.format, [&](auto format) {
        if (role == Role::kKeys) {
          DequantizeAs<format(), Role::kKeys>(page, width, tile);
        } else {
          DequantizeAs<format(), Role::kValues>(page, width, tile);
        }
      });
}

void Attend(const SpanTask& task, Workspace& workspace) {
  (task.is_chunk() ? AttendChunk : AttendToken)(task, workspace);
}

constexpr Isa kIsa = {kName,    LoadRow,    StoreRow, Hadamard,
                      Quantize, Dequantize, Attend};

}  // namespace
}  // namespace kvtide::kernels::KVTIDE_ISA
KVTIDE_END_SIMD

namespace kvtide::kernels {

const Isa& BaseIsa() { return KVTIDE_ISA::kIsa; }

}  // namespace kvtide::kernels
