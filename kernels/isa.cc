#include "kernels/isa.h"

#include <vector>

#include "kernels/simd/isas.h"

namespace kvtide::kernels {

std::vector<const Isa*> SupportedIsas() {
  std::vector<const Isa*> isas;
#if defined(__x86_64__) || defined(__aarch64__)
  isas = VectorIsas();
#endif
  isas.push_back(&ReferenceIsa());
  return isas;
}

}  // namespace kvtide::kernels
