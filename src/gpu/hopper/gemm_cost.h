// Chooses how Hopper cuts a 16-bit product, by a model of its time. The choice depends on nothing
// but the problem, so the same call always gives the same bits.
#ifndef JA_GPU_HOPPER_GEMM_COST_H
#define JA_GPU_HOPPER_GEMM_COST_H

#include "hopper/gemm_cut.h"

enum {
  JA_H100_PROCESSORS = 132,
  JA_PATCH_SHAPES = 11,
  JA_MAX_PART_ROUNDS = 2,  // of split jobs, which bounds the workspace
  JA_MAX_CUTS = JA_PATCH_SHAPES * JA_GEMM_TILE_N / JA_CUT_WIDTH_STEP * (1 + 2 * JA_MAX_PART_ROUNDS),
  JA_MAX_PATCHES = 1 << 30,  // kernels count jobs in 32 bits
};

// No length is 0, and the largest tiles make at most JA_MAX_PATCHES pairs.
typedef struct ja_gemm_problem {
  int64_t products, m, n, k;
  bool a_transposed, b_transposed, f32_out;
  int32_t processors;
  int64_t most_part_bytes;  // that a cut may need
} ja_gemm_problem;

// The clusters that run at once.
int32_t ja_count_clusters(const ja_gemm_cut *cut, int32_t processors);

int64_t ja_part_bytes(const ja_gemm_cut *cut);

// The lines of b in a stage. Transposed, it comes in whole panels.
int32_t ja_lines_of_b(const ja_gemm_problem *problem, int32_t width);

// The cuts worth weighing, and their number.
int ja_list_gemm_cuts(const ja_gemm_problem *problem, ja_gemm_cut cuts[JA_MAX_CUTS]);

ja_gemm_cut ja_choose_gemm_cut(const ja_gemm_problem *problem);

#endif
