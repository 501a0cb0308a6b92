// out = a @ b.T + bias, for 8-bit operands with scales.
//
// The dense main loop moves the bytes in pairs, which makes each of its stages one run of 128. A
// run's products are summed as they are, and then added to the totals with their scales. With one
// scale for each row, all of K is one run.
#include "portable/byte_matrix.h"
#include "portable/gemm_loop.h"
#include "portable/gemm_scaled_params.h"
#include "portable/packet.h"

enum { MAX_TILES = WAVE_TILES * WAVE_TILES, LANE_SCALES = WAVE_SIDE / WAVE };

// The scales of a wave's rows or columns, one to each lane, as they lie in memory.
typedef struct wave_scales {
  uint32_t bits[LANE_SCALES];
} wave_scales;

// It points to its arrays: held within it, they would hide its constants from the compiler.
typedef struct accumulator {
  const ja_portable_gemm_scaled_params *p;
  ja_dtype type;
  gemm_place own;
  tile *run, *totals;
  wave_scales *scales;  // of the left side and the right
} accumulator;

DEVICE wave_scales load_scales(ja_operand_scales from, ja_dtype type, int32_t first, int count,
                               int32_t length, int32_t run) {
  wave_scales loaded = {{0}};
  UNROLL for (int i = 0; i * WAVE < count; ++i) {
    const int32_t row = ja_min32(first + i * WAVE + lane_index(), length - 1) >> from.row_bits;
    const int64_t index = row * from.row_stride + run * from.run_stride;
    loaded.bits[i] =
        type == JA_U8 ? load_bits(JA_U8, from.data, index) : load_bits(JA_F32, from.data, index);
  }
  return loaded;
}

// A byte s stands for 2^(s - 127), and 255 for NaN.
DEVICE float scale_from(ja_dtype type, uint32_t bits) {
  if (type != JA_U8) return ja_float_of(bits);
  return ja_float_of(bits << 23 | (bits == 0 || bits == 255 ? 1U << 22 : 0));
}

// The scale of row or column `within` a tile.
DEVICE float scale_of(ja_dtype type, const wave_scales *scales, int tile_index, int within) {
  const int first = tile_index * TILE;
  return shuffle(scale_from(type, scales->bits[first / WAVE]), first % WAVE + within);
}

DEVICE void fetch_scales(const accumulator *sums, int32_t run) {
  const ja_portable_gemm_scaled_params *p = sums->p;
  gemm_place own = sums->own;
  // Mixed types leave no registers to keep the scales' addresses in.
  if (sums->type == JA_NONE) own.top = afresh(own.top), own.left = afresh(own.left);
  sums->scales[LEFT] =
      load_scales(p->a_scales, p->scale_type, own.top + own.wave_top, WAVE_SIDE, p->pairs.m, run);
  sums->scales[RIGHT] = load_scales(p->b_scales, p->scale_type, own.left + own.wave_left,
                                    own.tiles_across * TILE, p->pairs.n, run);
}

// Two scales are multiplied first, since either alone may take a sum out of range.
DEVICE void close_run(const accumulator *sums) {
  const int across = sums->own.tiles_across;
  const ja_dtype scale_type = sums->p->scale_type;
  float rows[WAVE_TILES][LANE_ROWS];
  UNROLL for (int i = 0; i < WAVE_TILES; ++i) {
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
      rows[i][r] = scale_of(scale_type, &sums->scales[LEFT], i, lane_row(r));
    }
  }
  UNROLL for (int j = 0; j < across; ++j) {
    float columns[LANE_COLUMNS];
    UNROLL for (int c = 0; c < LANE_COLUMNS; ++c) {
      columns[c] = scale_of(scale_type, &sums->scales[RIGHT], j, lane_column(c));
    }
    UNROLL for (int i = 0; i < WAVE_TILES; ++i) {
      EACH_VALUE(r, c) {
        float *total = &sums->totals[i * across + j].at[r][c];
        float sum = sums->run[i * across + j].at[r][c];
        if (sums->type == JA_I8) sum = (float)(int32_t)ja_bits_of(sum);
        *total = fused(sum, rows[i][r] * columns[c], *total);
      }
    }
  }
  clear_tiles(sums->run, WAVE_TILES * across);
}

DEVICE void begin_run(const accumulator *sums, int32_t k) {
  if (sums->type == JA_I8 || !sums->p->by_runs) return;
  if (k > 0) close_run(sums);
  fetch_scales(sums, k / STAGE_K);
}

DEVICE void widen_all(ja_dtype type, const fragment *bytes, int count, wide_fragment *wide) {
  UNROLL for (int i = 0; i < count; ++i) wide[i] = widen_fragment(type, bytes[i]);
}

// A type that is not a constant costs one branch for all the fragments.
DEVICE void widen_side(ja_dtype type, const fragment *bytes, int count, wide_fragment *wide) {
  if (type == JA_F8_E4M3FN) {
    widen_all(JA_F8_E4M3FN, bytes, count, wide);
  } else if (type == JA_F8_E5M2) {
    widen_all(JA_F8_E5M2, bytes, count, wide);
  } else {
    widen_all(JA_F8_E4M3FNUZ, bytes, count, wide);
  }
}

