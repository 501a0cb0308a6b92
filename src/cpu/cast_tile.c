#include "cpu/cast_tile.h"

#include "cpu/gemm.h"
#include "cpu/subnormals.h"

enum { TILES_PER_TASK = ELEMENTS_PER_TASK / (JA_RUN * JA_RUN) };

typedef struct cast_job {
  cast work;
  int64_t tiles_across, tiles, tasks;
  int32_t workers;
  per_worker scratch;
} cast_job;

static matrix take_tile(ja_arena *arena) {
  const int64_t stride = padded_stride(JA_RUN);
  return (matrix){take_floats(arena, JA_RUN * stride), stride};
}

static cast_job lay_out(ja_target target, cast work, ja_arena *arena) {
  cast_job job = {.work = work, .tiles_across = ja_ceil_div(work.x->shape[1], JA_RUN)};
  job.tiles = ja_ceil_div(work.x->shape[0], JA_RUN) * job.tiles_across;
  job.tasks = ja_ceil_div(job.tiles, TILES_PER_TASK);
  job.workers = (int32_t)ja_min(target.threads, job.tasks);
  ja_arena one = {0};
  take_tile(&one);
  job.scratch = take_per_worker(arena, &one, job.workers);
  return job;
}

static void cast_one_way(const cast *work, bool by_columns, span rows, span columns,
                         matrix values) {
  const span lines = by_columns ? columns : rows, depth = by_columns ? rows : columns;
  const cast_tile tile = {
      by_columns, lines, {depth.first, ja_round_up(depth.count, JA_MX_BLOCK)}, values};
  if (lines.count % JA_MX_BLOCK != 0 || depth.count % JA_MX_BLOCK != 0)
    clear_floats(values.data, tile.depth.count * values.stride);
  const tensor_rows source = block_of(work->x, columns.first, columns.count);
  (by_columns ? ja_load_rows : ja_load_columns)(values, &source, rows.first, rows.count);
  work->function(work->args, &tile);
}

static void cast_tiles(void *data, int64_t index, int32_t worker) {
  const cast_job *job = data;
  const cast *work = &job->work;
  ja_arena arena = arena_of_worker(job->scratch, worker);
  const matrix values = take_tile(&arena);
  const span tiles = block_at(index, TILES_PER_TASK, job->tiles);
  for (int64_t tile = tiles.first; tile < end_of(tiles); ++tile) {
    const span rows = block_at(tile / job->tiles_across, JA_RUN, work->x->shape[0]);
    const span columns = block_at(tile % job->tiles_across, JA_RUN, work->x->shape[1]);
    if (work->by_columns) cast_one_way(work, true, rows, columns, values);
    if (work->by_rows) cast_one_way(work, false, rows, columns, values);
  }
}

size_t ja_cast_workspace(ja_target target, const ja_tensor *x) {
  ja_arena arena = {0};
  lay_out(target, (cast){.x = x}, &arena);
  return ja_arena_bytes(&arena);
}

void ja_run_cast(const ja_context *context, cast work) {
  ja_arena arena = ja_arena_of(context);
  cast_job job = lay_out(context->target, work, &arena);
  ja_run_with_subnormals(context, cast_tiles, &job, job.tasks, job.workers);
}

void ja_store_words(const ja_tensor *data, bool shuffled, span lines, span bytes,
                    const vec_i32 *words) {
  for (int64_t start = 0; start < bytes.count; start += sizeof(vec), words += LANES) {
    vec square[LANES];
    memcpy(square, words, sizeof square);
    vec_transpose(square);
    const int64_t count = ja_min(sizeof(vec), bytes.count - start);
    for (int64_t i = 0; i < lines.count; ++i) {
      uint8_t *to = data_byte_at(data, shuffled, lines.first + i, bytes.first + start);
      for (int64_t j = 0; j < count; j += PIECE)
        memcpy(to + (shuffled ? j * PIECE : j), (const char *)&square[i] + j, PIECE);
    }
  }
}
