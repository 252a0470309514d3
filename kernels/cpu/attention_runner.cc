#include "kernels/cpu/attention_runner.h"

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace kvtide::kernels {
namespace {

constexpr int64_t kWaveFloats = int64_t{2 << 20} / sizeof(float);

}  // namespace

void AttentionRunner::Run(std::span<const HeadJob> jobs) {
  for (const HeadJob& job : jobs) {
    const int reported = job.windows->size() - QueryBlock::Tallied(job);
    *job.report = {std::vector<WindowMass>(reported),
                   std::vector(reported, kUnseen)};
    for (int64_t token = 0; token < job.queries.tokens;) {
      const QueryBlock block(job, token);
      if (wave_floats_ + block.scratch_floats() > kWaveFloats) RunWave();
      wave_floats_ += block.scratch_floats();
      wave_.push_back(block);
      token += block.tokens();
    }
  }
  RunWave();
}

void AttentionRunner::RunWave() {
  // A power of two, so that the buffer is not replaced at every slight growth.
  int64_t capacity = 1;
  while (capacity < wave_floats_) capacity *= 2;
  wave_scratch_.Rewind();
  auto* scratch = wave_scratch_.Take<float>(capacity);

  std::vector<std::pair<size_t, int>> tasks;  // A block, and a span of it.
  std::vector<std::atomic<int>> unfinished(wave_.size());
  int64_t operations = 0;
  for (size_t b = 0; b < wave_.size(); ++b) {
    QueryBlock& block = wave_[b];
    block.Bind(scratch);
    scratch += block.scratch_floats();
    operations += block.operations();
    unfinished[b] = block.spans();
    for (int span = 0; span < block.spans(); ++span)
      tasks.emplace_back(b, span);
  }
  threads_.ParallelFor(std::ssize(tasks), operations,
                       [&](int64_t i, int thread) {
                         const auto [b, span] = tasks[i];
                         Workspace& workspace = thread_scratch_[thread];
                         workspace.Rewind();
                         wave_[b].AttendSpan(span, isa_, workspace);
                         if (--unfinished[b] > 0) return;
                         wave_[b].Merge(isa_, workspace);
                         if (wave_[b].whole()) wave_[b].AddToReport();
                       });
  // Blocks that share a report add to it in order.
  for (const QueryBlock& block : wave_) {
    if (!block.whole()) block.AddToReport();
  }
  wave_.clear();
  wave_floats_ = 0;
}

int64_t AttentionRunner::scratch_bytes() const {
  int64_t bytes = wave_scratch_.bytes() +
                  static_cast<int64_t>(wave_.capacity() * sizeof(QueryBlock));
  for (const Workspace& workspace : thread_scratch_) bytes += workspace.bytes();
  return bytes;
}

}  // namespace kvtide::kernels
