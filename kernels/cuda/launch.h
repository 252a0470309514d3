// What the host tells the kernels. All of it is plain data, and every pointer
// is to device memory.

#ifndef KVTIDE_KERNELS_CUDA_LAUNCH_H_
#define KVTIDE_KERNELS_CUDA_LAUNCH_H_

#include <cstdint>

#include "kernels/attention.h"
#include "kernels/page.h"
#include "kernels/tokens.h"

namespace kvtide::kernels::cuda {

inline constexpr int kHeadDims[] = {64, 128, 256};

inline constexpr int kLanes = 32;
inline constexpr int kWarps = 4;
inline constexpr int kThreads = kLanes * kWarps;  // Of every kernel's blocks.

// A *row* is one query head of one token. A thread block takes this many.
inline constexpr int kDecodeRows = 4;
inline constexpr int kChunkRows = 32;

// Each kernel takes an array of items.
enum class Kernel : uint8_t {
  kDecode,     // QueryBlock; the grid is (rows, spans, items).
  kChunk,      // Likewise.
  kMerge,      // JobPart; from here on, the grid is (items).
  kTranscode,  // PageMove
  kMeasure,    // PageMoment
  kCopy,       // BlockCopy
};
inline constexpr int kKernels = 6;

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
};

// `dim` is one of kHeadDims.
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

// A HeadJob. Its windows are those of its DeviceTable, and then a few more.
struct Job {
  AttentionSpec spec;  // Without its rope.
  RopeTable rope;
  Tokens queries;
  KeyValues fresh;
  MutableTokens output;
  const float* sink_logits = nullptr;
  int64_t position = 0;
  int lasting = 0;
  const WindowView* lasting_windows = nullptr;
  const WindowView* other_windows = nullptr;
  WindowMass* masses = nullptr;
  HeadTotals* totals = nullptr;
};

// The sum of a row's weights, each taken as exp(logit - max).
struct RowSum {
  float max;
  float sum;
};

// Some of a job's tokens, all in one page, and the windows that they can see.
// Those are cut into spans, which are attended apart and then merged. A single
// token goes to the decode kernel, and more to the chunk kernel.
struct QueryBlock {
  constexpr int SpanStart(int span) const {
    return static_cast<int>(int64_t{windows} * span / spans);
  }

  const Job* job = nullptr;
  int64_t first_token = 0;
  int tokens = 0;
  int rows = 0;  // Token-major.
  int first_window = 0;
  int windows = 0;
  int spans = 0;
  // Scratch.
  float* outputs = nullptr;           // [spans, rows, dim], not normalised.
  RowSum* span_sums = nullptr;        // [spans, rows]
  RowSum* row_sums = nullptr;         // [rows]
  WindowSums* window_sums = nullptr;  // [rows, windows]
};

// The blocks of one job that are in this launch.
struct JobPart {
  const QueryBlock* blocks = nullptr;
  int count = 0;
};

}  // namespace kvtide::kernels::cuda

#endif  // KVTIDE_KERNELS_CUDA_LAUNCH_H_
