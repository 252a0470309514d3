// The page table alone, with no back end.

#include "cachemgr/internal/page_table.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <memory>
#include <utility>

namespace kvtide::internal {
namespace {

using eviction::kCold;
using eviction::kHot;
using ::testing::ElementsAre;
using ::testing::FieldsAre;

class PageTableTest : public ::testing::Test {
 protected:
  int64_t BytesOn(eviction::Rung rung) const {
    return layout_->layers[0].rung_bytes[rung];
  }
  int64_t WindowBytes() const {
    return table_.charged_bytes() - layout_->fixed_bytes -
           PinBytes(table_.pins());
  }

  const std::shared_ptr<const Layout> layout_ =
      MakeLayout({.layers = {{1, 1, 64}, {1, 1, 64}}}, 1 << 20).value();
  PageTable table_{*layout_};
};

TEST_F(PageTableTest, TheChargeIsTheSumOverTheRungs) {
  table_.Grow(0, 4 + 32 * 3 + 1);
  EXPECT_EQ(WindowBytes(), 4 * BytesOn(kHot));
  table_.SetRung({0, 0, 0, kCold});
  table_.SetRung({0, 0, 1, 3});
  table_.Erase(std::vector<eviction::Move>{{0, 0, 0}});
  EXPECT_EQ(WindowBytes(), 2 * BytesOn(kHot) + BytesOn(3));
  EXPECT_EQ(table_.head(0, 0).Find(0), std::nullopt);
  EXPECT_EQ(table_.head(0, 0).Find(2), 1);
  EXPECT_EQ(std::pair(table_.FewestTokens(), table_.MostTokens()),
            std::pair(0L, 101L));
}

TEST_F(PageTableTest, ADeletedWindowReopensWithoutItsFirstTokens) {
  table_.Grow(0, 4 + 32);
  table_.SetRung({0, 0, 0, kCold});
  table_.Erase(std::vector<eviction::Move>{{0, 0, 0}});
  table_.Shorten(14);
  table_.Grow(0, 20);
  EXPECT_THAT(table_.RunOf(0, table_.window({0, 0, 0})), FieldsAre(14, 6));
}

TEST_F(PageTableTest, RelocationReachesOnlyTheBlocksThatMoved) {
  table_.Grow(0, 4 + 32);
  table_.SetBlocks({0, 0, 0}, {{10, 20}, {30}});
  table_.Relocate({{20, 99}});
  EXPECT_EQ(table_.blocks({0, 0, 0}), (WindowBlocks{{10, 99}, {30}}));
}

TEST_F(PageTableTest, AJournalHasOnlyWhatChanged) {
  table_.Grow(0, 4 + 32 * 3);
  for (int slot = 0; slot < 3; ++slot) {
    table_.SetRung({0, 0, slot, 3});
    table_.SetBlocks({0, 0, slot}, {{Block(10 + slot)}});
  }
  table_.journal(0).all = false;
  table_.Relocate({{11, 99}});
  table_.Relocate({{99, 5000}});
  table_.SetRung({0, 0, 2, kCold});
  EXPECT_THAT(table_.journal(0).changes,
              ElementsAre(FieldsAre(0, 4 + 32, 3, WindowBlocks{{5000}}),
                          FieldsAre(0, 4 + 64, kCold, WindowBlocks{{12}})));
}

TEST_F(PageTableTest, BlocksMoveWhileADeletedWindowIsStillListed) {
  table_.Grow(0, 4 + 32 * 2);
  table_.journal(0).all = false;
  table_.SetRung({0, 0, 0, kCold});
  table_.SetRung({0, 0, 1, 3});
  table_.SetBlocks({0, 0, 1}, {{10}});
  table_.Relocate({{10, 99}});
  EXPECT_EQ(table_.blocks({0, 0, 1}), WindowBlocks{{99}});
}

TEST(Pins, JoinAndSplit) {
  const auto pins = WithPin(WithPin({}, {2, 5}), {5, 9});
  EXPECT_THAT(pins, ElementsAre(FieldsAre(2, 9)));
  EXPECT_THAT(WithoutPin(pins, {4, 6}),
              ElementsAre(FieldsAre(2, 4), FieldsAre(6, 9)));
  EXPECT_THAT(WithoutPin(pins, {0, 20}), ElementsAre());
}

}  // namespace
}  // namespace kvtide::internal
