#include "bench/contender.h"

#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace kvtide::bench {
namespace {

void AppendExact(const KeptRows& rows, const float* query, const Shape& shape,
                 std::vector<double>& outputs) {
  const int dim = shape.head_dim;
  std::vector<double> logits;
  for (size_t at = 0; at < rows.keys.size(); at += dim) {
    logits.push_back(
        std::inner_product(query, query + dim, &rows.keys[at], 0.0) /
        std::sqrt(dim));
  }
  const double max = std::ranges::max(logits);
  std::vector<double> output(shape.output_dim());
  double total = 0;
  for (size_t t = 0; t < logits.size(); ++t) {
    const double weight = std::exp(logits[t] - max);
    total += weight;
    for (int c = 0; c < shape.output_dim(); ++c)
      output[c] += weight * rows.values[t * dim + c];
  }
  for (const double sum : output) outputs.push_back(sum / total);
}

}  // namespace

MadeContender LoadPeer(const std::string& peer, const std::string& type,
                       const Workload& workload) {
  void* library =
      dlopen(absl::StrCat("libkvtide_", peer, "_peer.so").c_str(), RTLD_NOW);
  if (library == nullptr) return absl::NotFoundError(dlerror());
  auto* make = reinterpret_cast<MakePeer*>(dlsym(library, "kvtide_make_peer"));
  const bool suits = workload.shape().head_dim % 32 == 0;
  if (Contender* made = suits ? make(type.c_str(), workload) : nullptr) {
    return std::unique_ptr<Contender>(made);
  }
  return absl::InvalidArgumentError(
      absl::StrCat(peer, " has no type ", type, " for this head size"));
}

absl::StatusOr<double> StepError(Contender& contender, const Shape& shape,
                                 const Step& step) {
  const int dim = shape.head_dim;
  const int group = shape.query_heads / shape.kv_heads;
  const int64_t last = (step.tokens - 1) * shape.query_heads;
  std::vector<double> exact;
  for (int h = 0; h < shape.kv_heads; ++h) {
    KeptRows rows = contender.Rows(h);
    for (int64_t t = 0; t < step.tokens && contender.appends(); ++t) {
      const int64_t row = (t * shape.kv_heads + h) * dim;
      std::copy_n(step.keys + row, dim, std::back_inserter(rows.keys));
      std::copy_n(step.values + row, dim, std::back_inserter(rows.values));
    }
    for (int q = h * group; q < (h + 1) * group; ++q) {
      AppendExact(rows, step.queries + (last + q) * dim, shape, exact);
    }
  }
  // Or another contender's output could pass for this one's.
  float* const output = step.output + last * shape.output_dim();
  std::fill_n(output, exact.size(), 0.0F);
  KVTIDE_RETURN_IF_ERROR(contender.Attend(0, step));
  double error = 0;
  double energy = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    error += std::pow(output[i] - exact[i], 2);
    energy += exact[i] * exact[i];
  }
  return std::sqrt(error / energy);
}

}  // namespace kvtide::bench
