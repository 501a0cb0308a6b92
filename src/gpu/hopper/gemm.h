// What the launch plans of Hopper's GEMMs share.
#ifndef JA_GPU_HOPPER_GEMM_H
#define JA_GPU_HOPPER_GEMM_H

#include "gpu/hopper/operand.h"
#include "jax_aiter/gemm.h"
#include "jax_aiter/gemm_quantized.h"

// Parameters that hold just the grid of cluster tiles of an [m, n] result.
ja_gemm_params ja_gemm_tiles(int64_t m, int64_t n);

// The launch of the main loop on that many cluster tiles.
ja_gpu_grid ja_gemm_grid(const ja_gpu *gpu, int64_t tiles);

// Describes placed 16-bit operands to the main loop, and gives its launch. a is [M, K], and the
// result has that many columns.
ja_status ja_tile_factors(const ja_gpu *gpu, const ja_tensor *a, const ja_tensor *b,
                          int64_t columns, ja_gemm_params *params, ja_gpu_grid *grid);

// The same with the result too.
ja_status ja_tile_gemm(const ja_gpu *gpu, const ja_tensor *out, const ja_tensor *a,
                       const ja_tensor *b, ja_gemm_params *params, ja_gpu_grid *grid);

// Whether the next kernel would not find a result in L2 anyway, so that the operands should stay.
bool ja_outgrows_l2(const ja_tensor *result);

// Whether a tensor is absent, or ja_place_operand would leave it where it is.
bool ja_in_reach(ja_tensor tensor, bool whole_vectors);

// A product is fused with what follows it only if nothing needs a copy. `rows` are all the call's
// tensors that have the product's shape.
ja_status ja_check_fusable(const ja_gemm_args *product, const ja_tensor *rows, size_t count);

// ja_hopper_gemm_scaled's launch. A product of int8 needs no workspace if every row is in whole
// vectors. It is left out if `unless` points to a word on the device that is not zero.
ja_status ja_hopper_enqueue_scaled(const ja_gpu *gpu, const ja_gemm_scaled_args *given,
                                   const uint32_t *unless);

#endif
