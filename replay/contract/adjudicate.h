// The qevicteval/v1 contract; see docs/contract.md.

#ifndef KVTIDE_REPLAY_CONTRACT_ADJUDICATE_H_
#define KVTIDE_REPLAY_CONTRACT_ADJUDICATE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kvtide/v1/qevicteval.pb.h"

namespace kvtide::replay {

inline constexpr char kContractVersion[] = "qevicteval/v1";
inline constexpr char kRecipeId[] = "qevict/arxiv-2608.05326v1";
inline constexpr char kRecipeRevision[] = "v1";
inline constexpr char kRecipeSource[] = "https://arxiv.org/abs/2608.05326v1";
inline constexpr char kRuntimeId[] = "qevicteval/trace-replay-v1";

inline constexpr int64_t kMaxRequestBytes = 64 << 20;

// Judges the JSON of a request, or of a fixture that holds one. Only text that
// is no such JSON is an error; all else has a result.
absl::StatusOr<v1::ContractResult> Adjudicate(absl::string_view json);

// Judges a fixture's request, and gives a line for each field in which its
// stored result differs.
absl::StatusOr<std::vector<std::string>> CheckFixture(absl::string_view json);

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_CONTRACT_ADJUDICATE_H_
