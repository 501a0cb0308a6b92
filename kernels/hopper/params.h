// What all the Hopper kernels agree on with their launch plans, and the tiles and parameters of
// gemm.cuh's main loop. Each kernel's variants are in a *_params.h of its own.
#ifndef JA_HOPPER_PARAMS_H
#define JA_HOPPER_PARAMS_H

#include "jax_aiter/core.h"

// A CUtensorMap.
typedef struct __attribute__((aligned(64))) ja_tensor_map {
  uint64_t opaque[16];
} ja_tensor_map;

enum {
  // Shared memory holds matrices as panels: 64 elements wide, which is one 128-byte swizzled row.
  JA_PANEL = 64,
  // A warp stores its own 16 rows of a panel, so the maps of outputs have boxes of that height.
  JA_STORE_ROWS = 16,
  // One warpgroup loads and two multiply. One such block fills an SM, with all its shared memory.
  JA_HOPPER_THREADS = 384,
  JA_HOPPER_SHARED_BYTES = 227 * 1024,
};

enum { JA_GEMM_TILE_M = 128, JA_GEMM_TILE_N = 256, JA_GEMM_TILE_K = 64, JA_GEMM_CLUSTER = 2 };

typedef struct ja_gemm_params {
  ja_tensor_map a, b;  // 64 x 64 boxes
  ja_tensor_map out;
  int32_t rows, columns;  // of the grid of cluster tiles, which are 256 x 256
  int32_t k_steps;
} ja_gemm_params;

#endif
