// What the blocked GEMMs and those for a few rows share.
#ifndef JA_CPU_GEMM_H
#define JA_CPU_GEMM_H

#include "cpu/gemm_blocked.h"
#include "cpu/panel.h"
#include "cpu/parallel.h"
#include "jax_aiter/gemm.h"

// The rows of a matrix whose last axis is contiguous, cut to `size` elements from `start`.
static inline tensor_rows block_of(const ja_tensor *tensor, int64_t start, int64_t size) {
  return (tensor_rows){
      (uint16_t *)tensor->data + start, tensor->dtype, size, tensor->strides[0], 1, 0};
}

// Writes `count` columns of out from `first`. Out may be f32, for a caller that finishes the sums.
static inline void store_columns_of(const ja_tensor *out, int64_t first, int64_t count,
                                    matrix sums) {
  for (int64_t i = 0; i < out->shape[0]; ++i) {
    for (int64_t j = 0; j < count; j += LANES) {
      vec_store(out->dtype, row_of(out, i), first + j, first + count,
                vec_get(sums.data + i * sums.stride + j));
    }
  }
}

// The blocked loop of a dense product. Pairs need no more scratch, so a plan leaves them out and
// holds for any processor.
blocked_gemm ja_describe_gemm(const ja_gemm_args *args) JA_PER_ISA("ja_describe_gemm");
blocked_gemm ja_paired_if_faster(blocked_gemm gemm) JA_PER_ISA("ja_paired_if_faster");

enum { SKINNY_ROWS = 4 };  // the most rows of a for which b is not packed

bool ja_gemm_is_skinny(const ja_gemm_args *args) JA_PER_ISA("ja_gemm_is_skinny");
extern const ja_kernel ja_isa_gemm_skinny JA_PER_ISA("ja_isa_gemm_skinny");
extern const ja_kernel ja_isa_gemm_skinny_w4 JA_PER_ISA("ja_isa_gemm_skinny_w4");

#endif
