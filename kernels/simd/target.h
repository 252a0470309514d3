// The instruction set that this file is being compiled for: the namespace of
// its code, and the markers that enclose it.

#ifndef KVTIDE_KERNELS_SIMD_TARGET_H_
#define KVTIDE_KERNELS_SIMD_TARGET_H_

#if defined(__x86_64__)
// GCC 12 takes the AVX-512 intrinsics' undefined vectors for mistakes.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#if defined(KVTIDE_AVX512)
#define KVTIDE_ISA avx512
#define KVTIDE_FEATURES \
  "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#elif defined(KVTIDE_AVX512BW)
#define KVTIDE_ISA avx512bw
#define KVTIDE_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#elif defined(__x86_64__)
#define KVTIDE_ISA avx2
#define KVTIDE_FEATURES "avx2,fma,f16c"
#elif defined(KVTIDE_I8MM)
#define KVTIDE_ISA i8mm
#define KVTIDE_FEATURES "arch=armv8.2-a+dotprod+i8mm"
#else
#define KVTIDE_ISA neon
#define KVTIDE_FEATURES "arch=armv8.2-a+dotprod"
#endif

// The instruction set is switched on for a region, not for a whole file: with a
// compiler flag, the linker could pick this file's copy of an inline library
// function for callers on any processor.
#define KVTIDE_QUOTED_PRAGMA(...) _Pragma(#__VA_ARGS__)
#define KVTIDE_PRAGMA(...) KVTIDE_QUOTED_PRAGMA(__VA_ARGS__)
#if defined(__clang__)
#define KVTIDE_BEGIN_SIMD                                                      \
  KVTIDE_PRAGMA(clang attribute push(__attribute__((target(KVTIDE_FEATURES))), \
                                     apply_to = function))
#define KVTIDE_END_SIMD _Pragma("clang attribute pop")
#else
#define KVTIDE_BEGIN_SIMD \
  _Pragma("GCC push_options") KVTIDE_PRAGMA(GCC target(KVTIDE_FEATURES))
#define KVTIDE_END_SIMD _Pragma("GCC pop_options")
#endif

#endif  // KVTIDE_KERNELS_SIMD_TARGET_H_
