// Runs every comparison on the device that KVTIDE_TEST_DEVICE names. Exits with
// 1 if any fails, and with 77 if there is no such device.

#include <filesystem>
#include <iostream>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/launch.h"
#include "tests/cuda/comparisons.h"

namespace kvtide::test {
namespace {

using kernels::cuda::IsWide;

absl::Status Codecs(const Rig& rig) {
  absl::Status status;
  for (const int dim : kernels::cuda::kHeadDims) {
    status.Update(CompareMoves(rig, dim));
    status.Update(CompareMoments(rig, dim));
  }
  return status;
}

const std::vector<Format> kTides = {Format::kTide8, Format::kTide4,
                                    Format::kTide2};

// With one format alone, the other tiers are empty.
absl::Status EveryFormatAtEveryHeadSize(const Rig& rig) {
  absl::Status status;
  for (const int dim : kernels::cuda::kHeadDims) {
    for (const int queries : {1, IsWide(dim) ? 18 : 53}) {
      Scene scene = {1, dim, dim, queries, 0};
      status.Update(CompareAttention(rig, scene));
      scene.group = queries == 1 ? 4 : 1;
      scene.windows = queries == 1 ? 7 : 2;
      for (const Format format : kAllFormats) {
        scene.formats = {format};
        scene.hot = IsHot(format) ? format : Format::kBF16;
        status.Update(CompareAttention(rig, scene));
      }
    }
  }
  return status;
}

// Several blocks of rows, the last of them partly filled.
absl::Status APromptOverEveryRung(const Rig& rig) {
  absl::Status status;
  for (const int dim : {64, 256}) {
    status.Update(CompareAttention(rig, {.group = 3,
                                         .key_dim = dim,
                                         .value_dim = dim,
                                         .queries = dim == 64 ? 130 : 50,
                                         .windows = 11,
                                         .formats = kTides,
                                         .hot = Format::kF16}));
  }
  return status;
}

absl::Status NumbersFarOutsideF16(const Rig& rig) {
  absl::Status status;
  for (const int queries : {1, 9}) {
    for (const float size : {0x1p-30F, 0x1p30F}) {
      status.Update(CompareAttention(rig, {.queries = queries,
                                           .formats = kTides,
                                           .hot = Format::kBF16,
                                           .key_size = size,
                                           .value_size = size}));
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
      status.Update(CompareAttention(rig, {.group = 2,
                                           .queries = queries,
                                           .formats = kTides,
                                           .sliding_window = window,
                                           .hot = Format::kF16}));
    }
    status.Update(CompareAttention(rig, {.queries = queries,
                                         .windows = 3,
                                         .soft_cap = 1.5,
                                         .sink_logits = {0, 3, -2, 8}}));
    status.Update(CompareAttention(rig, {.queries = queries,
                                         .windows = 3,
                                         .formats = kTides,
                                         .soft_cap = 1.5,
                                         .hot = Format::kBF16}));
  }
  return status;
}

absl::Status Chunks(const Rig& rig) {
  absl::Status status;
  for (const int queries : {1, 53}) {
    // The queries begin at 303: a chunk ends before, at and among them.
    for (const int chunk : {7, 101, 160, 320}) {
      status.Update(CompareAttention(rig, {.group = 2,
                                           .queries = queries,
                                           .formats = kTides,
                                           .hot = Format::kF16,
                                           .attention_chunk = chunk}));
    }
  }
  return status;
}

absl::Status Latents(const Rig& rig) {
  Scene scene = {.key_dim = 64, .value_dim = 512, .latent = true};
  absl::Status status;
  for (const Format format : {Format::kF16, Format::kBF16, Format::kF32}) {
    scene.windows = 2;
    scene.formats = {format};
    scene.hot = format;
    status.Update(CompareAttention(rig, scene));
  }
  // Each of the two pages in each basis, for several tiles of rows.
  scene.queries = 9;
  scene.windows = 5;
  scene.formats = {Format::kTide4, Format::kInt2};
  status.Update(CompareAttention(rig, scene));
  // The two pages are far apart in size.
  scene.group = 20;
  scene.queries = 1;
  scene.windows = 9;
  scene.formats = kTides;
  scene.hot = Format::kBF16;
  scene.key_size = 64;
  scene.value_size = 0x1p-3F;
  status.Update(CompareAttention(rig, scene));
  return status;
}

absl::Status ManySpans(const Rig& rig) {
  absl::Status status = CompareAttention(
      rig,
      {.group = 2, .windows = 700, .sink_logits = {9, 7}, .hot = Format::kF16});
  status.Update(CompareAttention(
      rig, {.group = 2, .queries = 9, .windows = 170, .sink_logits = {9, 7}}));
  status.Update(CompareAttention(
      rig,
      {.queries = 9, .windows = 170, .formats = kTides, .hot = Format::kF16}));
  return status;
}

absl::Status RowsAtAnyAddress(const Rig& rig) {
  return CompareAttention(rig, {.hot = Format::kF16}, 2);
}

absl::Status EveryPolicy(const Rig& rig) {
  CacheOptions options = {.layers = {{.query_heads = 4,
                                      .kv_heads = 2,
                                      .head_dim = 64,
                                      .rope_frequencies = {1, 0.1}},
                                     {.query_heads = 1,
                                      .kv_heads = 1,
                                      .head_dim = 128,
                                      .sliding_window = 90}},
                          .budget = "200KiB"};
  absl::Status status = CompareCaches(rig, options, DType::kF32);
  for (const char* policy :
       {"adaptive", "qevict", "evict", "recent", "fixed"}) {
    options.policy = policy;
    status.Update(CompareCaches(rig, options, DType::kF16));
  }
  return status;
}

absl::Status LayersOfEveryKind(const Rig& rig) {
  const LayerOptions latent = {.query_heads = 2,
                               .kv_heads = 1,
                               .head_dim = 64,
                               .value_dim = 512,
                               .latent = true};
  const LayerOptions chunked = {
      .query_heads = 2, .kv_heads = 1, .head_dim = 64, .attention_chunk = 140};
  CacheOptions options = {.layers = {latent, chunked, latent},
                          .budget = "460KiB"};
  options.layers[2].shares_layer = 0;
  return CompareCaches(rig, options, DType::kF16);
}

absl::Status Recall(const Rig& rig) {
  absl::Status status = CompareRecall(rig, kMemoryBacking);
  status.Update(CompareRecall(rig, std::filesystem::temp_directory_path()));
  return status;
}

// The longer takes several launches.
absl::Status TableEdits(const Rig& rig) {
  absl::Status status = CompareTableEdits(rig, 5);
  status.Update(CompareTableEdits(rig, 5000));
  return status;
}

constexpr struct {
  const char* name;
  absl::Status (*run)(const Rig& rig);
} kComparisons[] = {
    {"codecs", Codecs},
    {"every format at every head size", EveryFormatAtEveryHeadSize},
    {"a prompt over every rung", APromptOverEveryRung},
    {"numbers far outside f16", NumbersFarOutsideF16},
    {"any group over mixed pages", AnyGroupOverMixedPages},
    {"sliding windows, caps and sinks", WindowsCapsAndSinks},
    {"chunks", Chunks},
    {"latents", Latents},
    {"many spans", ManySpans},
    {"rows at any address", RowsAtAnyAddress},
    {"a ragged batch", CompareBatch},
    {"every policy", EveryPolicy},
    {"layers of every kind", LayersOfEveryKind},
    {"recall", Recall},
    {"edits of a table", TableEdits},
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
