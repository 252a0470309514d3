#include "replay/trace.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "replay/io/safetensors.h"
#include "tests/support/caches.h"
#include "tests/support/traces.h"

namespace kvtide::replay {
namespace {

using absl::StatusCode;
using test::Container;
using test::FailsWith;
using test::Rows;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::string Entry(const std::string& name, const std::string& shape,
                  const std::string& offsets, const std::string& type = "F16") {
  return '"' + name + R"(":{"dtype":")" + type + R"(","shape":)" + shape +
         R"(,"data_offsets":)" + offsets + "}";
}

TEST(SafetensorsTest, NamesWhatIsWrongWithTheContainer) {
  const auto file = [](const std::string& entries, int data_bytes = 4) {
    return Container("{" + entries + "}", std::string(data_bytes, '\0'));
  };
  const std::string good = Entry("a", "[2]", "[0,4]");
  ASSERT_THAT(ParseSafetensors(file(good)).status(), test::IsOk());
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "empty or truncated"},
      {"Some text, and no trace at all.", "not a safetensors file"},
      {file(good).substr(0, 20), "truncated: its header claims"},
      {std::string(8, '\xff') + "{}", "the limit is 4 MiB"},
      {Container("{" + std::string(kMaxHeaderBytes, ' ') + "}"), "the limit"},
      {file(good, 3), R"("a": data_offsets is [0, 4], but the file has 3)"},
      {file(good, 5), "cover 4 bytes, but the file has 5"},
      {file(good + "," + Entry("b", "[1]", "[2,4]")), R"("b": data_offsets)"},
      {file(Entry("a", "[1]", "[2,4]")), "begins at 2"},
      {file(Entry("a", "[2]", "[4,0]")), "a start and an end"},
      {file(Entry("a", "[2]", "[0]")), "a start and an end"},
      {file(Entry("a", "[2]", "[-4,0]")), "data_offsets is [-4,0]"},
      {file(Entry("a", "[3]", "[0,4]")), "not the size of shape [3]"},
      {file(Entry("a", "[9223372036854775810]", "[0,4]")), "not the size"},
      {file(Entry("a", "2", "[0,4]")), "shape is 2"},
      {file(R"("a":[])"), "dtype is null"},
      {file(R"("__metadata__":{"scale":1})", 0), R"(metadata "scale" is 1)"},
      {file(R"("__metadata__":7)", 0), "must be an object"},
      {file(R"("a":)" + std::string(100000, '[')), "nesting"},
      {file(R"("a":tru)"), "header: not JSON"},
  };
  for (const auto& [bytes, cause] : cases) {
    EXPECT_THAT(std::string(ParseSafetensors(bytes).status().message()),
                HasSubstr(cause));
  }
}

class TraceTest : public testing::Test {
 protected:
  TraceTest() {
    file_.AddLayer(10, 300, {4, 2, 4}, random_);
    file_.AddLayer(2, 300, {4, 2, 4}, random_);
  }

  void ExpectInvalid(const std::string& cause) {
    EXPECT_THAT(file_.Read().status(),
                FailsWith(StatusCode::kInvalidArgument, cause));
  }

  test::Random random_{0};
  test::TraceFile file_;
};

TEST_F(TraceTest, NeedsNoMetadataAndIgnoresOtherTensors) {
  file_.tensors.emplace("token_ids", Rows(7, 1, 1));
  const Trace trace = file_.Read().value();
  EXPECT_EQ(trace.prompt_tokens, 300 - 256);
  EXPECT_EQ(trace.hot_dtype, DType::kF16);
  ASSERT_EQ(trace.layers.size(), 2);
  EXPECT_EQ(trace.layers[0].number, 2);
  EXPECT_EQ(trace.layers[0].options.scale, 0.5);
  EXPECT_TRUE(trace.layers[0].options.rope_frequencies.empty());
}

TEST_F(TraceTest, ALayersOwnSettingsComeFirst) {
  file_.metadata = {{"scale", "2"},
                    {"layers.10.scale", "3"},
                    {"rope_theta", "16"},
                    {"layers.10.rope_frequencies", "[0.125]"}};
  const Trace trace = file_.Read().value();
  EXPECT_EQ(trace.layers[0].options.scale, 2);
  EXPECT_EQ(trace.layers[1].options.scale, 3);
  EXPECT_THAT(trace.layers[0].options.rope_frequencies, ElementsAre(1, 0.25));
  EXPECT_THAT(trace.layers[1].options.rope_frequencies, ElementsAre(0.125));
}

