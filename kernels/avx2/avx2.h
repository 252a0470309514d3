// The AVX2 routines. They exist only on x86-64, and may be called only where
// SupportedIsas() lists them.

#ifndef KVTIDE_KERNELS_AVX2_AVX2_H_
#define KVTIDE_KERNELS_AVX2_AVX2_H_

#include "kernels/isa.h"
#include "kernels/workspace.h"

namespace kvtide::kernels {

const Isa& Avx2Isa();

namespace avx2 {

// For a single token: reads hot and tide pages in place, with a vector lane for
// each key or channel.
void AttendToken(const SpanTask& task, Workspace& workspace);

// For several tokens: decodes each page once into a tile, and multiplies it
// with all the rows, with a vector lane for each row.
void AttendChunk(const SpanTask& task, Workspace& workspace);

}  // namespace avx2
}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_AVX2_AVX2_H_
