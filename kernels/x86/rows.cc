// The row-by-row routines that the codecs use, and the tables of them.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/formats/tide_layout.h"
#include "kernels/half.h"
#include "kernels/x86/isas.h"
#include "kernels/x86/simd.h"

KVTIDE_BEGIN_SIMD
namespace kvtide::kernels::avx2 {
namespace {

void LoadRow(const std::byte* from, DType dtype, int dim, float* to) {
  const int whole = dim / kLanes * kLanes;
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

__m128i NarrowToF16(__m256 x) {
  x = _mm256_max_ps(_mm256_min_ps(x, Splat(kMaxF16)), Splat(-kMaxF16));
  return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

// The lanes of `x`, each in [0, 65535], as 16-bit integers.
__m128i NarrowLanes(__m256i x) {
  return _mm_packus_epi32(_mm256_castsi256_si128(x),
                          _mm256_extracti128_si256(x, 1));
}

__m128i NarrowToBF16(__m256 x) {
  const __m256i bits = _mm256_castps_si256(x);
  const __m256i odd = _mm256_srli_epi32(bits, 16) & _mm256_set1_epi32(1);
  const __m256i bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
  return NarrowLanes(_mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16));
}

void StoreRow(const float* from, int dim, DType dtype, std::byte* to) {
  if (dtype == DType::kF32) {
    std::memcpy(to, from, dim * sizeof(float));
    return;
  }
  int c = 0;
  for (; c + kLanes <= dim; c += kLanes) {
    const __m256 x = Load(from + c);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + c * 2),
                     dtype == DType::kF16 ? NarrowToF16(x) : NarrowToBF16(x));
  }
  if (c < dim) ReferenceIsa().store_row(from + c, dim - c, dtype, to + c * 2);
}

// The row stays in registers, as far as there are enough.
template <int kVectors>
void HadamardOf(float* row) {
  __m256 x[kVectors];
  // The first three stages stay within a vector: add the partner lane to plus
  // or minus the lane itself.
#pragma GCC unroll 32
  for (int i = 0; i < kVectors; ++i) {
    x[i] = Load(row + i * kLanes);
    x[i] = _mm256_fmadd_ps(x[i], _mm256_setr_ps(1, -1, 1, -1, 1, -1, 1, -1),
                           _mm256_permute_ps(x[i], 0b10110001));
    x[i] = _mm256_fmadd_ps(x[i], _mm256_setr_ps(1, 1, -1, -1, 1, 1, -1, -1),
                           _mm256_permute_ps(x[i], 0b01001110));
    x[i] = _mm256_fmadd_ps(x[i], _mm256_setr_ps(1, 1, 1, 1, -1, -1, -1, -1),
                           _mm256_permute2f128_ps(x[i], x[i], 1));
  }
#pragma GCC unroll 8
  for (int half = 1; half < kVectors; half *= 2) {
#pragma GCC unroll 32
    for (int i = 0; i < kVectors; ++i) {
      if ((i & half) != 0) continue;
      const __m256 sum = x[i] + x[i + half];
      x[i + half] = x[i] - x[i + half];
      x[i] = sum;
    }
  }
  const float norm = 1 / std::sqrt(static_cast<float>(kVectors * kLanes));
#pragma GCC unroll 32
  for (int i = 0; i < kVectors; ++i) Store(row + i * kLanes, x[i] * norm);
}

void Hadamard(float* row, int size) {
  WithConstant<16, 8, 32, 4, 2, 1>(
      size / kLanes, [&](auto vectors) { HadamardOf<vectors()>(row); });
}

float Quantize(const float* row, int width, int bits, uint8_t* codes) {
  __m256 squares = Splat(0);
  for (int c = 0; c < width; c += kLanes) {
    squares = _mm256_fmadd_ps(Load(row + c), Load(row + c), squares);
  }
  const float energy = SumLanes(squares);
  if (energy < kTideLeastEnergy) {
    std::memset(codes, 0, width);
    return 0;
  }
  const float per_step =
      1 / (TideStep(bits) * std::sqrt(energy / static_cast<float>(width)));
  const auto half = static_cast<float>(1 << (bits - 1));
  __m256 overlap = Splat(0);
  const auto codes_at = [&](int c) {
    const __m256 x = Load(row + c);
    const __m256 level = _mm256_min_ps(
        _mm256_max_ps(_mm256_floor_ps(x * per_step), Splat(-half)),
        Splat(half - 1));
    overlap = _mm256_fmadd_ps(x, level + 0.5F, overlap);
    return _mm256_cvtps_epi32(level + half);
  };
  int c = 0;
  for (; c + 4 * kLanes <= width; c += 4 * kLanes) {
    __m256i parts[4];
    for (int i = 0; i < 4; ++i) parts[i] = codes_at(c + i * kLanes);
    // Packing works within each half of a vector, which the permutation undoes.
    const __m256i bytes =
        _mm256_packus_epi16(_mm256_packus_epi32(parts[0], parts[1]),
                            _mm256_packus_epi32(parts[2], parts[3]));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(codes + c),
                        _mm256_permutevar8x32_epi32(
                            bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }
  for (; c < width; c += kLanes) {
    const __m128i words = NarrowLanes(codes_at(c));
    _mm_storeu_si64(codes + c, _mm_packus_epi16(words, words));
  }
  return energy / SumLanes(overlap);
}

// The centred codes of channels [channel, channel + 8) of one token.
template <Format kFormat, Role kRole>
__m256 LoadCodes(const std::byte* codes, int width, int token, int channel) {
  constexpr int kBits = TideBits(kFormat);
  const auto [byte, shift] = TideSlot(kRole, kBits, width, token, 0);
  if constexpr (kBits == 8) return LoadChannels<kFormat>(codes + byte, channel);
  const std::byte* group = codes + channel * kBits * 4;
  __m256i fields;
  if constexpr (kRole == Role::kKeys) {
    const __m256i words = _mm256_blend_epi32(
        SplatWord(group + byte), SplatWord(group + byte + kBits * 16), 0xf0);
    fields = _mm256_srlv_epi32(
        words, _mm256_add_epi32(_mm256_setr_epi32(0, 8, 16, 24, 0, 8, 16, 24),
                                _mm256_set1_epi32(shift)));
  } else {
    fields = _mm256_srlv_epi32(LoadGroups(group + (byte & ~31)),
                               _mm256_set1_epi32((byte & 3) * 8 + shift));
  }
  return _mm256_cvtepi32_ps(fields & _mm256_set1_epi32((1 << kBits) - 1)) -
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

}  // namespace
}  // namespace kvtide::kernels::avx2
KVTIDE_END_SIMD

namespace kvtide::kernels {
namespace {

void Attend256(const SpanTask& task, Workspace& workspace) {
  (task.queries.tokens == 1 ? avx2::AttendToken : avx2::AttendChunk)(task,
                                                                     workspace);
}

void Attend512(const SpanTask& task, Workspace& workspace) {
  if (task.queries.tokens > 1) {
    (task.rows() > 8 ? avx512::AttendChunk : avx2::AttendChunk)(task,
                                                                workspace);
    return;
  }
  const bool whole =
      (PaddedDim(task.spec->key_dim) | PaddedDim(task.spec->value_dim)) % 16 ==
      0;
  (whole ? avx512::AttendToken : avx2::AttendToken)(task, workspace);
}

}  // namespace

const Isa& Avx2Isa() {
  static constexpr Isa kIsa = {"avx2",         avx2::LoadRow,  avx2::StoreRow,
                               avx2::Hadamard, avx2::Quantize, avx2::Dequantize,
                               Attend256};
  return kIsa;
}

const Isa& Avx512Isa() {
  static constexpr Isa kIsa = {"avx512",       avx2::LoadRow,  avx2::StoreRow,
                               avx2::Hadamard, avx2::Quantize, avx2::Dequantize,
                               Attend512};
  return kIsa;
}

}  // namespace kvtide::kernels
