// What the host tells the kernels. All of it is plain data, and every pointer
// is to memory that the device can reach.

#ifndef KVTIDE_KERNELS_CUDA_LAUNCH_H_
#define KVTIDE_KERNELS_CUDA_LAUNCH_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/attention.h"
#include "kernels/device_table.h"
#include "kernels/page.h"
#include "kernels/tokens.h"

namespace kvtide::kernels::cuda {

inline constexpr int kHeadDims[] = {64, 96, 128, 256, 512};

// Attention is compiled for each size of query: those, and that of a latent of
// 512 with keys of 64.
inline constexpr int kLatentQueryDim = 576;
inline constexpr int kQueryDims[] = {64, 96, 128, 256, 512, kLatentQueryDim};
constexpr bool IsLatent(int dim) { return dim == kLatentQueryDim; }
constexpr int KeyDim(int dim) { return IsLatent(dim) ? 64 : dim; }
constexpr int ValueDim(int dim) { return IsLatent(dim) ? 512 : dim; }
constexpr int PageDim(Role role, int dim) {
  return role == Role::kKeys ? KeyDim(dim) : ValueDim(dim);
}
// The prompt kernel's queries would not fit its shared memory, so the decode
// kernel takes prompts too.
constexpr bool IsWide(int dim) { return dim > 256; }

inline constexpr int kLanes = 32;
inline constexpr int kWarps = 4;  // Of every kernel's blocks but the prompt's.
inline constexpr int kThreads = kLanes * kWarps;
inline constexpr int kPromptWarps = 8;

// A *row* is one query head of one token. A tensor core takes this many.
inline constexpr int kTileRows = 16;
// With no more rows than this, warps do better to share out the windows.
inline constexpr int kMostDecodeRows = 2 * kTileRows;
// A thread block takes at most this many of the values' channels, so that its
// outputs fit its registers. A wider head is attended in several *bands*.
inline constexpr int kBandChannels = 128;
constexpr int Bands(int dim) { return CeilDiv(dim, kBandChannels); }
// The queries of so many tiles for each warp fit its shared memory.
constexpr int PromptTiles(int dim) { return dim <= 128 ? 2 : 1; }
constexpr int PromptRows(int dim) {
  return kPromptWarps * PromptTiles(dim) * kTileRows;
}

// Each kernel takes an array of items.
enum class Kernel : uint8_t {
  // These take a Part, which z in the grid chooses; y is the KV head.
  kDecode,   // x is a span, a band and a block of rows.
  kPrompt,   // Likewise.
  kGeneral,  // Likewise.
  kPick,     // x is a block of rows.
  kMerge,    // x is kWarps rows.
  kTally,    // x is some windows.
  // These have one thread block for each item.
  kEdit,       // Edit
  kCollect,    // Collection
  kTranscode,  // PageMove
  kMeasure,    // PageMoment
  kCopy,       // BlockCopy
};
inline constexpr int kKernels = 11;

struct Grid {
  int x = 1;
  int y = 1;
  int z = 1;
};

struct KernelLaunch {
  Kernel kernel;
  int dim;
  Grid grid;
  const void* items;
};

struct KernelCode {
  void (*function)(const void* items);
  int shared_bytes;
  int threads = kThreads;
};

// `dim` is one of kHeadDims for a kernel that takes pages, and otherwise one of
// kQueryDims. The function is null if there is no such kernel.
KernelCode FindKernel(Kernel kernel, int dim);

struct RopeTable {
  const float* frequencies = nullptr;
  int pairs = 0;
};

// A page, with what its codec must know.
struct ShapedPage {
  Page page;
  Role role = Role::kKeys;
  int tokens = 0;
  int64_t position = 0;
  RopeTable rope;
};

struct PageMove {
  ShapedPage from;
  Page to;
};

// The variance of a page of keys, or the mean square of one of values.
struct PageMoment {
  ShapedPage of;
  float* result = nullptr;
};

// A TableEdit.
struct Edit {
  TableRef before;
  bool is_new = false;
  int first_segment = 0;
  int segment_count = 0;
  int changed_count = 0;
  int erased_count = 0;  // Among the changed.
  int added_count = 0;
  TableEntry* const* segments = nullptr;
  const TableEntry* changed = nullptr;
  const TableEntry* added = nullptr;
};

struct CollectedRoot {
  HeadTotals totals;
  std::array<uint32_t, kInputs> magnitudes{};
};

struct Collection {
  TableRef table;
  CollectedRoot* root = nullptr;
  Drawn* drawn = nullptr;  // [entries]
};

// The kernels take logits in base 2. A *weight* is 2^(logit - reference).

// What one span gives one row.
struct SpanSums {
  float reference;
  float sum;     // Of weights.
  float lookup;  // The sum of their squares, over the windows of a look-up.
};

struct RowSums {
  float log_total;  // Of 2^logit.
  float lookup;
  float energy;  // The squared norm of the query's part that meets keys.
  float latent_energy;
};

// For one row and window: the logs of the sum of 2^logit, and of their norm.
struct alignas(8) WindowLogs {
  float sum;
  float norm;
};

// A window that a block of rows recalls.
struct Pick {
  int slot = -1;  // -1 for none.
  int32_t position = 0;
  const std::byte* exact = nullptr;
};

// Some of the tokens of a LayerJob. The windows of each kind are dealt out in
// turn to *spans*, which are attended apart and then merged. The deal begins at
// the last slot, so old windows that no query sees change no bit.
struct Part {
  constexpr int rows() const { return tokens * group; }  // Token-major.
  constexpr bool decodes() const { return rows() <= kMostDecodeRows; }
  // The rows of a block recall the same windows.
  constexpr int block_rows() const { return PromptRows(spec.query_dim()); }
  constexpr int blocks() const { return CeilDiv(rows(), block_rows()); }
  constexpr int spans() const { return first_span[kKinds]; }
  constexpr int first_position() const { return position + first_token; }

