#include "kernels/format.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/formats/tide_layout.h"
#include "kernels/half.h"
#include "kernels/rope.h"
#include "kernels/rotation.h"
#include "tests/support/pages.h"
#include "tests/support/rows.h"

namespace kvtide::kernels {
namespace {

using test::OwnedPage;
using test::Random;
using test::RelativeError;
using test::Rows;
using ::testing::Each;

constexpr int kDims[] = {64, 80, 96, 100, 128, 256};
constexpr Format kTides[] = {Format::kTide8, Format::kTide4, Format::kTide2};
constexpr Format kWarm[] = {Format::kTide8, Format::kTide4, Format::kTide2,
                            Format::kInt2};
constexpr Role kRoles[] = {Role::kKeys, Role::kValues};

class FormatTest : public ::testing::TestWithParam<const Isa*> {
 protected:
  static const Isa& isa() { return *GetParam(); }

  std::vector<float> Gaussian(int dim, int tokens = kPageTokens) {
    return Rows::Gaussian(tokens, 1, dim, random_).data;
  }
  static std::vector<float> RoundTrip(Format format, const PageShape& shape,
                                      const std::vector<float>& rows) {
    return OwnedPage::Encode(isa(), format, shape, rows).Decode(isa());
  }

  Random random_{1};
};

INSTANTIATE_TEST_SUITE_P(Isas, FormatTest, ::testing::ValuesIn(SupportedIsas()),
                         [](const auto& info) { return info.param->name; });

TEST_P(FormatTest, EveryHalfSurvivesWideningAndRounding) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    for (uint32_t first = 0; first < 0x10000; first += 16) {
      uint16_t bits[16];
      std::iota(bits, bits + 16, first);
      float wide[16];
      isa().load_row(reinterpret_cast<std::byte*>(bits), dtype, 16, wide);
      if (!std::isfinite(wide[0])) continue;
      uint16_t back[16];
      isa().store_row(wide, 16, dtype, reinterpret_cast<std::byte*>(back));
      ASSERT_TRUE(std::equal(bits, bits + 16, back)) << first;
    }
  }
}

TEST_P(FormatTest, RoundsToEvenAndSaturates) {
  const std::vector<float> row = {1 + 0x1p-11F, 1 + 0x3p-11F, 1e6F,    -1e6F,
                                  0x1p-25F,     0x3p-25F,     65519.F, -0.5F};
  EXPECT_THAT(RoundTrip(Format::kF16, {.tokens = 1, .dim = 8}, row),
              ::testing::ElementsAre(1, 1 + 0x1p-9F, kMaxF16, -kMaxF16, 0,
                                     0x1p-23F, kMaxF16, -0.5F));
}

TEST_P(FormatTest, RotationIsOrthogonalAndSpreadsAnOutlier) {
  for (const int width : {8, 24, 64, 80, 96, 104, 248, 256}) {
    const std::vector<float> original = Gaussian(width, 1);
    std::vector<float> row = original;
    Rotate(isa(), row.data(), 1, width);
    EXPECT_NEAR(std::inner_product(row.begin(), row.end(), row.begin(), 0.0),
                std::inner_product(original.begin(), original.end(),
                                   original.begin(), 0.0),
                1e-3);
    Unrotate(isa(), row.data(), 1, width);
    EXPECT_LT(RelativeError(row, original), 1e-6);

    std::vector<float> spike(width);
    spike.back() = 1;
    Rotate(isa(), spike.data(), 1, width);
    EXPECT_THAT(spike, Each(::testing::FloatNear(0, 1.5F / std::sqrt(width))));
  }
}

// These are the errors that the adaptive policy assumes.
TEST_P(FormatTest, TideErrorIsAsDesignedAtEveryHeadSize) {
  constexpr double kErrors[] = {0.00009, 0.0115, 0.133};
  for (const int dim : kDims) {
    for (int f = 0; f < 3; ++f) {
      for (const Role role : kRoles) {
        const std::vector<float> rows = Gaussian(dim);
        const double error =
            RelativeError(RoundTrip(kTides[f], {role, 32, dim}, rows), rows);
        EXPECT_NEAR(error * error, kErrors[f], 0.25 * kErrors[f]) << dim;
      }
    }
  }
}

TEST_P(FormatTest, TideKeepsInnerProductsUnbiased) {
  const std::vector<float> rows = Gaussian(128);
  const std::vector<float> coded =
      RoundTrip(Format::kTide2, {Role::kValues, 32, 128}, rows);
  EXPECT_NEAR(
      std::inner_product(rows.begin(), rows.end(), coded.begin(), 0.0) /
          std::inner_product(rows.begin(), rows.end(), rows.begin(), 0.0),
      1, 2e-3);
}

TEST_P(FormatTest, AnOffsetInTheKeysCostsAlmostNothing) {
  for (const Format format : kTides) {
    const std::vector<float> plain = Gaussian(128);
    const std::vector<float> offset = Gaussian(128, 1);
    std::vector<float> shifted = plain;
    for (size_t i = 0; i < plain.size(); ++i)
      shifted[i] += 30 * offset[i % 128];
    const PageShape shape = {Role::kKeys, 32, 128};
    std::vector<float> coded = RoundTrip(format, shape, shifted);
    for (size_t i = 0; i < plain.size(); ++i) coded[i] -= 30 * offset[i % 128];
    EXPECT_LT(RelativeError(coded, plain),
              1.15 * RelativeError(RoundTrip(format, shape, plain), plain));
  }
}

