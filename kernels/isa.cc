#include "kernels/isa.h"

#include <vector>

#include "kernels/avx2/avx2.h"

namespace kvtide::kernels {

std::vector<const Isa*> SupportedIsas() {
  std::vector<const Isa*> isas;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has the f16 conversions too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    isas.push_back(&Avx2Isa());
  }
#endif
  isas.push_back(&ReferenceIsa());
  return isas;
}

}  // namespace kvtide::kernels
