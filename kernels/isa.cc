#include "kernels/isa.h"

#include <vector>

#include "kernels/x86/isas.h"

namespace kvtide::kernels {

std::vector<const Isa*> SupportedIsas() {
  std::vector<const Isa*> isas;
#if defined(__x86_64__)
  // Every processor with these two has the rest of AVX-512 that is used.
  if (__builtin_cpu_supports("avx512vnni") &&
      __builtin_cpu_supports("avx512vl")) {
    isas.push_back(&Avx512Isa());
  }
  // Every processor with AVX2 and FMA has the f16 conversions too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    isas.push_back(&Avx2Isa());
  }
#endif
  isas.push_back(&ReferenceIsa());
  return isas;
}

}  // namespace kvtide::kernels
