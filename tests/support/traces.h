// Safetensors files, built in memory.

#ifndef KVTIDE_TESTS_SUPPORT_TRACES_H_
#define KVTIDE_TESTS_SUPPORT_TRACES_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "replay/trace.h"
#include "tests/support/rows.h"

namespace kvtide::test {

// A header's length, the header, and `data`.
std::string Container(const std::string& header, const std::string& data = "");

class TraceFile {
 public:
  // Adds Gaussian queries, keys and values.
  void AddLayer(int number, int64_t tokens, const LayerOptions& shape,
                Random& random);

  // The trace refers to this object, and holds until the next call. Its tensors
  // lie at odd addresses.
  absl::StatusOr<replay::Trace> Read();

  std::map<std::string, Rows> tensors;
  std::map<std::string, std::string> metadata;

 private:
  std::string bytes_;
};

}  // namespace kvtide::test

#endif  // KVTIDE_TESTS_SUPPORT_TRACES_H_
