// The contract between Hopper's quantised GEMMs and their launch plans.
#ifndef JA_HOPPER_GEMM_QUANTIZED_PARAMS_H
#define JA_HOPPER_GEMM_QUANTIZED_PARAMS_H

#include "hopper/params.h"
#include "jax_aiter/gemm_quantized.h"

typedef struct ja_gemm_scales {
  const void *data;
  int64_t line_stride, run_stride;
} ja_gemm_scales;

typedef struct ja_gemm_scaled_params {
  ja_gemm_params gemm;  // over pairs of elements, so that each step is one run
  ja_gemm_scales a_scale, b_scale;
  const void *bias;  // may be null
  ja_dtype bias_type, out_type;
  int32_t m, n;
  const uint32_t *unless;  // int8 alone: nothing is done if this points to other than zero
} ja_gemm_scaled_params;

// Name, scaling, and the types of a and b. ja_gemm_folded and ja_gemm_rows_i8 have files of their
// own.
#define JA_GEMM_SCALED_VARIANTS(X)                                       \
  X(ja_gemm_rows_e4m3, JA_SCALE_ROWS, JA_F8_E4M3FN, JA_F8_E4M3FN)        \
  X(ja_gemm_rows_e4m3_e5m2, JA_SCALE_ROWS, JA_F8_E4M3FN, JA_F8_E5M2)     \
  X(ja_gemm_rows_e5m2_e4m3, JA_SCALE_ROWS, JA_F8_E5M2, JA_F8_E4M3FN)     \
  X(ja_gemm_rows_e5m2, JA_SCALE_ROWS, JA_F8_E5M2, JA_F8_E5M2)            \
  X(ja_gemm_blocks_e4m3, JA_SCALE_BLOCKS, JA_F8_E4M3FN, JA_F8_E4M3FN)    \
  X(ja_gemm_blocks_e4m3_e5m2, JA_SCALE_BLOCKS, JA_F8_E4M3FN, JA_F8_E5M2) \
  X(ja_gemm_blocks_e5m2_e4m3, JA_SCALE_BLOCKS, JA_F8_E5M2, JA_F8_E4M3FN) \
  X(ja_gemm_blocks_e5m2, JA_SCALE_BLOCKS, JA_F8_E5M2, JA_F8_E5M2)

// ja_gemm_bf16_if does nothing if the condition is zero.
typedef struct ja_gemm_if_params {
  ja_gemm_params gemm;
  const uint32_t *condition;
} ja_gemm_if_params;

#endif