TEST_P(FormatTest, AFurtherDemotionKeepsTheMean) {
  const std::vector<float> rows = Gaussian(64);
  OwnedPage wide =
      OwnedPage::Encode(isa(), Format::kTide8, {Role::kKeys, 32, 64}, rows);
  OwnedPage narrow = wide.As(isa(), Format::kTide4);
  EXPECT_TRUE(std::equal(wide.scales().begin() + kTideMeanScaleOffset,
                         wide.scales().end(),
                         narrow.scales().begin() + kTideMeanScaleOffset));
  EXPECT_LT(RelativeError(narrow.Decode(isa()), rows), 0.12);
}

TEST_P(FormatTest, ExtremeRowsStayFinite) {
  const auto finite =
      ::testing::Truly([](float x) { return std::isfinite(x); });
  std::vector<float> outlier = Gaussian(64);
  outlier[70] = -131072;
  for (const Format format : kWarm) {
    for (const Role role : kRoles) {
      const PageShape shape = {role, 32, 64};
      const auto constant = [&](float x) {
        return RoundTrip(format, shape, std::vector(32 * 64, x));
      };
      EXPECT_THAT(constant(0), Each(0));
      EXPECT_THAT(constant(1e-42F), Each(::testing::FloatNear(0, 1e-40F)));
      EXPECT_LT(RelativeError(constant(3), std::vector(32 * 64, 3.F)), 0.5);
      EXPECT_THAT(constant(1e12F), Each(finite));
      EXPECT_THAT(RoundTrip(format, shape, outlier), Each(finite));
      if (IsTide(format)) {
        EXPECT_NEAR(RoundTrip(format, shape, outlier)[70], -131072, 2000);
      }
    }
  }
}

TEST_P(FormatTest, Int2FollowsThePaper) {
  // Scale 1 and zero 0: halves round to the even code.
  const std::vector<float> group = {0, 0.5, 1.5, 2.5, 3, 0.75, 1.25, 2};
  const std::vector<float> coded = {0, 0, 2, 2, 3, 1, 1, 2};
  EXPECT_EQ(RoundTrip(Format::kInt2, {Role::kKeys, 8, 1}, group), coded);
  EXPECT_EQ(RoundTrip(Format::kInt2, {Role::kValues, 1, 8}, group), coded);
  // The zero is rounded to f16, and a constant group decodes to it.
  EXPECT_THAT(
      RoundTrip(Format::kInt2, {Role::kValues, 1, 8}, std::vector(8, 0.1F)),
      Each(FromF16(ToF16(0.1F))));
  const auto [key_codes, key_scales] =
      BytesOf(Format::kInt2, {Role::kKeys, 8, 128});
  const auto [value_codes, value_scales] =
      BytesOf(Format::kInt2, {Role::kValues, 8, 128});
  EXPECT_EQ(8 * (key_codes + key_scales + value_codes + value_scales), 8448);
}

TEST_P(FormatTest, Int2CodesKeysAsTheyWereBeforeRope) {
  const std::vector<float> frequencies = {
      1, 0.3, 0.01};  // Two channels are not turned.
  const Rope rope(frequencies);
  constexpr int64_t kPosition = 1'000'003;
  std::vector<float> keys;  // One key, at eight positions.
  for (int t = 0; t < 8; ++t) {
    std::vector<float> key = {1, 2, 3, 4, 5, 6, 7, 8};
    for (int i = 0; i < 3; ++i) {
      const double angle = static_cast<double>(kPosition + t) * frequencies[i];
      key[i] = static_cast<float>((i + 1) * std::cos(angle) -
                                  (i + 4) * std::sin(angle));
      key[i + 3] = static_cast<float>((i + 4) * std::cos(angle) +
                                      (i + 1) * std::sin(angle));
    }
    keys.insert(keys.end(), key.begin(), key.end());
  }
  EXPECT_LT(
      RelativeError(
          RoundTrip(Format::kInt2, {Role::kKeys, 8, 8, kPosition, &rope}, keys),
          keys),
      1e-5);
  EXPECT_GT(
      RelativeError(RoundTrip(Format::kInt2, {Role::kKeys, 8, 8}, keys), keys),
      0.02);
}

TEST_P(FormatTest, AgreesWithTheReference) {
  for (const int dim : {5, 64, 80, 96, 100, 128, 256}) {
    for (const Format format :
         {Format::kF16, Format::kBF16, Format::kTide8, Format::kTide4,
          Format::kTide2, Format::kInt2}) {
      for (const Role role : kRoles) {
        const std::vector<float> rows = Gaussian(dim);
        OwnedPage ours =
            OwnedPage::Encode(isa(), format, {role, 32, dim}, rows);
        OwnedPage theirs =
            OwnedPage::Encode(ReferenceIsa(), format, {role, 32, dim}, rows);
        // A tide code may differ where a value lies on the edge of a step.
        EXPECT_LE(std::inner_product(ours.codes().begin(), ours.codes().end(),
                                     theirs.codes().begin(), 0, std::plus(),
                                     std::not_equal_to()),
                  IsTide(format) ? 2 : 0);
        EXPECT_LT(
            RelativeError(theirs.Decode(isa()), theirs.Decode(ReferenceIsa())),
            1e-6);
        EXPECT_NEAR(RelativeError(ours.Decode(isa()), rows),
                    RelativeError(theirs.Decode(isa()), rows), 1e-4);
      }
    }
  }
}

TEST(FormatNames, RoundTripAndListTheKnownOnes) {
  for (const Format format : kWarm)
    EXPECT_EQ(FormatNamed(FormatName(format)).value(), format);
  EXPECT_THAT(std::string(FormatNamed("tide3").status().message()),
              ::testing::HasSubstr("tide8, tide4, tide2"));
}

}  // namespace
}  // namespace kvtide::kernels
