// The vector routines. They may be called only where VectorIsas() lists them.

#ifndef KVTIDE_KERNELS_SIMD_ISAS_H_
#define KVTIDE_KERNELS_SIMD_ISAS_H_

#include <vector>

#include "kernels/isa.h"
#include "kernels/workspace.h"

namespace kvtide::kernels {

// Those that this processor can run, fastest first.
std::vector<const Isa*> VectorIsas();

// avx2 or neon. The others differ from it only in attention, so all of a
// processor's sets code pages to the same bits.
const Isa& BaseIsa();

// Each is the same source file, compiled once for each namespace.
//
// AttendToken reads hot and tide pages in place, with a vector lane for each
// key or channel. The padded head sizes must be multiples of the lanes.
//
// AttendChunk unpacks each page once into a tile, and multiplies it with all
// the rows, with a vector lane for each row.
using Attention = void(const SpanTask& task, Workspace& workspace);

namespace avx2 {
Attention AttendToken, AttendChunk;
}
namespace avx512bw {
Attention AttendToken, AttendChunk;
}
namespace avx512 {
Attention AttendToken, AttendChunk;
}
namespace neon {
Attention AttendToken, AttendChunk;
}
namespace i8mm {
Attention AttendChunk;
}

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_SIMD_ISAS_H_
