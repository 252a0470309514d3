// The x86-64 routines. They may be called only where SupportedIsas() lists
// them.

#ifndef KVTIDE_KERNELS_X86_ISAS_H_
#define KVTIDE_KERNELS_X86_ISAS_H_

#include "kernels/isa.h"
#include "kernels/workspace.h"

namespace kvtide::kernels {

const Isa& Avx2Isa();
// It differs only in attention, so both code pages to the same bits.
const Isa& Avx512Isa();

namespace avx2 {

// For a single token: reads hot and tide pages in place, with a vector lane for
// each key or channel.
void AttendToken(const SpanTask& task, Workspace& workspace);

// For several tokens: decodes each page once into a tile, and multiplies it
// with all the rows, with a vector lane for each row.
void AttendChunk(const SpanTask& task, Workspace& workspace);

}  // namespace avx2

// The same source files, compiled again with KVTIDE_AVX512.
namespace avx512 {

// The padded head sizes must be multiples of 16.
void AttendToken(const SpanTask& task, Workspace& workspace);
void AttendChunk(const SpanTask& task, Workspace& workspace);

}  // namespace avx512
}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_X86_ISAS_H_
