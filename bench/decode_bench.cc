// Times the steps of several KV caches in turn, and prints every time as
// JSON for decode_bench.py. Each step starts with cold processor caches.

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "bench/cache_contender.h"
#include "bench/contender.h"
#include "cachemgr/internal/backends.h"

namespace kvtide::bench {
namespace {

// Both sides round queries to 8 bits for their narrow formats.
constexpr double kMostError = 0.02;
// The peer is slow and has no routing to amortise, so it takes fewer turns.
constexpr int kPeerStride = 16;

struct Options {
  Shape shape;
  std::string kernels;
  std::string trace;
  int steps = 160;
  int chunk = 1;
  std::vector<std::string> names;
};

struct Entrant {
  std::unique_ptr<Contender> contender;
  nlohmann::json& record;
};

MadeContender MakeNamed(const Options& options, const Workload& workload,
                        absl::string_view name) {
  for (const std::string peer : {"ggml", "ik"}) {
    if (absl::ConsumePrefix(&name, peer + "-")) {
      return LoadPeer(peer, std::string(name), workload);
    }
  }
  const PoolOptions pool = {
      .threads = absl::ConsumeSuffix(&name, "-x2") ? 2 : 1,
      .kernels = options.kernels};
  CacheOptions cache = {.budget = "1TiB"};
  if (absl::ConsumeSuffix(&name, "-backed")) {
    cache.backing = std::filesystem::current_path();
  }
  if (name == "adaptive") {
    cache.budget = "10%";
  } else if (name != "hot") {
    cache.policy = "fixed";
    cache.kv_types = std::string(name);
  }
  return CacheContender::Create(workload, cache, pool);
}

// Reads several parts side by side, which is faster than one long stream.
#if defined(__x86_64__)
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
uint64_t
ReadAll(std::span<const uint64_t> words) {
  const size_t part = words.size() / 4;
  uint64_t sum = 0;
  for (size_t i = 0; i < part; ++i) {
    sum +=
        words[i] + words[part + i] + words[2 * part + i] + words[3 * part + i];
  }
  return sum;
}

// Memory whose reading pushes all else out of the processor's caches.
class Sweep {
 public:
  explicit Sweep(int64_t bytes) : words_(bytes / sizeof(uint64_t), 1) {}
  double Read() {
    return Seconds([&] { sum_ = ReadAll(words_); });
  }
  double ReadOnTwoThreads() {
    const std::span<const uint64_t> words = words_;
    return Seconds([&] {
      const std::jthread other(
          [&] { other_sum_ = ReadAll(words.last(words.size() / 2)); });
      sum_ = ReadAll(words.first(words.size() / 2));
    });
  }

 private:
  std::vector<uint64_t> words_;
  volatile uint64_t sum_ = 0;
  volatile uint64_t other_sum_ = 0;
};

absl::StatusOr<Entrant> Enter(const Options& options, const Workload& workload,
                              const std::string& name, nlohmann::json& record,
                              const Step& step) {
  KVTIDE_ASSIGN_OR_RETURN(auto contender, MakeNamed(options, workload, name));
  KVTIDE_ASSIGN_OR_RETURN(const double error,
                          StepError(*contender, workload.shape(), step));
  if (!(error < kMostError)) {
    return absl::InternalError(absl::StrCat(name, " is off by ", error));
  }
  record["error"] = error;
  for (int l = 1; l < workload.shape().layers; ++l) {
    KVTIDE_RETURN_IF_ERROR(contender->Attend(l, step));
  }
  return Entrant{std::move(contender), record};
}

absl::Status TimeStep(const Entrant& entrant, int layers, const Step& step) {
  Contender& contender = *entrant.contender;
  const auto managing = contender.managing_seconds();
  absl::Status status;
  entrant.record["seconds"].push_back(Seconds([&] {
    for (int l = 0; l < layers; ++l) status.Update(contender.Attend(l, step));
  }));
  if (managing.has_value()) {
    entrant.record["managing_seconds"].push_back(*contender.managing_seconds() -
                                                 *managing);
  }
  return status;
}

absl::Status Run(const Options& options) {
  KVTIDE_ASSIGN_OR_RETURN(
      const auto workload,
      options.trace.empty()
          ? GaussianWorkload(options.shape)
          : RecordedWorkload(options.trace, options.shape.tokens));
  const Shape& shape = workload->shape();
  KVTIDE_ASSIGN_OR_RETURN(const auto* isa,
                          internal::ChooseIsa(options.kernels));
  nlohmann::json records;
  std::vector<float> output(options.chunk * shape.query_heads * shape.head_dim);
  const bool decodes = options.chunk == 1;
  const auto step_at = [&](int index) {
    Step step =
        workload->At(0, shape.tokens + (decodes ? index : 0), options.chunk);
    step.output = output.data();
    return step;
  };
  std::vector<Entrant> entrants;
  for (const std::string& name : options.names) {
    KVTIDE_ASSIGN_OR_RETURN(Entrant entrant, Enter(options, *workload, name,
                                                   records[name], step_at(0)));
    entrants.push_back(std::move(entrant));
  }
  Sweep dense(shape.tokens * shape.kv_heads * shape.head_dim *
              (shape.latent_dim > 0 ? 2 : 4));
  Sweep evictor(std::clamp<int64_t>(3 * sysconf(_SC_LEVEL3_CACHE_SIZE),
                                    96 << 20, 192 << 20));
  for (int i = 0; i < options.steps; ++i) {
    for (const Entrant& entrant : entrants) {
      if (decodes && !entrant.contender->appends() && i % kPeerStride != 0)
        continue;
      evictor.Read();
      KVTIDE_RETURN_IF_ERROR(TimeStep(entrant, shape.layers, step_at(i + 1)));
    }
    if (decodes && i % kPeerStride != 0) continue;
    evictor.Read();
    records["read"]["seconds"].push_back(dense.Read());
    evictor.Read();
    records["read-x2"]["seconds"].push_back(dense.ReadOnTwoThreads());
  }
  std::cout << nlohmann::json{{"kernels", isa->name}, {"contenders", records}}
            << "\n";
  return absl::OkStatus();
}

}  // namespace
}  // namespace kvtide::bench

int main(int argc, char** argv) try {
  kvtide::bench::Options options;
  CLI::App app("Times one layer's steps.");
  app.add_option("names", options.names,
                 "hot, adaptive or a format, then -backed, then -x2 for two "
                 "threads; ggml-TYPE; or ik-TYPE")
      ->required();
  app.add_option("--trace", options.trace, "Else the numbers are Gaussian")
      ->excludes(app.add_option("--layers", options.shape.layers),
                 app.add_option("--query-heads", options.shape.query_heads),
                 app.add_option("--kv-heads", options.shape.kv_heads),
                 app.add_option("--head-dim", options.shape.head_dim),
                 app.add_option("--latent-dim", options.shape.latent_dim,
                                "So much of the head is a latent"));
  app.add_option("--tokens", options.shape.tokens);
  const CLI::Range within(int64_t{1},
                          kvtide::bench::Workload::kMostStepTokens - 1);
  app.add_option("--steps", options.steps)->check(within);
  app.add_option("--chunk", options.chunk, "The tokens of a step")
      ->check(within);
  app.add_option("--kernels", options.kernels);
  CLI11_PARSE(app, argc, argv);
  const absl::Status status = kvtide::bench::Run(options);
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
