// What a chunk's attention does with 2-bit and 4-bit pages. As for a single
// token, it rounds the queries and each page's weights to 8 bits. Its arrays
// have a row of the task in each lane, and are `pitch` lanes wide.

#ifndef KVTIDE_KERNELS_SIMD_NARROW_CHUNK_H_
#define KVTIDE_KERNELS_SIMD_NARROW_CHUNK_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/formats/tide_layout.h"
#include "kernels/half.h"
#include "kernels/page.h"
#include "kernels/simd/narrow_panels.h"
#include "kernels/simd/simd.h"
#include "kernels/workspace.h"

KVTIDE_BEGIN_SIMD
namespace kvtide::kernels::KVTIDE_ISA {

// For the product that pages of role kAs have.
template <Role kRole, Role kAs = kRole>
void Unpack(const Page& page, int width, const WordMatrix& codes) {
  WithConstant<4, 2>(TideBits(page.format), [&](auto bits) {
    (kRole == kAs ? UnpackCodes<kRole, bits()>
                  : UnpackAsKeys<bits()>)(page.codes, width, codes.words);
  });
  ArrangeForPanels(codes, codes.pitch);
}

inline void LoadScales(const Page& page, float (&scales)[kPageTokens]) {
  for (int t = 0; t < kPageTokens; t += kLanes) {
    Store(scales + t, LoadChannels<Format::kBF16>(page.scales, t));
  }
}

// How one vector of lanes was rounded: each number is `step` times its byte.
struct Rounding {
  Bytes start;  // Of its sums.
  Floats step;
  Floats total;  // Of its numbers.
};

template <Role kRole>
Rounding RoundingOf(const WordMatrix& lanes, int lane, Floats step) {
  const Bytes start = StartOfSums<kRole>(lanes, lane);
  return {start, step, TotalDots(start) * (-1.0F / kCodeOffset) * step};
}

// The products of queries with keys, or with the values of a latent.
template <Role kRole>
class NarrowDots {
 public:
  NarrowDots(int width, int lanes, int pitch, Workspace& workspace)
      : width_(width),
        lanes_(lanes),
        queries_{workspace.Take<uint32_t>(width / 4 * pitch), pitch, width / 4},
        codes_{workspace.Take<uint32_t>(width / 4 * kPageTokens), kPageTokens,
               width / 4},
        roundings_(workspace.Take<Rounding>(bands() * lanes / kLanes)) {}

  // From [width, pitch] floats, scaled and rotated.
  void SetQueries(const float* queries) {
    for (int band = 0; band < bands(); ++band) {
      const WordMatrix words = Band(queries_, band);
      const float* floats = queries + band * kBandChannels * words.pitch;
      for (int lane = 0; lane < lanes_; lane += kLanes) {
        roundings_[(band * lanes_ + lane) / kLanes] =
            RoundLanes(floats, words, lane);
      }
    }
    ArrangeForPanels(queries_, lanes_);
  }

  // Writes [tokens, pitch] logits, rounded up to whole panels. `biases` has
  // each lane's product with the page's mean key. Values have no mean, and add
  // to the logits that are there.
  void Logits(const Page& page, int tokens, const float* biases,
              float* logits) const {
    Unpack<kRole, Role::kKeys>(page, width_, codes_);
    float scales[kPageTokens];
    LoadScales(page, scales);
    const float shift = kCodeOffset - TideCenter(TideBits(page.format));
    for (int band = 0; band < bands(); ++band) {
      const bool adds = kRole == Role::kValues || band > 0;
      const Addend addend = {adds ? logits : biases, adds ? queries_.pitch : 0};
      ForNarrowPanels(lanes_, [&](auto vectors, int lane) {
        LogitsOfLanes<vectors()>(scales, shift, tokens, band, lane, addend,
                                 logits);
      });
    }
  }

 private:
  // Over more channels, a 16-bit sum would need coarser queries.
  static constexpr int kBandChannels = kShortSums ? 256 : kMaxDim;

  struct Addend {
    const float* numbers;
    int pitch;  // From one token's to the next's.
  };

  int bands() const { return CeilDiv(width_, kBandChannels); }
  static WordMatrix Band(const WordMatrix& whole, int band) {
    const int first = band * kBandChannels / 4;
    return {whole.words + first * whole.pitch, whole.pitch,
            std::min(kBandChannels / 4, whole.depth - first)};
  }

  static Floats StepFor(const float* query, const WordMatrix& words) {
    Floats largest = Splat(1e-30F);
    Floats halves[2] = {};
    for (int c = 0; c < 4 * words.depth; ++c) {
      const Floats size = Abs(Load(query + c * words.pitch));
      largest = Max(largest, size);
      halves[c / 2 % 2] += size;
    }
    if constexpr (!kShortSums) return largest / 127;
    // A 16-bit sum sees half of the channels, and rounding adds 1/2 to each.
    constexpr int kMostTotal = INT16_MAX / kCodeOffset - kBandChannels / 4 - 1;
    return Max(largest / 127, Max(halves[0], halves[1]) / float{kMostTotal});
  }

  static Rounding RoundLanes(const float* queries, const WordMatrix& words,
                             int lane) {
    const Floats step = StepFor(queries + lane, words);
    const Floats factor = 1.0F / step;
    for (int k = 0; k < words.depth; ++k) {
      Floats four[4];
      for (int i = 0; i < 4; ++i) {
        four[i] = Load(queries + (4 * k + i) * words.pitch + lane);
      }
      StoreWords(words.words + k * words.pitch + lane, PackWord(four, factor));
    }
    return RoundingOf<Role::kKeys>(words, lane, step);
  }

