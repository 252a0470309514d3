#include "tests/support/traces.h"

#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "replay/io/json.h"
#include "replay/io/safetensors.h"

namespace kvtide::test {

std::string Container(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) +
         header + data;
}

void TraceFile::AddLayer(int number, int64_t tokens, const LayerOptions& shape,
                         Random& random) {
  const auto add = [&](const char* part, int heads, int dim) {
    tensors.emplace(absl::StrCat("layers.", number, ".", part),
                    Rows::Gaussian(tokens, heads, dim, random));
  };
  add("q", shape.query_heads, shape.query_dim());
  add("k", shape.kv_heads, shape.head_dim);
  add("v", shape.kv_heads,
      shape.value_dim > 0 ? shape.value_dim : shape.head_dim);
}

absl::StatusOr<replay::Trace> TraceFile::Read() {
  replay::Json header = {{"__metadata__", metadata}};
  std::string data;
  for (const auto& [name, rows] : tensors) {
    const size_t start = data.size();
    data.append(reinterpret_cast<const char*>(rows.data.data()),
                rows.data.size() * sizeof(float));
    header[name] = {{"dtype", "F32"},
                    {"shape", {rows.tokens, rows.heads, rows.dim}},
                    {"data_offsets", {start, data.size()}}};
  }
  std::string text = header.dump();
  text.resize(text.size() | 1, ' ');
  bytes_ = Container(text, data);
  KVTIDE_ASSIGN_OR_RETURN(const auto file, replay::ParseSafetensors(bytes_));
  return replay::ReadTrace(file);
}

}  // namespace kvtide::test
