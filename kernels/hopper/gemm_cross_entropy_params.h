// The contract between the GEMM that ends in a cross entropy's gradient and its launch plan.
//
// The GEMM stores exp(logit - shift) for all logits but the label's, and a second kernel adds up
// each row. The shift is the label's logit, which is known beforehand, and near enough to the
// largest unless the loss is enormous. Where it is not, the row gets its largest logit for a shift
// and raises a flag. Both kernels are launched again, and then end at once if the flag is down.
#ifndef JA_HOPPER_GEMM_CROSS_ENTROPY_PARAMS_H
#define JA_HOPPER_GEMM_CROSS_ENTROPY_PARAMS_H

#include "hopper/params.h"

// A block of the second kernel takes a warp's worth of rows, and deals their tiles to its warps.
enum { JA_SUMMED_ROWS = 32, JA_SUMMING_WARPS = 32 };

// Of a row's logits in one tile, without the label's.
typedef struct __attribute__((aligned(8))) ja_exponentials {
  float sum, largest_logit;
} ja_exponentials;

typedef struct ja_gemm_cross_entropy_params {
  ja_gemm_params gemm;  // its out is dlogits
  uint16_t *dlogits;
  int64_t dlogits_stride;
  float *loss, *factors;
  const float *dloss, *label_logits;
  const int32_t *labels;
  int32_t m, n;

  ja_exponentials *tiles;  // [gemm.columns, m]
  float *shifts;           // [m], which the first round leaves for the second
  uint32_t *flag;
  bool is_second_round;
  bool streams;  // L2 gives the result up first
} ja_gemm_cross_entropy_params;

// The name, and whether w is contiguous along V. Only bf16 has the range for the exponentials.
#define JA_GEMM_CROSS_ENTROPY_VARIANTS(X) \
  X(ja_gemm_cross_entropy_bf16_kk, false) \
  X(ja_gemm_cross_entropy_bf16_kn, true)

#endif
