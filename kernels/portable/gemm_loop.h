// The parts of the main loop of a @ b.T, over 16-bit elements that are stored either way round.
//
// Shared memory holds two stages of K, and registers two steps of 16 within a stage. Products run
// one step behind the loads, so the tensor cores have work while a stage is handed back and
// refilled.
#ifndef JA_PORTABLE_GEMM_LOOP_H
#define JA_PORTABLE_GEMM_LOOP_H

#include "portable/gemm_params.h"
#include "portable/panel.h"

enum {
  BLOCK_M = JA_PORTABLE_GEMM_M,
  BLOCK_N = JA_PORTABLE_GEMM_N,
  STAGE_K = JA_PORTABLE_GEMM_K,
  WAVE_TILES = 4,  // down a wave's outputs, and at most across them
  WAVE_SIDE = WAVE_TILES * TILE,
  STEPS = STAGE_K / TILE,
  STAGE_BYTES = 2 * (BLOCK_M + BLOCK_N) * STAGE_K,
  BAND_ROWS = 16,  // blocks go down bands this tall, so those in flight form a near square
};

static_assert(2 * STAGE_BYTES <= JA_MAX_SHARED_BYTES, "two stages must fit");

// The block's rows of a or of b, and this wave's among them in the first stage.
typedef struct operand {
  region source;
  factor staged;
} operand;

DEVICE operand operand_of(ja_rows matrix, bool transposed, int32_t length, int32_t depth,
                          int32_t first, panel upright, int wave_first) {
  const region whole = {(uint16_t *)matrix.data, matrix.stride, transposed ? depth : length,
                        transposed ? length : depth};
  const panel turned = panel_at(upright.start, upright.width, upright.rows);
  const operand made = {transposed ? region_from(whole, 0, first) : region_from(whole, first, 0),
                        {transposed ? turned : upright, wave_first, transposed}};
  return made;
}

DEVICE factor in_stage(operand of, uint32_t stage) {
  of.staged.source.start += stage * STAGE_BYTES;
  return of.staged;
}

// Starts to copy the next elements of K, and moves the source past them.
DEVICE void feed_stage(operand *of, uint32_t stage, int waves) {
  const panel to = in_stage(*of, stage).source;
  start_share_copy(to, share_of(to, waves, thread_index()), of->source);
  of->source = of->staged.transposed ? region_from(of->source, STAGE_K, 0)
                                     : region_from(of->source, 0, STAGE_K);
}

// A loop over the sides would hide the panels' sizes until nvcc is done with unrolling.
DEVICE void start_stage(operand *operands, uint32_t stage, int waves) {
  feed_stage(&operands[LEFT], stage, waves);
  feed_stage(&operands[RIGHT], stage, waves);
  commit_copies();
}

DEVICE region share_of_source(operand of, int waves) {
  const share own = share_of(of.staged.source, waves, thread_index());
  return region_from(of.source, own.row, own.column);
}

// From here on each source begins at this thread's next packet, so the loop multiplies no strides.
DEVICE void start_first_stage(operand *operands, int waves) {
  operands[LEFT].source = share_of_source(operands[LEFT], waves);
  operands[RIGHT].source = share_of_source(operands[RIGHT], waves);
  start_stage(operands, 0, waves);
}

typedef struct step_fragments {
  fragment left[WAVE_TILES], right[WAVE_TILES];
} step_fragments;

DEVICE step_fragments load_step(const operand *operands, uint32_t stage, int step,
                                int tiles_across) {
  step_fragments loaded = {0};
  UNROLL for (int i = 0; i < WAVE_TILES; ++i) {
    loaded.left[i] = load_factor(in_stage(operands[LEFT], stage), i, step, LEFT);
    if (i < tiles_across)
      loaded.right[i] = load_factor(in_stage(operands[RIGHT], stage), i, step, RIGHT);
  }
  return loaded;
}

// The outputs of this block, and of this wave among them.
typedef struct gemm_place {
  int32_t top, left;
  int wave_top, wave_left;
  int waves, tiles_across;
} gemm_place;

DEVICE gemm_place find_outputs(const ja_portable_gemm_params *p, int waves) {
  const uint32_t rows = ((uint32_t)p->m + BLOCK_M - 1) / BLOCK_M;
  const uint32_t band_blocks = ((uint32_t)p->n + BLOCK_N - 1) / BLOCK_N * BAND_ROWS;
  const uint32_t band_top = block_index() / band_blocks * BAND_ROWS;
  const uint32_t height = (uint32_t)ja_min32(BAND_ROWS, (int32_t)(rows - band_top));
  const uint32_t within = block_index() % band_blocks;
  const int32_t top = (int32_t)(band_top + within % height) * BLOCK_M;
  const int32_t left = (int32_t)(within / height) * BLOCK_N;
  const int wave = wave_index(), waves_across = waves / (BLOCK_M / WAVE_SIDE);
  const gemm_place found = {top,
                            left,
                            wave / waves_across * WAVE_SIDE,
                            wave % waves_across * (BLOCK_N / waves_across),
                            waves,
                            BLOCK_N / waves_across / TILE};
  return found;
}

DEVICE void find_operands(const ja_portable_gemm_params *p, gemm_place own, bool a_transposed,
                          bool b_transposed, operand *operands) {
  const panel a_panel = panel_at(0, BLOCK_M, STAGE_K);
  const panel b_panel = panel_after(a_panel, BLOCK_N, STAGE_K);
  operands[LEFT] = operand_of(p->a, a_transposed, p->m, p->k, own.top, a_panel, own.wave_top);
  operands[RIGHT] = operand_of(p->b, b_transposed, p->n, p->k, own.left, b_panel, own.wave_left);
}

// Waits for the stage that begins at element k, gives its number, and starts the next one.
DEVICE uint32_t enter_stage(operand *operands, int32_t k, int waves) {
  const uint32_t stage = (uint32_t)k / STAGE_K % 2;
  await_copies();
  block_barrier();
  start_stage(operands, stage ^ 1, waves);
  return stage;
}

// Frees shared memory. The copies past the end of K read nothing, but their zeros must land first.
DEVICE void leave_stages(void) {
  await_copies();
  block_barrier();
}

#endif