  template <int kVectors>
  void LogitsOfLanes(const float* scales, float shift, int tokens, int band,
                     int lane, Addend addend, float* logits) const {
    const Rounding* roundings = roundings_ + (band * lanes_ + lane) / kLanes;
    const WordMatrix codes = Band(codes_, band);
    const WordMatrix queries = Band(queries_, band);
    for (int t = 0; t < tokens; t += kPanelRows) {
      Bytes sums[kPanelRows * kVectors];
#pragma GCC unroll 16
      for (int i = 0; i < kPanelRows * kVectors; ++i) {
        sums[i] = roundings[i % kVectors].start;
      }
      SumPanel<Role::kKeys, kVectors>(codes, t, queries, lane, sums);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Floats step = roundings[v].step;
        const Floats rest = roundings[v].total * shift;
        const int at = lane + v * kLanes;
#pragma GCC unroll 4
        for (int r = 0; r < kPanelRows; ++r) {
          const Floats dot = Fma(TotalDots(sums[r * kVectors + v]), step, rest);
          Store(logits + (t + r) * queries.pitch + at,
                Fma(dot, Splat(scales[t + r]),
                    Load(addend.numbers + (t + r) * addend.pitch + at)));
        }
      }
    }
  }

  const int width_;
  const int lanes_;
  const WordMatrix queries_;
  const WordMatrix codes_;
  Rounding* const roundings_;  // [bands, lanes / kLanes]
};

// Gathers a few pages and their weights, and then adds them to the output in
// one pass over it.
class NarrowValues {
 public:
  static constexpr int kMostPages = 4;

  NarrowValues(int width, int lanes, int pitch, Workspace& workspace)
      : width_(width),
        lanes_(lanes),
        pitch_(pitch),
        codes_(workspace.Take<uint32_t>(kMostPages * kDepth * width)),
        weights_(workspace.Take<uint32_t>(kMostPages * kDepth * pitch)),
        roundings_(workspace.Take<Rounding>(kMostPages * lanes / kLanes)) {}

  bool full() const { return pages_ == kMostPages; }

  // Begins a page. Every vector of lanes must then get its weights.
  void Add(const Page& page) {
    Unpack<Role::kValues>(page, width_, Codes(pages_));
    shift_ = kCodeOffset - TideCenter(TideBits(page.format));
    ++pages_;
  }

  // Takes a weight for each token, times its scale. Gives what every channel's
  // output needs beyond what Flush adds.
  Floats SetWeights(int lane, const Floats (&weights)[kPageTokens],
                    Floats greatest) {
    const WordMatrix words = Weights(pages_ - 1);
    // The floor keeps the reciprocal finite when every weight is zero.
    greatest = Max(greatest, Splat(1e-35F));
    const Floats factor = 255.0F / greatest;
#pragma GCC unroll 8
    for (int k = 0; k < kDepth; ++k) {
      StoreWords(words.words + k * pitch_ + lane,
                 PackWord(weights + 4 * k, factor));
    }
    Rounding& rounding = roundings_[((pages_ - 1) * lanes_ + lane) / kLanes];
    rounding = RoundingOf<Role::kValues>(words, lane, greatest * (1.0F / 255));
    return rounding.total * shift_;
  }

  // Into [width, pitch] floats.
  void Flush(float* output) {
    if (pages_ == 0) return;
    for (int p = 0; p < pages_; ++p) ArrangeForPanels(Weights(p), lanes_);
    ForNarrowPanels(lanes_, [&](auto vectors, int lane) {
      AddLanes<vectors()>(lane, output + lane);
    });
    pages_ = 0;
  }

 private:
  static constexpr int kDepth = kPageTokens / 4;

  WordMatrix Codes(int page) const {
    return {codes_ + page * kDepth * width_, width_, kDepth};
  }
  WordMatrix Weights(int page) const {
    return {weights_ + page * kDepth * pitch_, pitch_, kDepth};
  }

  template <int kVectors>
  void AddLanes(int lane, float* output) const {
    const NarrowValues self = *this;  // Stores could alias the members.
    for (int c = 0; c < self.width_; c += kPanelRows) {
      for (int p = 0; p < self.pages_; ++p) {
        const Rounding* roundings =
            self.roundings_ + (p * self.lanes_ + lane) / kLanes;
        Bytes sums[kPanelRows * kVectors];
#pragma GCC unroll 16
        for (int i = 0; i < kPanelRows * kVectors; ++i) {
          sums[i] = roundings[i % kVectors].start;
        }
        SumPanel<Role::kValues, kVectors>(self.Codes(p), c, self.Weights(p),
                                          lane, sums);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          const Floats step = roundings[v].step;
#pragma GCC unroll 4
          for (int r = 0; r < kPanelRows; ++r) {
            float* to = output + (c + r) * self.pitch_ + v * kLanes;
            Store(to, Fma(TotalDots(sums[r * kVectors + v]), step, Load(to)));
          }
        }
      }
    }
  }

  const int width_;
  const int lanes_;
  const int pitch_;
  uint32_t* const codes_;
  uint32_t* const weights_;
  Rounding* const roundings_;  // [kMostPages, lanes / kLanes]
  int pages_ = 0;
  float shift_ = 0;  // Of the last page's codes, to centre them.
};

}  // namespace kvtide::kernels::KVTIDE_ISA
KVTIDE_END_SIMD

#endif  // KVTIDE_KERNELS_SIMD_NARROW_CHUNK_H_
