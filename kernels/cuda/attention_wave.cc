#include "kernels/cuda/attention_wave.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

namespace kvtide::kernels::cuda {
namespace {

constexpr int64_t kMostParts = LaunchData::kBytes / 8 / sizeof(Part);

// One sequence of 32,768 tokens and 8 KV heads at a tenth of its size then
// decodes in about two thread blocks for each multiprocessor.
constexpr int64_t kDecodeSpanWindows = 24;
constexpr int64_t kMostDecodeSpans = 128;
// A prompt has its rows to fill the chip, and a span costs as much scratch as
// 64 windows do.
constexpr int64_t kFewestPromptSpanWindows = 16;
constexpr int kPromptBlocksForEachMultiprocessor = 2;

bool IsDecoding(const LayerJob& job) {
  return job.queries.tokens * job.queries.heads <=
         kMostDecodeRows * job.fresh.keys.heads;
}

bool Is16Bit(const LayerJob& job) {
  const DType dtype = job.queries.dtype;
  const auto suits = [&](const Tokens& rows) {
    return rows.dtype == dtype &&
           (reinterpret_cast<intptr_t>(rows.data) | 2 * rows.token_stride |
            2 * rows.head_stride) %
                   16 ==
               0;
  };
  return dtype != DType::kF32 && job.plain_format == HotFormat(dtype) &&
         suits(job.fresh.keys) && suits(job.fresh.values);
}

int ExactPageBytes(const Part& part) {
  return part.spec.window_tokens * (part.spec.key_dim + part.spec.value_dim) *
         ElementBytes(HotDType(part.exact_format));
}

int64_t PickCount(const Part& part) {
  return int64_t{part.fresh.keys.heads} * part.blocks() * part.most_picks;
}

// Without its tokens, its scratch, and what goes with a launch.
Part Describe(const LayerJob& job) {
  const AttentionSpec& spec = *job.spec;
  const auto windows = [&](int64_t tokens) {
    return CeilDiv<int64_t>(std::max<int64_t>(0, tokens - spec.sink_tokens),
                            spec.window_tokens);
  };
  Part part = {
      .spec = spec,
      .queries = job.queries,
      .fresh = job.fresh,
      .output = job.output,
      .group = job.queries.heads / job.fresh.keys.heads,
      .position = static_cast<int>(job.position),
      .opened = static_cast<int>(windows(job.position + job.queries.tokens) -
                                 windows(job.position)),
      .slots = std::ranges::max(job.tables, {}, &TableRef::entries).entries + 1,
      .is_16_bit = Is16Bit(job),
      .exact_format = job.recall.format,
      .most_picks = job.recall.most_windows,
      .most_demand = job.recall.most_demand};
  part.spec.rope = nullptr;
  return part;
}

int SpansOf(const LayerJob& job, const Part& part, int kind,
            int multiprocessors) {
  // Those of the longest table, if it is like the others.
  int64_t slots = part.slots;
  int64_t windows = CeilDiv<int64_t>(
      job.kinds[kind] * slots, std::reduce(job.kinds.begin(), job.kinds.end()));
  // What a sliding layer holds beyond its queries' reach must change no bit.
  if (const int64_t reach = part.spec.reach(); reach > 0) {
    windows = slots =
        2 + (std::min<int64_t>(reach, part.first_position()) + part.tokens) /
                part.spec.window_tokens;
  }
  if (part.decodes()) {
    // Each thread should have only one slot to look at.
    return static_cast<int>(std::min(
        kMostDecodeSpans, std::max(CeilDiv(windows, kDecodeSpanWindows),
                                   CeilDiv<int64_t>(slots, kThreads))));
  }
  return std::clamp(
      kPromptBlocksForEachMultiprocessor * multiprocessors /
          (part.fresh.keys.heads * part.blocks() * Bands(part.spec.value_dim)),
      1, static_cast<int>(CeilDiv(windows, kFewestPromptSpanWindows)));
}

// The thread blocks that a kernel needs for each head of a part.
int BlocksAcross(Kernel kernel, const Part& part) {
  if (kernel == Kernel::kPick) return part.blocks();
  if (kernel == Kernel::kMerge) return CeilDiv(part.rows(), kWarps);
  if (kernel == Kernel::kTally)
    return 1 + CeilDiv(part.slots - 1, kThreads / part.team());
  int spans = 0;
  for (int kind = 0; kind < kKinds; ++kind) {
    if (part.KernelOf(kind) == kernel)
      spans += part.first_span[kind + 1] - part.first_span[kind];
  }
  return spans * Bands(part.spec.value_dim) *
         (kernel == Kernel::kPrompt ? part.blocks()
                                    : CeilDiv(part.rows(), kTileRows));
}

// Parts, on the host and on the device.
struct Launcher {
  void Launch(Kernel kernel) const {
    Grid grid = {0, 0, static_cast<int>(parts.size())};
    for (const Part& part : parts) {
      grid.x = std::max(grid.x, BlocksAcross(kernel, part));
      grid.y = std::max(grid.y, part.fresh.keys.heads);
    }
    if (grid.x > 0)
      queue.Launch({kernel, parts[0].spec.query_dim(), grid, items});
  }

