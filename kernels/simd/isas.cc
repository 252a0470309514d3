#include "kernels/simd/isas.h"

#include <vector>

#include "base/system.h"

namespace kvtide::kernels {
namespace {

// BaseIsa, with wider kernels for the tasks that fill their lanes.
template <Attention* kChunk, Attention* kToken = nullptr>
const Isa* Widened(const char* name) {
  static const Isa kIsa = [name] {
    Isa isa = BaseIsa();
    isa.name = name;
    isa.attend = [](const SpanTask& task, Workspace& workspace) {
      Attention* const base = BaseIsa().attend;
      if (task.is_chunk()) {
        return (task.rows() > 8 ? kChunk : base)(task, workspace);
      }
      const int widths =
          PaddedDim(task.spec->key_dim) | PaddedDim(task.spec->value_dim);
      Attention* const token = widths % 16 == 0 ? kToken : nullptr;
      (token != nullptr ? token : base)(task, workspace);
    };
    return isa;
  }();
  return &kIsa;
}

}  // namespace

#if defined(__x86_64__)

std::vector<const Isa*> VectorIsas() {
  // Every processor with what is asked for has the rest that is used.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
    return {};
  }
  std::vector<const Isa*> isas;
  if (__builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      isas.push_back(
          Widened<avx512::AttendChunk, avx512::AttendToken>("avx512"));
    }
    isas.push_back(
        Widened<avx512bw::AttendChunk, avx512bw::AttendToken>("avx512bw"));
  }
  isas.push_back(&BaseIsa());
  return isas;
}

#else

std::vector<const Isa*> VectorIsas() {
  if (!system::HasArmDotProducts()) return {};
  if (!system::HasArmMatrices()) return {&BaseIsa()};
  return {Widened<i8mm::AttendChunk>("i8mm"), &BaseIsa()};
}

#endif

}  // namespace kvtide::kernels