  // The kernel that attends the windows of a kind.
  constexpr Kernel KernelOf(int kind) const {
    if (kind != kCodedKind && !(kind == kPlainKind && is_16_bit))
      return Kernel::kGeneral;
    return decodes() || IsWide(spec.query_dim()) ? Kernel::kDecode
                                                 : Kernel::kPrompt;
  }
  // The threads that tally one window.
  constexpr int team() const { return decodes() ? 1 : kLanes; }

  AttentionSpec spec;  // Without its rope.
  RopeTable rope;
  Tokens queries;
  KeyValues fresh;
  MutableTokens output;
  const float* sink_logits = nullptr;
  const TableRef* tables = nullptr;
  int group = 0;
  int position = 0;  // The job's.
  int opened = 0;    // The windows that the job begins.
  int first_token = 0;
  int tokens = 0;
  // The slots of the longest table, and one for the job's tokens that continue
  // a window.
  int slots = 0;
  std::array<int, kKinds + 1> first_span{};
  // Whether the queries and all plain pages have one 16-bit type, and their
  // rows are aligned to 16 bytes.
  bool is_16_bit = false;

  Format exact_format = Format::kF16;
  bool picked = false;  // The picks are made, and are to be attended.
  int most_picks = 0;
  int most_demand = 0;

  // Scratch. Each has the KV head as a first axis.
  float* outputs = nullptr;           // [spans, rows, dim], not normalised.
  SpanSums* span_sums = nullptr;      // [spans, rows]
  RowSums* row_sums = nullptr;        // [rows]
  WindowLogs* window_logs = nullptr;  // [slots, rows]
  float* urges = nullptr;             // [blocks, slots]
  uint8_t* ranks = nullptr;           // [blocks, slots], as places in `picks`.
  Pick* picks = nullptr;              // [blocks, most_picks]
};

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_LAUNCH_H_
