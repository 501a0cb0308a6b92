// A task owns one block of out, and keeps its sums in f32 while it walks along K, widening a slab
// of a and a slab of b at each step. Tasks share nothing and never wait.
#include "cpu/gemm_blocked.h"

#include "cpu/parallel.h"
#include "cpu/subnormals.h"

enum {
  // The larger a block, the more often each widened element is used.
  MAX_BLOCK_ROWS = 516,
  MAX_BLOCK_COLUMNS = 512,
  // The part of b's slab that is widened at once, and is still in the L2 cache when it is used.
  SLICE_COLUMNS = 128,
  // The rows of one step's own sums that wait in the L1 cache to be promoted.
  PROMOTED_ROWS = 8 * STRIP,
  // The rows of a panel whose lines of out are fetched together.
  WRITTEN_ROWS = 2 * STRIP,
  LINE_BYTES = LINE_FLOATS * sizeof(float),
};

typedef struct gemm_job {
  const blocked_gemm *gemm;
  int64_t block_rows, block_columns, row_blocks, column_blocks;
  int32_t workers;
  per_worker scratch;
} gemm_job;

typedef struct gemm_scratch {
  float *a;     // strips, laid out by load_a
  float *b;     // [panels, depth, PANEL]
  float *sums;  // [panels, rows, PANEL]
} gemm_scratch;

// The words that so many steps of K take in the scratch.
static int64_t words_of(const blocked_gemm *gemm, int64_t depth) {
  return gemm->pairs ? ja_ceil_div(depth, 2) : depth;
}

static gemm_scratch lay_out_scratch(const gemm_job *job, ja_arena *arena) {
  const int64_t depth = words_of(job->gemm, ja_min(job->gemm->depth, job->gemm->step));
  gemm_scratch scratch;
  scratch.a = take_floats(arena, job->block_rows * padded_stride(depth + LANES));
  scratch.b = take_floats(arena, ja_min(job->block_columns, SLICE_COLUMNS) * depth);
  scratch.sums = take_floats(arena, job->block_columns * job->block_rows);
  return scratch;
}

// Starts from the largest blocks, and cuts their longer side until the workers get equal shares.
static gemm_job lay_out(ja_target target, const blocked_gemm *gemm, ja_arena *arena) {
  const int64_t rows = gemm->out->shape[0], columns = gemm->out->shape[1];
  const double multiplies =
      (double)(rows + STRIP) * (double)(columns + PANEL) * (double)gemm->depth;
  gemm_job job = {.gemm = gemm, .workers = workers_for(target, multiplies)};
  int64_t row_cuts = ja_ceil_div(rows, MAX_BLOCK_ROWS);
  int64_t column_cuts = ja_ceil_div(columns, MAX_BLOCK_COLUMNS);
  for (;;) {
    job.block_rows = ja_round_up(ja_ceil_div(rows, row_cuts), STRIP);
    job.block_columns = ja_round_up(ja_ceil_div(columns, column_cuts), PANEL);
    job.row_blocks = ja_ceil_div(rows, job.block_rows);
    job.column_blocks = ja_ceil_div(columns, job.block_columns);
    const int64_t blocks = job.row_blocks * job.column_blocks;
    const bool balanced = 8 * (ja_round_up(blocks, job.workers) - blocks) <= blocks;
    if (balanced || ja_max(job.block_rows, job.block_columns) <= ja_max(PANEL, STRIP)) break;
    ++*(job.block_rows > job.block_columns ? &row_cuts : &column_cuts);
  }
  ja_arena one = {0};
  lay_out_scratch(&job, &one);
  job.scratch = take_per_worker(arena, &one, job.workers);
  return job;
}

// Adds the step that covers `depth` to the sums.
static void add_step(const blocked_gemm *gemm, panel_sums sums, strips a, float *b, span depth) {
  product step = {.out = {sums.data, PANEL},
                  .left = a,
                  .right = {b, PANEL},
                  .rows = sums.rows.count,
                  .columns = sums.columns.count,
                  .depth = words_of(gemm, depth.count)};
  if (!gemm->promote) {
    step.accumulate = depth.first > 0;
    (gemm->pairs ? ja_multiply_pairs : ja_multiply)(&step);
    return;
  }
  _Alignas(vec) float own[PROMOTED_ROWS * PANEL];
  step.out.data = own;
  for (int64_t i = 0; i < sums.rows.count; i += PROMOTED_ROWS) {
    step.left.data = a.data + i / STRIP * a.strip_stride;
    step.rows = ja_min(PROMOTED_ROWS, sums.rows.count - i);
    ja_multiply(&step);
    const panel_sums part = {sums.data + i * PANEL, {sums.rows.first + i, step.rows}, sums.columns};
    gemm->promote(gemm->args, part, own, depth.first / gemm->step);
  }
}