DEVICE ja_dtype type_of(const accumulator *sums, role side) {
  if (sums->type != JA_NONE) return sums->type;
  return side == LEFT ? sums->p->a_type : sums->p->b_type;
}

DEVICE void add_step(const accumulator *sums, const step_fragments *step) {
  const int across = sums->own.tiles_across;
  if (multiplies_bytes(sums->type)) {
    UNROLL for (int i = 0; i < WAVE_TILES * across; ++i) {
      multiply_add_bytes(sums->type, &sums->run[i], step->left[i / across],
                         step->right[i % across]);
    }
    return;
  }
  wide_fragment right[WAVE_TILES];
  widen_side(type_of(sums, RIGHT), step->right, across, right);
  UNROLL for (int i = 0; i < WAVE_TILES; ++i) {
    wide_fragment left;
    widen_side(type_of(sums, LEFT), &step->left[i], 1, &left);
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int j = 0; j < across; ++j) {
        multiply_add(JA_F16, &sums->run[i * across + j], left.halves[half], right[j].halves[half]);
      }
    }
  }
}

// A run ends one step into the next stage, since products lag the loads.
DEVICE void multiply_block(const accumulator *sums) {
  const gemm_place own = sums->own;
  operand operands[2];
  find_operands(&sums->p->pairs, own, false, false, operands);
  step_fragments pending = {0};
  start_first_stage(operands, own.waves);
  NO_UNROLL for (int32_t k = 0; k < sums->p->pairs.k; k += STAGE_K) {
    const uint32_t stage = enter_stage(operands, k, own.waves);
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const step_fragments loaded = load_step(operands, stage, step, own.tiles_across);
      add_step(sums, &pending);
      if (step == 0) begin_run(sums, k);
      pending = loaded;
    }
  }
  add_step(sums, &pending);
  leave_stages();
}

// The block's totals pass through shared memory, as a panel in which each takes two places.
DEVICE float *total_at(int row, int column) {
  const panel result = panel_at(0, BLOCK_M, 2 * BLOCK_N);
  return (float *)shared_at(panel_offset(result, (uint32_t)row, 2 * (uint32_t)column));
}

static_assert(4 * BLOCK_M * BLOCK_N <= JA_PORTABLE_GEMM_SHARED_BYTES, "the totals must fit");

DEVICE void stage_totals(const accumulator *sums) {
  const gemm_place own = sums->own;
  UNROLL for (int i = 0; i < WAVE_TILES * own.tiles_across; ++i) {
    EACH_VALUE(r, c) {
      *total_at(own.wave_top + i / own.tiles_across * TILE + lane_row(r),
                own.wave_left + i % own.tiles_across * TILE + lane_column(c)) =
          sums->totals[i].at[r][c];
    }
  }
}

// A thread keeps to one packet of columns, and so to one packet of the bias.
DEVICE void write_totals(const ja_portable_gemm_scaled_params *p, format f, gemm_place own,
                         float factor) {
  const share mine = share_of(panel_at(0, BLOCK_M, BLOCK_N), own.waves, thread_index());
  const int32_t column = own.left + mine.column, rows = ja_min32(BLOCK_M, p->pairs.m - own.top);
  float bias[JA_PACKET];
  load_values(format_of(p->bias_type, false), p->bias, column, p->bias ? p->pairs.n : 0, bias);
  NO_UNROLL for (int row = mine.row; row < rows; row += mine.step) {
    float values[JA_PACKET];
    UNROLL for (int i = 0; i < JA_PACKET; ++i) {
      values[i] = fused(total_at(row, mine.column + i / 4 * 4)[i % 4], factor, bias[i]);
    }
    store_values(f, row_of(f, p->pairs.out, own.top + row), column, p->pairs.n, values);
  }
}

DEVICE void gemm_scaled(const ja_portable_gemm_scaled_params *p, ja_dtype type, int waves) {
  const gemm_place own = find_outputs(&p->pairs, waves);
  tile run[MAX_TILES], totals[MAX_TILES];
  clear_tiles(run, MAX_TILES);
  clear_tiles(totals, MAX_TILES);
  wave_scales scales[2] = {{{0}}, {{0}}};
  const accumulator sums = {p, type, own, run, totals, scales};
  multiply_block(&sums);
  if (!p->by_runs) fetch_scales(&sums, 0);
  close_run(&sums);
  stage_totals(&sums);
  block_barrier();

  const float factor = multiplies_bytes(type) ? 1
                                              : widening_factor(type_of(&sums, LEFT)) *
                                                    widening_factor(type_of(&sums, RIGHT));
  if (!p->aligned_out) {
    write_totals(p, format_of(p->out_type, false), own, factor);
  } else if (p->out_type == JA_BF16) {
    write_totals(p, format_of(JA_BF16, true), own, factor);
  } else if (p->out_type == JA_F16) {
    write_totals(p, format_of(JA_F16, true), own, factor);
  } else {
    write_totals(p, format_of(JA_F32, true), own, factor);
  }
}

#define DEFINE(name, type, waves)                                                \
  WAVE_KERNEL(waves, 8 / (waves)) name(const ja_portable_gemm_scaled_params p) { \
    gemm_scaled(&p, type, waves);                                                \
  }
JA_PORTABLE_GEMM_SCALED_VARIANTS(DEFINE)
