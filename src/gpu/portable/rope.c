#include "jax_aiter/rope.h"

#include "gpu/gpu.h"
#include "gpu/portable/rows.h"

#define ROW(kernel, type, aligned) \
  [JA_VARIANT(type, aligned)] = {.module = "portable/rope", .name = #kernel, .starts_early = true},
static ja_gpu_function variants[] = {JA_ROPE_VARIANTS(ROW)};
static ja_gpu_function fill_tables = {.module = "portable/rope", .name = "ja_fill_rope_tables"};

static ja_gpu_function *choose(const ja_rope_args *args) {
  const bool aligned = ja_in_packets(&args->x) && ja_in_packets(&args->out) &&
                       ja_in_packets(&args->cos) && ja_in_packets(&args->sin);
  return &variants[JA_VARIANT(args->x.dtype, aligned)];
}

static ja_status plan_rope(ja_target target, const void *untyped, ja_plan *plan) {
  (void)target;
  const ja_rope_args *args = untyped;
  if (args->x.shape[2] * args->x.shape[3] > INT32_MAX) {
    return ja_fail(JA_UNSUPPORTED, "a token has 2^31 features or more; split its heads");
  }
  plan->kernel = choose(args)->name;
  return ja_ok();
}

static ja_status enqueue_rope(const ja_gpu *gpu, const void *untyped) {
  const ja_rope_args *args = untyped;
  const int64_t *shape = args->x.shape;
  const int64_t pairs = args->cos.shape[1], passing = shape[3] - 2 * pairs;
  const int64_t rotary_units = ja_ceil_div(pairs, JA_PACKET);
  const int64_t units = rotary_units + ja_ceil_div(passing, 2 * JA_PACKET);
  ja_rope_params params = {
      .out = ja_heads_of(&args->out),
      .x = ja_heads_of(&args->x),
      .cos = ja_rows_of(&args->cos),
      .sin = ja_rows_of(&args->sin),
      .positions = args->positions.data,
      .position_strides = {args->positions.strides[0], args->positions.strides[1]},
      .tokens = shape[1],
      .table_rows = args->cos.shape[0],
      .pairs = pairs,
      .passing = passing,
      .rotary_start = args->nope_first ? passing : 0,
      .pass_start = args->nope_first ? 0 : 2 * pairs,
      .rotary_units = (uint32_t)rotary_units,
      .units = (uint32_t)units,
      .sin_sign = args->transposed ? -1 : 1,
      .interleaved = args->interleaved,
  };
  const ja_gpu_grid grid = ja_cover_rows(&params.grid, shape[0] * shape[1], shape[2] * units);
  return ja_gpu_launch(gpu, choose(args), grid, &params);
}

static ja_status plan_tables(ja_target target, const void *args, ja_plan *plan) {
  (void)target, (void)args;
  plan->kernel = fill_tables.name;
  return ja_ok();
}

static ja_status enqueue_tables(const ja_gpu *gpu, const void *untyped) {
  const ja_rope_tables_args *args = untyped;
  ja_rope_tables_params params = {
      .cos = ja_rows_of(&args->cos),
      .sin = ja_rows_of(&args->sin),
      .frequencies = ja_rows_of(&args->frequencies),
      .amplitude = args->amplitude,
  };
  const ja_gpu_grid grid = ja_cover_rows(&params.grid, args->cos.shape[0], args->cos.shape[1]);
  return ja_gpu_launch(gpu, &fill_tables, grid, &params);
}

JA_GPU_KERNEL(ja_portable_rope, plan_rope, enqueue_rope);
JA_GPU_KERNEL(ja_portable_rope_tables, plan_tables, enqueue_tables);
