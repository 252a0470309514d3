// One codec for each file of this folder.

#ifndef KVTIDE_KERNELS_FORMATS_CODECS_H_
#define KVTIDE_KERNELS_FORMATS_CODECS_H_

#include "kernels/format.h"

namespace kvtide::kernels {

extern const Codec kHotCodec;
extern const Codec kTideCodec;
extern const Codec kInt2Codec;

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_FORMATS_CODECS_H_
