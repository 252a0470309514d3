// The codecs of this folder.

#ifndef KVTIDE_KERNELS_FORMATS_CODECS_H_
#define KVTIDE_KERNELS_FORMATS_CODECS_H_

#include "kernels/format.h"

namespace kvtide::kernels {

extern const Codec kHotCodec;
extern const Codec kTideCodec;
extern const Codec kInt2Codec;
extern const Codec kQ8Codec;
extern const Codec kQ5Codec;
extern const Codec kQ4Codec;
extern const Codec kFp8Codec;
extern const Codec kTurboCodec;
extern const Codec kNvmCodec;

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_FORMATS_CODECS_H_
