// Include this before any Highway header. One build contains AVX-512, AVX2 and the SSE2 baseline,
// or NEON. The disabled variants add little that these loops use, each lengthens the build, and SVE
// vectors cannot be class members.
#ifndef KERAS_OPT_CPU_SIMD_TARGETS_H_
#define KERAS_OPT_CPU_SIMD_TARGETS_H_

#define HWY_DISABLED_TARGETS                                                                       \
  (HWY_AVX10_2 | HWY_AVX3_SPR | HWY_AVX3_ZEN4 | HWY_AVX3_DL | HWY_SSE4 | HWY_SSSE3 | HWY_ALL_SVE | \
   HWY_NEON_BF16 | HWY_NEON)

#endif  // KERAS_OPT_CPU_SIMD_TARGETS_H_
