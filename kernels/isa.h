// The routines that each CPU instruction set supplies. Formats and the CPU back
// end are written once, on top of these.

#ifndef KVTIDE_KERNELS_ISA_H_
#define KVTIDE_KERNELS_ISA_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/attention.h"
#include "kernels/page.h"
#include "kernels/tokens.h"
#include "kernels/workspace.h"

namespace kvtide::kernels {

// Attention of a block of queries over consecutive windows. A *row* is one
// query head of one token, token-major. The kernel fills every output, and
// leaves them unnormalised so that spans can be merged.
struct SpanTask {
  int rows() const { return static_cast<int>(queries.tokens) * queries.heads; }
  // A latent has so many query heads that one token makes a chunk of rows.
  bool is_chunk() const { return queries.tokens > 1 || spec->latent; }

  const AttentionSpec* spec;
  Tokens queries;
  int64_t position;  // Of the first query.
  std::span<const WindowView> windows;
  float* output;     // [rows, PaddedDim(value_dim)], relative to `max`.
  float* max;        // [rows]
  WindowSums* sums;  // [windows, rows]
};

struct Isa {
  const char* name;

  // Widens `dim` elements to floats, padded with zeros to PaddedDim(dim).
  void (*load_row)(const std::byte* from, DType dtype, int dim, float* to);
  // Rounds `dim` finite floats; f16 saturates.
  void (*store_row)(const float* from, int dim, DType dtype, std::byte* to);
  // The orthonormal Hadamard transform. `size` is a power of two, at least 8.
  void (*hadamard)(float* row, int size);
  // Gives a padded row its unsigned tide codes, and returns their scale.
  float (*quantize)(const float* row, int width, int bits, uint8_t* codes);
  // Writes a tide page as [kPageTokens, width] floats, without its mean.
  void (*dequantize)(const Page& page, Role role, int width, float* tile);
  void (*attend)(const SpanTask& task, Workspace& workspace);
};

// Plain scalar code: the fallback, and what every other set is tested against.
const Isa& ReferenceIsa();

// The sets that this processor can run, fastest first.
std::vector<const Isa*> SupportedIsas();

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_ISA_H_
