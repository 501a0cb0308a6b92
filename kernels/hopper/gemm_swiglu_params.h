// The contract between the GEMMs that end in SwiGLU and their launch plans.
#ifndef JA_HOPPER_GEMM_SWIGLU_PARAMS_H
#define JA_HOPPER_GEMM_SWIGLU_PARAMS_H

#include "hopper/params.h"

// In `gemm`, b is w_gate and out is hidden. A tile holds gates and ups, so the grid is that of a
// result twice as wide.
typedef struct ja_swiglu_params {
  ja_gemm_params gemm;
  ja_tensor_map w_up, gate, up;
  bool has_gate_and_up;
  bool streams;  // L2 gives the results up first
} ja_swiglu_params;

// `gemm` is dout by w_down. Its out is hidden, and not that product.
typedef struct ja_swiglu_backward_params {
  ja_gemm_params gemm;
  ja_tensor_map gate, up, dgate, dup;
  bool has_hidden, streams;
} ja_swiglu_backward_params;

// The two directions' names, the type, and whether the weights are contiguous along H.
#define JA_SWIGLU_VARIANTS(X)                                                \
  X(ja_gemm_swiglu_bf16_kk, ja_gemm_swiglu_backward_bf16_kk, JA_BF16, false) \
  X(ja_gemm_swiglu_bf16_kn, ja_gemm_swiglu_backward_bf16_kn, JA_BF16, true)  \
  X(ja_gemm_swiglu_f16_kk, ja_gemm_swiglu_backward_f16_kk, JA_F16, false)    \
  X(ja_gemm_swiglu_f16_kn, ja_gemm_swiglu_backward_f16_kn, JA_F16, true)

#endif
