#include "kernels/cuda/attention_wave.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cuda/device_table.h"

namespace kvtide::kernels::cuda {
namespace {

constexpr int64_t kMostBlocks = 2048;
static_assert(kMostBlocks * (sizeof(QueryBlock) + sizeof(JobPart)) <
              LaunchData::kBytes / 4);

// One sequence of 32,768 tokens and 8 KV heads decodes in 512 thread blocks,
// which is a few for each multiprocessor. A chunk has its rows to fill them.
constexpr int kDecodeSpanWindows = 16;
constexpr int kMostDecodeSpans = 128;
constexpr int kChunkSpanWindows = 64;
constexpr int kMostChunkSpans = 16;

// With fewer rows than this, the decode kernel is given each token apart.
constexpr int kFewestChunkRows = 8;

}  // namespace

QueryBlock AttentionWave::BlockAt(const HeadJob& job,
                                  int64_t first_token) const {
  const int group = job.queries.heads;
  const int64_t row_bytes = job.windows->size() * sizeof(WindowSums) +
                            kMostChunkSpans * (dim_ + 4) * sizeof(float);
  int64_t tokens = std::min(job.TokensInPage(first_token),
                            kScratchBytes / (row_bytes * group));
  if (tokens * group < kFewestChunkRows) tokens = 1;
  const auto [first_window, windows] = job.Visible(first_token, tokens);
  return {.first_token = first_token,
          .tokens = static_cast<int>(tokens),
          .rows = static_cast<int>(tokens) * group,
          .first_window = first_window,
          .windows = windows,
          .spans = tokens == 1 ? std::min(kMostDecodeSpans,
                                          CeilDiv(windows, kDecodeSpanWindows))
                               : std::min(kMostChunkSpans,
                                          CeilDiv(windows, kChunkSpanWindows))};
}

int64_t AttentionWave::PlaceScratch(QueryBlock& block, int64_t start) const {
  const auto place = [&]<typename T>(T*& array, int64_t count_for_each_row) {
    // An array past the end is only being measured.
    array = reinterpret_cast<T*>(scratch_.data() +
                                 std::min(start, scratch_.bytes()));
    start += RoundUp<int64_t>(block.rows * count_for_each_row * sizeof(T), 16);
  };
  place(block.outputs, int64_t{block.spans} * dim_);
  place(block.span_sums, block.spans);
  place(block.row_sums, 1);
  place(block.window_sums, block.windows);
  return start;
}

bool AttentionWave::Fits(int64_t scratch_bytes, int64_t blocks) const {
  return scratch_used_ + scratch_bytes <= kScratchBytes &&
         std::ssize(blocks_) + blocks <= kMostBlocks;
}

const Job* AttentionWave::Describe(const HeadJob& job) {
  const auto& head = static_cast<const DeviceHead&>(*job.report);
  std::vector<WindowView> passing(job.windows->size() - head.lasting);
  job.windows->View(head.lasting, passing);
  Job described = {
      .spec = *job.spec,
      .rope = data_.Add(job.spec->rope),
      .queries = job.queries,
      .fresh = job.fresh,
      .output = job.output,
      .sink_logits = data_.Add(job.sink_logits),
      .position = job.position,
      .lasting = head.lasting,
      .lasting_windows = head.device_windows,
      .other_windows = data_.Add(std::span<const WindowView>(passing)),
      .masses = head.device_masses,
      .totals = head.device_totals};
  described.spec.rope = nullptr;
  return data_.Add(std::span<const Job>(&described, 1));
}

void AttentionWave::Add(const HeadJob& job) {
  std::vector<QueryBlock> blocks;
  int64_t bytes = 0;
  for (int64_t token = 0; token < job.queries.tokens;
       token += blocks.back().tokens) {
    bytes = PlaceScratch(blocks.emplace_back(BlockAt(job, token)), bytes);
  }
  if (!Fits(bytes, std::ssize(blocks)) || data_.crowded()) Launch();
  const Job* described = nullptr;
  for (QueryBlock& block : blocks) {
    const int64_t needed = PlaceScratch(block, 0);
    if (!Fits(needed, 1)) {
      Launch();
      scratch_.Grow(needed);
      described = nullptr;
    }
    if (!queue_.status().ok()) return;
    if (described == nullptr) described = Describe(job);
    block.job = described;
    scratch_used_ = PlaceScratch(block, scratch_used_);
    blocks_.push_back(block);
  }
}

void AttentionWave::Launch() {
  if (blocks_.empty()) return;
  const QueryBlock* items = data_.Add(std::span<const QueryBlock>(blocks_));
  const auto count = static_cast<int>(blocks_.size());
  KernelLaunch decode = {Kernel::kDecode, dim_, {0, 0, count}, items};
  KernelLaunch chunk = {Kernel::kChunk, dim_, {0, 0, count}, items};
  std::vector<JobPart> parts;
  for (int b = 0; b < count; ++b) {
    const QueryBlock& block = blocks_[b];
    const bool single = block.tokens == 1;
    Grid& grid = (single ? decode : chunk).grid;
    grid.x = std::max(grid.x,
                      CeilDiv(block.rows, single ? kDecodeRows : kChunkRows));
    grid.y = std::max(grid.y, block.spans);
    if (b == 0 || block.job != blocks_[b - 1].job) parts.push_back({items + b});
    ++parts.back().count;
  }
  const KernelLaunch merge = {Kernel::kMerge,
                              dim_,
                              {static_cast<int>(parts.size())},
                              data_.Add(std::span<const JobPart>(parts))};
  data_.Send();
  for (const KernelLaunch& launch : {decode, chunk, merge}) {
    if (launch.grid.x > 0) queue_.Launch(launch);
  }
  blocks_.clear();
  scratch_used_ = 0;
}

}  // namespace kvtide::kernels::cuda
