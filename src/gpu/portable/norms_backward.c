// The backward pass of RMSNorm and LayerNorm. Rows that fit the registers take one launch, and
// longer ones are measured first. A last launch adds up the blocks' shares of dgamma and dbeta.
#include "gpu/gpu.h"
#include "gpu/portable/norms.h"
#include "gpu/portable/sweep.h"

// Each is RMSNorm's kernel, and then LayerNorm's.
typedef struct variant {
  ja_gpu_function whole[2], measure[2], strips[2];
} variant;

// Blocks that start early may crowd some SMs, where the kernel leaves them the registers for it.
#define FUNCTION(kernel, early) \
  { .module = "portable/norm_backward", .name = (kernel), .starts_early = (early) }
#define BOTH(suffix, early)                               \
  {                                                       \
    FUNCTION("ja_rms_norm_backward_" suffix, early),      \
        FUNCTION("ja_layer_norm_backward_" suffix, early) \
  }
#define ROW(suffix, type, aligned)                                                     \
  [JA_VARIANT(type, aligned)] = {BOTH(#suffix, true), BOTH(#suffix "_measure", false), \
                                 BOTH(#suffix "_strips", false)},
#define WIDE_ROW(suffix, type, aligned) [JA_VARIANT(type, aligned)] = BOTH(#suffix "_wide", false),
static variant variants[] = {JA_NORM_BACKWARD_VARIANTS(ROW)};
static ja_gpu_function wide_variants[JA_COUNT(variants)][2] = {JA_NORM_WIDE_VARIANTS(WIDE_ROW)};
static ja_gpu_function sum_partials = FUNCTION("ja_sum_partials", true);

// The workspace has partial sums for more blocks than any GPU holds at once, within a budget.
enum { MAX_GROUPS = 2048, PARTIALS_BUDGET = 1 << 23 };

// Every thread of a strip adds up all the pieces of its row.
enum { MAX_PIECES = 32 };

enum { THREAD_COLUMNS = JA_NORM_BACKWARD_KEPT * JA_PACKET };
enum { CHUNK_WIDTH = JA_NORM_MAX_THREADS * THREAD_COLUMNS };

typedef struct layout {
  ja_gpu_function *measure, *function;  // the first is null for whole rows
  int64_t strips;
  ja_norm_backward_params params;  // with as many groups as the workspace allows
} layout;

bool ja_norm_backward_is_aligned(const ja_norm_backward_call *call) {
  const ja_layer_norm_backward_args *args = &call->args;
  return ja_in_packets(&args->x) && ja_in_packets(&args->dout) && ja_in_packets(&args->dsum) &&
         ja_in_packets(&args->gamma) && ja_in_packets(&args->dx);
}

static layout lay_out(const ja_norm_backward_call *call, ja_arena *workspace) {
  const ja_layer_norm_backward_args *args = &call->args;
  const int64_t rows = args->x.shape[0], width = args->x.shape[1];
  variant *chosen = &variants[JA_VARIANT(args->x.dtype, ja_norm_backward_is_aligned(call))];
  ja_gpu_function *wide = &wide_variants[chosen - variants][call->centers];
  layout made = {
      .strips = 1,
      .params = {.dx = ja_rows_of(&args->dx),
                 .dout = ja_rows_of(&args->dout),
                 .dsum = ja_rows_of(&args->dsum),
                 .x = ja_rows_of(&args->x),
                 .mean = args->mean.data,
                 .shape = ja_norm_shape_of(&args->x, &args->gamma, args->epsilon, JA_BLOCK),
                 .gamma_offset = call->gamma_offset},
  };
  ja_norm_backward_params *params = &made.params;
  if (width <= CHUNK_WIDTH) {
    made.function = &chosen->whole[call->centers];
    params->shape.row_threads = ja_threads_to_keep(width, JA_NORM_BACKWARD_KEPT);
  } else if (wide->name && width <= CHUNK_WIDTH / JA_NORM_BACKWARD_KEPT * JA_NORM_WIDE_KEPT) {
    made.function = wide;
    params->shape.row_threads = ja_threads_to_keep(width, JA_NORM_WIDE_KEPT);
  } else {
    made.measure = &chosen->measure[call->centers];
    made.function = &chosen->strips[call->centers];
    made.strips = ja_ceil_div(width, (int64_t)JA_BLOCK * THREAD_COLUMNS);
    params->piece_width = ja_piece_width(&args->x, CHUNK_WIDTH, MAX_PIECES);
    params->pieces = (uint32_t)ja_ceil_div(width, params->piece_width);
    params->sums = JA_ARENA_ARRAY(workspace, float, rows * params->pieces * JA_NORM_SUMS);
  }

  const int64_t stride = ja_round_up(width, JA_PACKET);
  const int64_t most = ja_min(MAX_GROUPS, ja_max(PARTIALS_BUDGET / stride, 1));
  params->groups = (uint32_t)ja_min(ja_norm_grid(rows, params->shape.row_threads).blocks, most);
  for (int i = 0; i <= call->centers; ++i) {
    params->partials[i] =
        (ja_rows){JA_ARENA_ARRAY(workspace, float, params->groups *stride), stride};
  }
  return made;
}

ja_norm_backward_params ja_norm_backward_params_of(const ja_norm_backward_call *call,
                                                   ja_arena workspace) {
  return lay_out(call, &workspace).params;
}

static ja_status plan_call(ja_norm_backward_call call, ja_plan *plan) {
  ja_arena workspace = {0};
  plan->kernel = lay_out(&call, &workspace).function->name;
  plan->workspace_bytes = ja_arena_bytes(&workspace);
  return ja_ok();
}

// With few rows to add, a block takes more columns.
ja_status ja_launch_norm_sums(const ja_gpu *gpu, const ja_norm_backward_call *call,
                              const ja_norm_backward_params *summed) {
  enum { ROWS_PER_THREAD = 8 };
  uint32_t column_bits = 0;
  while (1 << column_bits < JA_SUM_COLUMNS ||
         (1 << column_bits < JA_SUM_THREADS &&
          summed->groups << column_bits < ROWS_PER_THREAD * JA_SUM_THREADS)) {
    ++column_bits;
  }
  const int64_t blocks_each = ja_ceil_div(summed->shape.width, 1 << column_bits);
  const ja_sum_partials_params params = {
      .out = {call->args.dgamma.data, call->args.dbeta.data},
      .out_types = {call->args.dgamma.dtype, call->args.dbeta.dtype},
      .partials = {summed->partials[0], summed->partials[1]},
      .width = summed->shape.width,
      .rows = summed->groups,
      .column_bits = column_bits,
      .blocks_each = (uint32_t)blocks_each,
  };
  const ja_gpu_grid grid = {blocks_each * (1 + call->centers), JA_SUM_THREADS, 0};
  return ja_gpu_launch(gpu, &sum_partials, grid, &params);
}

static ja_status enqueue_call(const ja_gpu *gpu, ja_norm_backward_call call) {
  ja_arena workspace = gpu->workspace;
  layout made = lay_out(&call, &workspace);
  ja_norm_backward_params *params = &made.params;
  if (made.measure) {
    ja_norm_backward_params measuring = *params;
    measuring.shape.row_threads = JA_NORM_MAX_THREADS;
    const ja_gpu_grid pieces = {params->shape.rows * params->pieces, JA_NORM_MAX_THREADS, 0};
    JA_TRY(ja_gpu_launch(gpu, made.measure, pieces, &measuring));
  }

  ja_gpu_grid grid = ja_norm_grid(params->shape.rows, params->shape.row_threads);
  const int resident = gpu->processors * (JA_NORM_BACKWARD_RESIDENT_THREADS / grid.threads);
  params->groups = (uint32_t)ja_min(params->groups, ja_max(resident / made.strips, 1));
  grid.blocks = params->groups * made.strips;
  JA_TRY(ja_gpu_launch(gpu, made.function, grid, params));
  return ja_launch_norm_sums(gpu, &call, params);
}

static ja_status plan_rms(ja_target target, const void *args, ja_plan *plan) {
  (void)target;
  return plan_call(ja_rms_norm_backward_call(args), plan);
}

static ja_status plan_layer(ja_target target, const void *args, ja_plan *plan) {
  (void)target;
  return plan_call(ja_layer_norm_backward_call(args), plan);
}

static ja_status enqueue_rms(const ja_gpu *gpu, const void *args) {
  return enqueue_call(gpu, ja_rms_norm_backward_call(args));
}

static ja_status enqueue_layer(const ja_gpu *gpu, const void *args) {
  return enqueue_call(gpu, ja_layer_norm_backward_call(args));
}

JA_GPU_KERNEL(ja_portable_rms_norm_backward, plan_rms, enqueue_rms);
JA_GPU_KERNEL(ja_portable_layer_norm_backward, plan_layer, enqueue_layer);
