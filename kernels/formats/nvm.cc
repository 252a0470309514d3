// nvm4: turbo4 with calibrated value levels, and the noise of analog memory,
// which a page takes once, when it is written.

#include "kernels/formats/nvm.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "kernels/format.h"
#include "kernels/rotation.h"

namespace kvtide::kernels {
namespace {

constexpr int kFitRounds = 50;

class Gaussian {
 public:
  explicit Gaussian(std::seed_seq seeds) : random_(seeds) {}
  float operator()() { return normal_(random_); }

 private:
  std::mt19937 random_;
  std::normal_distribution<float> normal_;
};

Levels LevelsOf(const PageShape& shape) {
  return shape.role == Role::kValues && shape.nvm != nullptr
             ? shape.nvm->value_levels
             : kFourBitLevels;
}

// The crossbar's inputs are the row before its rotation.
void Convert(const Isa& isa, uint32_t bits, std::span<float> row) {
  Unrotate(isa, row.data(), 1, static_cast<int>(row.size()));
  const auto [low, high] = std::ranges::minmax(row);
  const float step = std::max({-low, high, 1e-20F}) /
                     static_cast<float>((1 << (bits - 1)) - 1);
  for (float& x : row) x = std::round(x / step) * step;
  Rotate(isa, row.data(), 1, static_cast<int>(row.size()));
}

// Every weight of the rotation is +-1 / sqrt(width), so their errors make a
// Gaussian matrix, in whichever basis.
void AddConductanceErrors(const NvmNoise& noise, int rows, int width,
                          float* tile) {
  Gaussian gaussian({noise.seed});
  const std::vector<float> exact(tile, tile + rows * width);
  const float spread = noise.conductance / std::sqrt(static_cast<float>(width));
  for (int c = 0; c < width; ++c) {
    float errors[kMaxDim];
    for (int i = 0; i < width; ++i) errors[i] = spread * gaussian();
    for (int t = 0; t < rows; ++t) {
      tile[t * width + c] +=
          std::inner_product(errors, errors + width, &exact[t * width], 0.0F);
    }
  }
}

void EncodeNvm(const Isa& isa, const Transcoding& move, float* tile) {
  const PageShape& shape = move.shape;
  const NvmNoise noise = shape.nvm != nullptr ? shape.nvm->noise : NvmNoise();
  const Levels levels = LevelsOf(shape);
  const size_t width = PaddedDim(shape.dim);
  // Its first number tells the page from those of other heads and layers.
  Gaussian gaussian({noise.seed, static_cast<uint32_t>(shape.position),
                     std::bit_cast<uint32_t>(tile[0])});
  StoreScales(move, tile);
  for (int t = 0; t < shape.tokens && noise.dac_bits > 0; ++t) {
    Convert(isa, noise.dac_bits, {tile + t * width, width});
  }
  if (noise.conductance > 0)
    AddConductanceErrors(noise, shape.tokens, static_cast<int>(width), tile);
  const float storage = noise.storage * (levels.back() - levels.front());
  for (float& x : std::span(tile, shape.tokens * width)) {
    if (noise.accumulation > 0) x += noise.accumulation * gaussian();
    if (storage > 0) x = levels[NearestLevel(levels, x)] + storage * gaussian();
  }
  StoreCodes(levels, move, tile);
}

PageBytes NvmBytes(Format /*format*/, const PageShape& shape) {
  return LevelBytes(LevelsOf(shape), shape);
}

void DecodeNvm(const Isa& /*isa*/, const Page& page, const PageShape& shape,
               float* tile) {
  DecodeLevels(LevelsOf(shape), page, shape, tile);
}

bool ParseShare(absl::string_view text, float& share) {
  const bool percent = absl::ConsumeSuffix(&text, "%");
  if (!absl::SimpleAtof(text, &share)) return false;
  if (percent) share /= 100;
  return share >= 0 && share < 1;
}

bool ParseSetting(const std::string& name, absl::string_view value,
                  NvmNoise& noise) {
  if (name == "storage") return ParseShare(value, noise.storage);
  if (name == "conductance") return ParseShare(value, noise.conductance);
  if (name == "accumulation") return ParseShare(value, noise.accumulation);
  if (name == "seed") return absl::SimpleAtoi(value, &noise.seed);
  return name == "dac_bits" && absl::SimpleAtoi(value, &noise.dac_bits) &&
         noise.dac_bits >= 2 && noise.dac_bits <= 16;
}

}  // namespace

absl::StatusOr<NvmNoise> ParseNvmNoise(absl::string_view text) {
  NvmNoise noise;
  for (const absl::string_view item :
       absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    const std::pair<absl::string_view, absl::string_view> sides =
        absl::StrSplit(item, absl::MaxSplits('=', 1));
    if (!ParseSetting(
            absl::AsciiStrToLower(absl::StripAsciiWhitespace(sides.first)),
            absl::StripAsciiWhitespace(sides.second), noise)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "nvm_noise has \"", absl::Utf8SafeCEscape(item),
          "\", but takes storage, conductance and accumulation (under 100%), "
          "dac_bits (2 to 16) and seed, as in storage=3%,seed=1"));
    }
  }
  return noise;
}

std::array<float, 16> FitValueLevels(std::span<const float> values, int dim) {
  const size_t width = PaddedDim(dim);
  std::vector<float> numbers;
  for (; std::ssize(values) >= dim; values = values.subspan(dim)) {
    std::vector<float> row(values.begin(), values.begin() + dim);
    row.resize(width);
    Rotate(ReferenceIsa(), row.data(), 1, static_cast<int>(width));
    if (std::isnormal(Normalize(row)))
      numbers.insert(numbers.end(), row.begin(), row.end());
  }
  std::array<float, 16> levels = kFourBitLevels;
  for (int round = 0; round < kFitRounds; ++round) {
    std::array<double, 16> sums{};
    std::array<double, 16> counts{};
    for (const float number : numbers) {
      const int code = NearestLevel(levels, number);
      sums[code] += number;
      ++counts[code];
    }
    for (size_t i = 0; i < levels.size(); ++i) {
      if (counts[i] > 0) levels[i] = static_cast<float>(sums[i] / counts[i]);
    }
  }
  return levels;
}

extern const Codec kNvmCodec = {.basis = Basis::kRotated,
                                .bytes = NvmBytes,
                                .encode = EncodeNvm,
                                .decode = DecodeNvm,
                                .has_f16_range = true};

}  // namespace kvtide::kernels
