// A bf16 GEMM that runs only if a word on the device is not zero.
#include "hopper/gemm_quantized_params.h"
#include "hopper/gemm_whole.cuh"

struct half_work : half_arithmetic<JA_BF16, false, false>, dense_tiles {};

GEMM_KERNEL ja_gemm_bf16_if(const __grid_constant__ ja_gemm_if_params p) {
  if (*p.condition)
    run_dense<float>(p.gemm, [&](int warp) { return half_work{{}, {p.gemm, warp}}; });
}
