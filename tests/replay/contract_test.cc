#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "replay/contract/adjudicate.h"
#include "replay/contract/digest.h"
#include "replay/io/files.h"
#include "replay/io/json.h"

namespace kvtide::replay {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

std::string Contents(const std::filesystem::path& path) {
  return ReadFile(KVTIDE_TESTDATA "/contract" / path, kMaxRequestBytes).value();
}

Json Fixture() { return Json::parse(Contents("evaluated.json")); }

TEST(ContractTest, FixturesGiveTheirStoredResultsForEveryReason) {
  std::set<std::string> reasons;
  for (const auto& entry :
       std::filesystem::directory_iterator(KVTIDE_TESTDATA "/contract")) {
    const std::string json = Contents(entry.path());
    EXPECT_THAT(CheckFixture(json).value(), IsEmpty()) << entry;
    reasons.insert(Adjudicate(json)->reason());
  }
  EXPECT_EQ(reasons.size(), 8);
}

TEST(ContractTest, ACheckNamesEachFieldThatDiffers) {
  Json fixture = Fixture();
  fixture["result"]["metrics"]["recovery_events"] = 7;
  fixture["result"].erase("decision");
  fixture["result"]["comment"] = "An unknown field is ignored.";
  EXPECT_THAT(
      CheckFixture(fixture.dump()).value(),
      ElementsAre(HasSubstr("result.decision"),
                  HasSubstr("recovery_events is 2, but the fixture has 7")));
  EXPECT_FALSE(CheckFixture(fixture["request"].dump()).ok());
}

TEST(ContractTest, EachOfTheFivePinsIsNeeded) {
  for (const char* pin : {"platform", "device", "command", "captured_at",
                          "runtime_artifact_sha256", "evidence"}) {
    Json request = Fixture()["request"];
    request["runtime"][pin] = "";
    const v1::ContractResult result = Adjudicate(request.dump()).value();
    EXPECT_EQ(result.reason(), "QEVICT_RUNTIME_EVIDENCE_REQUIRED") << pin;
    EXPECT_EQ(result.metrics().qevict_latency_ns(), 0);
    EXPECT_EQ(result.metrics().recovery_events(), 2);
  }
}

TEST(ContractTest, TheFirstFailingCheckGivesTheReason) {
  Json request = Fixture()["request"];
  const std::vector<std::pair<std::string, std::string>> faults = {
      {"/provenance/runtime_version", "QEVICT_UNKNOWN_RUNTIME"},
      {"/provenance/artifact_version", "QEVICT_INVALID_ARTIFACT"},
      {"/provenance/recipe_source", "QEVICT_UNKNOWN_RECIPE"},
      {"/contract_version", "QEVICT_UNKNOWN_CONTRACT"}};
  for (const auto& [field, reason] : faults) {
    request[Json::json_pointer(field)] = nullptr;
    EXPECT_EQ(Adjudicate(request.dump())->reason(), reason);
  }
}

TEST(ContractTest, NamesWhatIsNotARequest) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {" \r\n", "empty"},
      {"[1]", "the document is [1], but must be an object"},
      {"{", "not JSON: parse error at line 1, column 2"},
      {std::string("{}  \0x", 6), "byte 4 is zero"},
      {"\xFF\xFE{", "not JSON"},
      {std::string("\xFF\xFE{\0\0\xD8", 6), "not UTF-16LE"},
      {R"({"x":1e999})", "not JSON: number overflow"},
      {R"({"x":)" + std::string(1 << 20, '['), "nesting"},
      {R"({"trace":{}})", "trace is {}, but must be a list"},
      {R"({"trace":[{},{"full_bytes":-1}]})", "trace[1].full_bytes is -1"},
      {R"({"trace":[{"full_bytes":18446744073709551616}]})", "full_bytes"},
      {R"({"trace":[{"step":9223372036854775808}]})", "trace[0].step"},
      {R"({"trace":[{"step":0.5}]})", "trace[0].step is 0.5"},
      {R"({"trace":[{"reactivated":"yes"}]})", "true or false"},
      {R"({"runtime":{"qevict_latency_ns":"1"}})", "runtime.qevict_latency_ns"},
      {R"({"provenance":{"artifact_id":1}})", "must be a string"},
  };
  for (const auto& [json, cause] : cases) {
    EXPECT_THAT(std::string(Adjudicate(json).status().message()),
                HasSubstr(cause));
  }
  EXPECT_TRUE(Adjudicate(R"({"x":"\")" + std::string(99, '[') + "\"}").ok());
}

TEST(DigestTest, WritesNumbersAsGoDoes) {
  const std::vector<std::pair<double, std::string>> cases = {
      {0, "0"},
      {-0.0, "-0"},
      {1, "1"},
      {0.02, "0.02"},
      {0.00001, "0.00001"},
      {1e-6, "0.000001"},
      {9.5e-7, "9.5e-7"},
      {1e-10, "1e-10"},
      {5e-324, "5e-324"},
      {0.1 + 0.2, "0.30000000000000004"},
      {-12.5, "-12.5"},
      {1.2345678901234568e20, "123456789012345680000"},
      {1e21, "1e+21"}};
  for (const auto& [number, text] : cases) EXPECT_EQ(GoNumber(number), text);
}

TEST(DigestTest, WritesStringsAsGoDoes) {
  EXPECT_EQ(GoString("<é&>\u2028\u2029\"\\/\b\n\x01\x7f"),
            R"("\u003cé\u0026\u003e\u2028\u2029\"\\/\b\n\u0001)"
            "\x7f\"");
}

}  // namespace
}  // namespace kvtide::replay
