// The contract between Hopper's GEMM for any shape and its launch plan.
#ifndef JA_HOPPER_GEMM_FITTED_PARAMS_H
#define JA_HOPPER_GEMM_FITTED_PARAMS_H

#include "hopper/gemm_cut.h"

enum {
  JA_FITTED_RING_BYTES = 194 * 1024,  // all that the staging strips and the barriers leave
  JA_FITTED_MAX_STAGES = 16,
  JA_JOIN_ROWS = 8,  // in a block of the kernel that adds parts: one to a warp
};

// Matrices whose rows are whole aligned vectors. Strides count elements, and may be 0.
typedef struct ja_fitted_matrices {
  void *data;
  int64_t product_stride, row_stride;
  ja_dtype type;
} ja_fitted_matrices;

// out = alpha * sums + (beta * c + bias), where c and bias may be null.
typedef struct ja_fitted_result {
  ja_fitted_matrices out, c;
  const void *bias;
  ja_dtype bias_type;
  float alpha, beta;
  int32_t m, n;
} ja_fitted_result;

// An operand's place in a stage, in bytes. Blocks that share it each load, for all, an equal part
// of every panel's lines.
typedef struct ja_fitted_operand {
  uint32_t offset, bytes;
  bool batched;      // otherwise all products share one matrix
  uint16_t sharers;  // the mask of the blocks that share the first block's
} ja_fitted_operand;

// The maps of results have axes (column in the tile, row, tile's column, product), so that they
// clip a strip at the end of its tile. They count an f32 as two elements.
typedef struct ja_fitted_params {
  ja_tensor_map a_map, b_map;  // (inner axis, outer axis, product, 0)
  ja_tensor_map inner, edge;   // out's columns of whole tiles, and the narrower one after them
  ja_tensor_map parts;         // one column of tiles: see ja_join_params
  ja_fitted_result result;
  ja_gemm_cut cut;
  ja_fitted_operand a, b;
  int32_t stages, stage_bytes;
  bool streams;  // L2 gives the result up first
} ja_fitted_params;

typedef struct ja_join_params {
  const float
      *parts;  // [splits, split, tiles of a patch, height, width], written where out has elements
  ja_fitted_result result;
  ja_gemm_cut cut;
} ja_join_params;

// Name, type, and whether a and b are transposed: contiguous along M or N rather than K.
#define JA_FITTED_VARIANTS(X)               \
  X(ja_gemm_bf16_kk, JA_BF16, false, false) \
  X(ja_gemm_bf16_kn, JA_BF16, false, true)  \
  X(ja_gemm_bf16_mk, JA_BF16, true, false)  \
  X(ja_gemm_bf16_mn, JA_BF16, true, true)   \
  X(ja_gemm_f16_kk, JA_F16, false, false)   \
  X(ja_gemm_f16_kn, JA_F16, false, true)    \
  X(ja_gemm_f16_mk, JA_F16, true, false)    \
  X(ja_gemm_f16_mn, JA_F16, true, true)

#define JA_JOIN_VARIANTS(X)     \
  X(ja_gemm_join_bf16, JA_BF16) \
  X(ja_gemm_join_f16, JA_F16)

#endif
