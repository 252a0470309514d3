// A report in words and figures, for the terminal and the page alike.

#ifndef KVTIDE_REPLAY_REPORT_TABLE_H_
#define KVTIDE_REPLAY_REPORT_TABLE_H_

#include <string>
#include <vector>

#include "kvtide/v1/verdict.pb.h"

namespace kvtide::replay {

struct TableRow {
  std::string label;
  std::string meaning;
  std::vector<std::string> cells;  // One for each policy.
};

// The report's policies: the candidate first, and ordinary eviction last.
std::vector<std::string> PoliciesInOrder(const v1::Report& report);
std::vector<TableRow> TableRows(const v1::Report& report);

// Such as "SmolLM2, 30 layers, 2048 tokens, of which 256 are decoded singly".
std::string DescribeTrace(const v1::Verdict::Provenance& pins);
// Such as "10% (4.5 MiB)".
std::string DescribeBudget(const v1::Verdict::Provenance& pins);

// The table, the notes and the verdict, with no control character of a user's.
std::string ToText(const v1::Report& report);

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_REPORT_TABLE_H_