TEST_F(TraceTest, NumbersTooLargeForF16AreHeldAsBF16) {
  file_.tensors.at("layers.2.v").data[9] = -131072;
  EXPECT_EQ(file_.Read()->hot_dtype, DType::kBF16);
}

TEST_F(TraceTest, AnUnknownVersionIsToldApart) {
  file_.metadata["format_version"] = "3";
  file_.tensors.clear();
  EXPECT_THAT(file_.Read().status(),
              FailsWith(StatusCode::kUnimplemented, "format_version"));
}

TEST_F(TraceTest, NamesBadMetadata) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"prompt_tokens", "301"},  {"prompt_tokens", "-1"},
      {"scale", "nan"},          {"scale", "1e30"},
      {"rope_theta", "big"},     {"rope_frequencies", "[1, 2, 3]"},
      {"sink_logits", "[1, 2]"}, {"sink_logits", R"(["1"])"},
      {"sliding_window", "1.5"}, {"layers.2.soft_cap", ""}};
  for (const auto& [key, value] : cases) {
    file_.metadata = {{key, value}};
    ExpectInvalid(key);
  }
}

TEST_F(TraceTest, NamesMismatchedTensors) {
  const auto with = [&](const std::string& name, const Rows& rows,
                        const std::string& cause) {
    const Rows before = std::exchange(file_.tensors.at(name), rows);
    ExpectInvalid(cause);
    file_.tensors.at(name) = before;
  };
  with("layers.2.k", {299, 2, 4}, "layers.2.k has 299 tokens");
  with("layers.2.v", {2, 300, 4}, "layers.2.v has 2 tokens");
  with("layers.2.k", {300, 2, 8}, "layers.2.k has 8 channels");
  with("layers.2.v", {300, 1, 4}, "layers.2.v has 1 heads");
  with("layers.10.q", {300, 3, 4}, "layers.10: query_heads is 3");
  with("layers.10.v", {300, 2, 513}, "layers.10: value_dim is 513");
  with("layers.10.q", {0, 4, 4}, "layers.10.q has shape [0, 4, 4]");
  file_.AddLayer(11, 100, {1, 1, 4}, random_);
  ExpectInvalid("layers.11.k has 100 tokens, but layers.2.k has 300");
  file_.tensors.erase("layers.2.v");
  ExpectInvalid("layers.2.v is missing");
  file_.tensors.clear();
  ExpectInvalid("layers.N.q");
}

TEST_F(TraceTest, NamesTheTokenOfABadNumber) {
  float& number = file_.tensors.at("layers.10.k").Row(299, 1)[3];
  number = -std::numeric_limits<float>::quiet_NaN();
  ExpectInvalid("layers.10.k holds NaN at token 299");
  number = -std::numeric_limits<float>::infinity();
  ExpectInvalid("layers.10.k holds inf at token 299");
  number = 1e13F;
  ExpectInvalid("layers.10.k holds 1e+13");
}

TEST_F(TraceTest, ASharingLayerHasOnlyQueriesAndTheSettingsOfAnEarlierOne) {
  file_.metadata["layers.10.shares_layer"] = "2";
  ExpectInvalid("layers.10 shares layers.2, and so must have only q");
  file_.tensors.erase("layers.10.k");
  file_.tensors.erase("layers.10.v");
  const Trace trace = file_.Read().value();
  EXPECT_EQ(trace.layers[1].options.shares_layer, 0);
  EXPECT_EQ(trace.layers[1].keys.data, trace.layers[0].keys.data);
  file_.metadata["layers.10.scale"] = "3";
  ExpectInvalid("may differ from it only in sink_logits");
  file_.metadata = {{"layers.10.shares_layer", "7"}};
  ExpectInvalid("must be an earlier layer");
  file_.metadata = {{"latent", "true"}};
  ExpectInvalid("layers.2.k with its latent has 8 channels");
}

}  // namespace
}  // namespace kvtide::replay
