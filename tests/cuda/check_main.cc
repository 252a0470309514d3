// Runs every comparison on the device that KVTIDE_TEST_DEVICE names. Exits with
// 1 if any fails, and with 77 if there is no such device.

#include <iostream>
#include <string>

#include "absl/status/status.h"
#include "kernels/cuda/launch.h"
#include "tests/cuda/comparisons.h"

namespace kvtide::test {
namespace {

absl::Status Codecs(const Rig& rig) {
  absl::Status status;
  for (const int dim : kernels::cuda::kHeadDims) {
    status.Update(CompareMoves(rig, dim));
    status.Update(CompareMoments(rig, dim));
  }
  return status;
}

// With one format alone, the other tiers are empty.
absl::Status EveryFormatAtEveryHeadSize(const Rig& rig) {
  absl::Status status;
  for (const int dim : kernels::cuda::kHeadDims) {
    for (const int queries : {1, 53}) {
      Scene scene = {1, dim, dim, queries, 0};
      status.Update(CompareAttention(rig, scene));
      scene.group = queries == 1 ? 4 : 1;
      scene.windows = queries == 1 ? 7 : 2;
      for (const Format format : kAllFormats) {
        scene.formats = {format};
        status.Update(CompareAttention(rig, scene));
      }
    }
  }
  return status;
}

absl::Status AnyGroupOverMixedPages(const Rig& rig) {
  absl::Status status;
  for (const int group : {1, 2, 3, 5, 7, 16, 33}) {
    for (const int queries : {1, 3, 22}) {
      if (group * queries > 120) continue;
      status.Update(CompareAttention(rig, {.group = group,
                                           .queries = queries,
                                           .windows = 16,
                                           .formats = kAllFormats}));
    }
  }
  return status;
}

absl::Status WindowsCapsAndSinks(const Rig& rig) {
  absl::Status status;
  for (const int queries : {1, 53}) {
    for (const int window : {1, 7, 32, 100}) {
      status.Update(CompareAttention(
          rig, {.group = 2, .queries = queries, .sliding_window = window}));
    }
    status.Update(CompareAttention(rig, {.queries = queries,
                                         .windows = 3,
                                         .soft_cap = 1.5,
                                         .sink_logits = {0, 3, -2, 8}}));
  }
  return status;
}

absl::Status ManySpans(const Rig& rig) {
  absl::Status status = CompareAttention(
      rig, {.group = 2, .windows = 700, .sink_logits = {9, 7}});
  status.Update(CompareAttention(
      rig, {.group = 2, .queries = 9, .windows = 170, .sink_logits = {9, 7}}));
  return status;
}

absl::Status RowsAtAnyAddress(const Rig& rig) {
  return CompareAttention(
      rig, {.formats = {Format::kF16, Format::kBF16, Format::kF32}}, 4);
}

absl::Status EveryPolicy(const Rig& rig) {
  absl::Status status;
  for (const std::string policy :
       {"adaptive", "qevict", "evict", "recent", "fixed"}) {
    status.Update(CompareCaches(rig, {.layers = {{.query_heads = 4,
                                                  .kv_heads = 2,
                                                  .head_dim = 64,
                                                  .rope_frequencies = {1, 0.1}},
                                                 {.query_heads = 1,
                                                  .kv_heads = 1,
                                                  .head_dim = 128,
                                                  .sliding_window = 90}},
                                      .budget = "200KiB",
                                      .policy = policy}));
  }
  return status;
}

constexpr struct {
  const char* name;
  absl::Status (*run)(const Rig& rig);
} kComparisons[] = {
    {"codecs", Codecs},
    {"every format at every head size", EveryFormatAtEveryHeadSize},
    {"any group over mixed pages", AnyGroupOverMixedPages},
    {"sliding windows, caps and sinks", WindowsCapsAndSinks},
    {"many spans", ManySpans},
    {"rows at any address", RowsAtAnyAddress},
    {"a ragged batch", CompareBatch},
    {"every policy", EveryPolicy},
};

}  // namespace
}  // namespace kvtide::test

int main() {
  int exit_status = 0;
  for (const auto& [name, run] : kvtide::test::kComparisons) {
    const kvtide::test::Rig rig(kvtide::test::NewBackend());
    const absl::Status status = run(rig);
    std::cout << rig.pool().kernels() << ", " << name << ": " << status
              << std::endl;
    if (!status.ok()) exit_status = 1;
  }
  return exit_status;
}
