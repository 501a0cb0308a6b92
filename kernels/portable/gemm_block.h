// One block of a 16-bit product, from its operands to its rounded result in shared memory.
#ifndef JA_PORTABLE_GEMM_BLOCK_H
#define JA_PORTABLE_GEMM_BLOCK_H

#include "portable/gemm_loop.h"

enum { WAVES = JA_PORTABLE_GEMM_WAVES, WAVE_SUMS = WAVE_TILES * WAVE_TILES };

DEVICE void multiply_fragments(ja_dtype type, tile *sums, const step_fragments *step) {
  UNROLL for (int j = 0; j < WAVE_TILES; ++j) {
    multiply_column(type, &sums[j], WAVE_TILES, step->left, WAVE_TILES, step->right[j]);
  }
}

// Sets this wave's sums, uses the operands up, and leaves shared memory free.
DEVICE void sum_block(ja_dtype type, tile *sums, operand *operands, int32_t depth) {
  clear_tiles(sums, WAVE_SUMS);
  step_fragments pending = {0};
  start_first_stage(operands, WAVES);
  NO_UNROLL for (int32_t k = 0; k < depth; k += STAGE_K) {
    const uint32_t stage = enter_stage(operands, k, WAVES);
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const step_fragments loaded = load_step(operands, stage, step, WAVE_TILES);
      multiply_fragments(type, sums, &pending);
      pending = loaded;
    }
  }
  multiply_fragments(type, sums, &pending);
  leave_stages();
}

DEVICE panel round_block(ja_dtype type, const tile *sums, gemm_place own) {
  const panel result = panel_at(0, BLOCK_M, BLOCK_N);
  UNROLL for (int i = 0; i < WAVE_TILES; ++i) {
    store_tiles(type, result, own.wave_top + i * TILE, own.wave_left, &sums[i * WAVE_TILES],
                WAVE_TILES, 1);
  }
  block_barrier();
  return result;
}

DEVICE void write_block(ja_dtype type, const ja_portable_gemm_params *p, const tile *sums,
                        gemm_place own) {
  const panel result = round_block(type, sums, own);
  const region out = {(uint16_t *)p->out.data, p->out.stride, p->m, p->n};
  write_panel(region_from(out, own.top, own.left), result, WAVES);
}

#endif