JA_INLINE void store_vector(ja_dtype dtype, bool of_pairs, char *row, int64_t index, int64_t size,
                            vec sums) {
#if JA_HAS_PAIRS
  if (dtype == JA_BF16 && of_pairs && index + LANES <= size) {
    *(unaligned_vec_u16 *)(row + 2 * index) = vec_round_pair_sums(sums);
    return;
  }
#endif
  (void)of_pairs;
  vec_store(dtype, row, index, size, sums);
}

JA_INLINE void store_sums(ja_dtype dtype, const blocked_gemm *gemm, panel_sums sums) {
  const bool of_pairs = gemm->pairs && !gemm->finish;
  const int64_t row_bytes = gemm->out->strides[0] * ja_dtype_bytes(dtype);
  char *row = row_of(gemm->out, sums.rows.first) + sums.columns.first * ja_dtype_bytes(dtype);
  for (int64_t i = 0; i < sums.rows.count; ++i, row += row_bytes) {
    JA_UNROLL
    for (int64_t j = 0; j < PANEL; j += LANES) {
      if (j >= sums.columns.count) break;
      store_vector(dtype, of_pairs, row, j, sums.columns.count, vec_get(sums.data + i * PANEL + j));
    }
  }
}

static void write_panel(const blocked_gemm *gemm, panel_sums sums) {
  if (gemm->finish) gemm->finish(gemm->args, sums);
  JA_SPECIALIZE(gemm->out->dtype, store_sums, gemm, sums);
}

// A few rows at a time, so that their lines of out arrive while they are multiplied, and their sums
// are written from the L1 cache.
static void add_last_step(const blocked_gemm *gemm, panel_sums sums, strips a, float *b,
                          span depth) {
  const int64_t element = ja_dtype_bytes(gemm->out->dtype);
  const bool starts_afresh = depth.first == 0 && !gemm->promote;
  for (int64_t i = 0; i < sums.rows.count; i += WRITTEN_ROWS) {
    const span rows = {sums.rows.first + i, ja_min(WRITTEN_ROWS, sums.rows.count - i)};
    for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
      const char *to = row_of(gemm->out, row) + sums.columns.first * element;
      for (int64_t byte = 0; byte < sums.columns.count * element; byte += LINE_BYTES) {
        __builtin_prefetch(to + byte, 1);
      }
    }
    const panel_sums part = {sums.data + (starts_afresh ? 0 : i * PANEL), rows, sums.columns};
    strips own = a;
    own.data += i / STRIP * a.strip_stride;
    add_step(gemm, part, own, b, depth);
    write_panel(gemm, part);
  }
}

// The panel that starts `offset` columns into a block.
static panel_sums panel_at(float *sums, span rows, span columns, int64_t offset) {
  return (panel_sums){sums + offset * rows.count,
                      rows,
                      {columns.first + offset, ja_min(PANEL, columns.count - offset)}};
}

static void compute_block(void *data, int64_t index, int32_t worker) {
  const gemm_job *job = data;
  const blocked_gemm *gemm = job->gemm;
  ja_arena arena = arena_of_worker(job->scratch, worker);
  const gemm_scratch scratch = lay_out_scratch(job, &arena);
  const span rows = block_at(index % job->row_blocks, job->block_rows, gemm->out->shape[0]);
  const span columns = block_at(index / job->row_blocks, job->block_columns, gemm->out->shape[1]);

  if (gemm->depth == 0 || gemm->promote)
    clear_floats(scratch.sums, job->block_rows * job->block_columns);
  for (int64_t k = 0; k < gemm->depth; k += gemm->step) {
    const span depth = {k, ja_min(gemm->step, gemm->depth - k)};
    const strips a =
        gemm->load_a(scratch.a, (slab){&gemm->a, rows.first, rows.count, k, depth.count});
    const slab b = {&gemm->b, columns.first, columns.count, k, depth.count};
    for (int64_t j = 0; j < columns.count; j += PANEL) {
      if (j % SLICE_COLUMNS == 0) gemm->load_b(scratch.b, part_of(b, j, SLICE_COLUMNS));
      float *panel = scratch.b + j % SLICE_COLUMNS * words_of(gemm, depth.count);
      const panel_sums sums = panel_at(scratch.sums, rows, columns, j);
      (k + depth.count < gemm->depth ? add_step : add_last_step)(gemm, sums, a, panel, depth);
    }
  }
  for (int64_t j = 0; gemm->depth == 0 && j < columns.count; j += PANEL) {
    write_panel(gemm, panel_at(scratch.sums, rows, columns, j));
  }
}

size_t ja_blocked_workspace(ja_target target, blocked_gemm gemm) {
  ja_arena arena = {0};
  lay_out(target, &gemm, &arena);
  return ja_arena_bytes(&arena);
}

ja_status ja_run_blocked(const ja_context *context, blocked_gemm gemm) {
  ja_arena arena = ja_arena_of(context);
  gemm_job job = lay_out(context->target, &gemm, &arena);
  (gemm.keeps_subnormals ? ja_run_with_subnormals : run_tasks)(
      context, compute_block, &job, job.row_blocks * job.column_blocks, job.workers);
  return ja_ok();
}