  void AttendSpans() const {
    for (const Kernel kernel :
         {Kernel::kDecode, Kernel::kPrompt, Kernel::kGeneral}) {
      Launch(kernel);
    }
  }

  WorkQueue& queue;
  std::span<const Part> parts;
  const Part* items;
};

}  // namespace

void AttentionWave::Attend(std::span<const LayerJob> jobs,
                           std::unique_lock<std::mutex>& lock) {
  // A grid fits its largest part, so parts that are unlike go apart.
  for (const int dim : kQueryDims) {
    for (const bool decoding : {true, false}) {
      for (const LayerJob& job : jobs) {
        if (job.spec->query_dim() == dim && IsDecoding(job) == decoding)
          Add(job, lock);
      }
      Launch();
    }
  }
}

void AttentionWave::Add(const LayerJob& job,
                        std::unique_lock<std::mutex>& lock) {
  for (Part part = Describe(job); part.first_token < job.queries.tokens;
       part.first_token += part.tokens) {
    Cut(job, part);
    const int64_t bytes = PlaceScratch(job, part, 0);
    // The parts of one job add to the same sums.
    if (part.first_token > 0 || job.recall.reader != nullptr ||
        scratch_used_ + bytes > capacity_bytes_ ||
        std::ssize(parts_) == kMostParts || data_.crowded()) {
      Launch();
    }
    scratch_.Grow(bytes);
    if (!queue_.status().ok()) return;
    if (job.recall.reader != nullptr) {
      AttendReading(job, part, lock);
    } else {
      Place(job, part);
    }
  }
}

std::byte* AttentionWave::Place(const LayerJob& job, Part part) {
  std::byte* room = nullptr;
  scratch_used_ = PlaceScratch(job, part, scratch_used_, &room);
  part.rope = data_.Add(job.spec->rope);
  part.sink_logits = data_.Add(job.sink_logits);
  part.tables = data_.Add(job.tables);
  parts_.push_back(part);
  return room;
}

// Other calls may use the scratch during the reads, so the picks are made
// twice.
void AttentionWave::AttendReading(const LayerJob& job, const Part& part,
                                  std::unique_lock<std::mutex>& lock) {
  std::vector<Pick> picks(PickCount(part));
  const auto on_device = [&] {
    return reinterpret_cast<std::byte*>(parts_.front().picks);
  };
  Place(job, part);
  Launch([&] {
    queue_.Download(std::as_writable_bytes(std::span(picks)), on_device());
    queue_.Wait(queue_.Mark());
    return false;
  });

  lock.unlock();
  std::vector<std::byte> pages;
  std::vector<Pick*> granted;
  for (int i = 0; i < std::ssize(picks); ++i) {
    if (picks[i].slot < 0) continue;
    const auto page = job.recall.reader->Read(
        i / (part.blocks() * part.most_picks), picks[i].position);
    if (!page.has_value()) continue;
    pages.insert(pages.end(), page->begin(), page->end());
    granted.push_back(&picks[i]);
  }
  lock.lock();

  std::byte* const room = Place(job, part);
  for (int64_t i = 0; i < std::ssize(granted); ++i) {
    granted[i]->exact = room + i * ExactPageBytes(part);
  }
  Launch([&] {
    queue_.Upload(room, pages);
    queue_.Upload(on_device(), std::as_bytes(std::span(picks)));
    return true;
  });
}

void AttentionWave::Cut(const LayerJob& job, Part& part) const {
  const int64_t left = job.queries.tokens - part.first_token;
  const int64_t block_tokens = std::max(1, part.block_rows() / part.group);
  const int64_t least_token_bytes =
      job.queries.heads *
      (part.slots * sizeof(WindowLogs) + part.spec.value_dim * sizeof(float));
  // Into equal parts, of whole blocks if they can be.
  for (int64_t parts = CeilDiv(left * least_token_bytes, capacity_bytes_);;
       parts += 1 + parts / 4) {
    int64_t tokens = CeilDiv(left, parts);
    if (tokens > block_tokens)
      tokens = std::min(left, RoundUp(tokens, block_tokens));
    Size(job, static_cast<int>(tokens), part);
    if (tokens == 1 || PlaceScratch(job, part, 0) <= capacity_bytes_) return;
  }
}

void AttentionWave::Size(const LayerJob& job, int tokens, Part& part) const {
  part.tokens = tokens;
  for (int kind = 0; kind < kKinds; ++kind) {
    part.first_span[kind + 1] =
        part.first_span[kind] +
        (job.kinds[kind] == 0
             ? 0
             : SpansOf(job, part, kind, queue_.device().multiprocessors()));
  }
}

int64_t AttentionWave::PlaceScratch(const LayerJob& job, Part& part,
                                    int64_t start, std::byte** room) const {
  const auto place = [&]<typename T>(T*& array, int64_t count) {
    // An array past the end is only being measured.
    array = reinterpret_cast<T*>(scratch_.data() +
                                 std::min(start, scratch_.bytes()));
    start += RoundUp<int64_t>(count * sizeof(T), 128);
  };
  const int64_t heads = part.fresh.keys.heads;
  const int64_t rows = heads * part.rows();
  place(part.outputs, rows * part.spans() * part.spec.value_dim);
  place(part.span_sums, rows * part.spans());
  place(part.row_sums, rows);
  place(part.window_logs, rows * part.slots);
  if (part.most_picks == 0) return start;
  place(part.urges, heads * part.blocks() * part.slots);
  place(part.ranks, heads * part.blocks() * part.slots);
  place(part.picks, PickCount(part));
  if (job.recall.reader == nullptr) return start;
  std::byte* unwanted = nullptr;
  place(room != nullptr ? *room : unwanted,
        PickCount(part) * ExactPageBytes(part));
  return start;
}

void AttentionWave::Launch(absl::FunctionRef<bool()> picked) {
  if (parts_.empty()) return;
  std::vector<Part> recalling;
  for (const Part& part : parts_) {
    if (part.most_picks > 0) recalling.emplace_back(part).picked = true;
  }
  const Launcher all = {queue_, parts_, data_.Add<Part>(parts_)};
  const Launcher again = {queue_, recalling, data_.Add<Part>(recalling)};
  data_.Send();
  all.AttendSpans();
  again.Launch(Kernel::kPick);
  if (picked()) {
    again.AttendSpans();
    all.Launch(Kernel::kMerge);
    all.Launch(Kernel::kTally);
  }
  parts_.clear();
  scratch_used_ = 0;
}

}  // namespace kvtide::kernels::cuda
