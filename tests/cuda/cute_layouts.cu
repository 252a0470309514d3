// The emulator and the kernels could share one misreading of the hardware. So
// this compares the emulator's layouts with those in NVIDIA's CuTe. It runs on
// the host, and exits with 1 if any differs.

#include <cstdio>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/layout.hpp>
#include <cute/tensor.hpp>

#include "tests/cuda/fragments.h"

namespace {

using namespace kvtide::test;

template <typename Same>
bool Check(const char* name, int elements, Same same) {
  int differing = 0;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < elements; ++i) differing += same(lane, i) ? 0 : 1;
  }
  std::printf("%s: %d of %d differ\n", name, differing, 32 * elements);
  return differing == 0;
}

// CuTe numbers A and C down their columns, and B along its rows.
template <typename Instruction>
bool CheckProduct() {
  using Traits = cute::MMA_Traits<Instruction>;
  const auto down = [](Cell cell) { return cell.row + 16 * cell.column; };
  const auto along = [](Cell cell) { return cell.column + 8 * cell.row; };
  return Check("mma's A", 8,
               [&](int lane, int i) {
                 return typename Traits::ALayout()(lane, i) ==
                        down(CellOfA(lane, i));
               }) &&
         Check("mma's B", 4,
               [&](int lane, int i) {
                 return typename Traits::BLayout()(lane, i) ==
                        along(CellOfB(lane, i));
               }) &&
         Check("mma's C", 4, [&](int lane, int i) {
           return typename Traits::CLayout()(lane, i) == down(CellOfC(lane, i));
         });
}

// CuTe numbers the bits that a lane names, and those that it gets.
bool CheckLoad() {
  using Traits = cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>;
  return Check("ldmatrix", 8, [](int lane, int i) {
    const Cell cell = CellLoaded(lane, i);
    return Traits::DstLayout()(lane, 16 * i) ==
           Traits::SrcLayout()(cell.row, 16 * cell.column);
  });
}

}  // namespace

int main() {
  return CheckProduct<cute::SM80_16x8x16_F32F16F16F32_TN>() &&
                 CheckProduct<cute::SM80_16x8x16_F32BF16BF16F32_TN>() &&
                 CheckLoad()
             ? 0
             : 1;
}
