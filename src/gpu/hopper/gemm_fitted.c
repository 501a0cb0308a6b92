// The launch plan of the 16-bit GEMM for any shape. A single product is a batch of one.
#include "core/gemm_batch.h"
#include "gpu/gpu.h"
#include "gpu/hopper/gemm.h"
#include "gpu/hopper/gemm_cost.h"
#include "gpu/portable/gemm_layout.h"
#include "hopper/gemm_fitted_params.h"

#define ROW(kernel, type, a_transposed, b_transposed) \
  [(type) == JA_F16][a_transposed][b_transposed] = {  \
      .module = "hopper/gemm_fitted", .name = #kernel, .starts_early = true},
static ja_gemm_variants variants = {JA_FITTED_VARIANTS(ROW)};

#define JOIN_ROW(kernel, type) \
  [(type) == JA_F16] = {.module = "hopper/gemm_join", .name = #kernel, .starts_early = true},
static ja_gpu_function joins[] = {JA_JOIN_VARIANTS(JOIN_ROW)};

enum { LINE_BYTES = 2 * JA_PANEL };

static ja_tensor batch_of_one(const ja_tensor *matrix) {
  return (ja_tensor){matrix->data,
                     matrix->dtype,
                     3,
                     {1, matrix->shape[0], matrix->shape[1]},
                     {0, matrix->strides[0], matrix->strides[1]}};
}

static ja_gemm_batched_args as_batch(const ja_gemm_args *args) {
  return (ja_gemm_batched_args){.out = batch_of_one(&args->out),
                                .a = batch_of_one(&args->a),
                                .b = batch_of_one(&args->b),
                                .alpha = 1};
}

static ja_status check(const ja_gemm_batched_args *args) {
  const ja_gemm_args first = ja_product_at(args, 0);
  if (ja_has_f32_operand(&first) || ja_is_skinny(&first) || first.a.shape[1] == 0) {
    return ja_fail(JA_UNSUPPORTED, "hopper takes only 16-bit operands, with many rows and a depth");
  }
  JA_TRY(ja_check_gemm_size(&first.out, first.a.shape[1]));
  const ja_gemm_params tiles = ja_gemm_tiles(first.out.shape[0], first.out.shape[1]);
  if (args->out.shape[0] > JA_MAX_PATCHES / ((int64_t)tiles.rows * tiles.columns)) {
    return ja_fail(JA_UNSUPPORTED, "the batch has over 2^30 tiles; split the call");
  }
  return ja_ok();
}

static bool is_transposed(const ja_tensor *batch) {
  const ja_tensor first = ja_matrix_at(batch, 0);
  return ja_is_transposed(&first);
}

// A plan has no device, so it takes the card for an H100.
static ja_gemm_problem problem_of(const ja_gemm_batched_args *args) {
  return (ja_gemm_problem){.products = args->out.shape[0],
                           .m = args->out.shape[1],
                           .n = args->out.shape[2],
                           .k = args->a.shape[2],
                           .a_transposed = is_transposed(&args->a),
                           .b_transposed = is_transposed(&args->b),
                           .f32_out = args->out.dtype == JA_F32,
                           .processors = JA_H100_PROCESSORS,
                           .most_part_bytes = INT64_MAX};
}

// ---- The workspace ----

typedef struct layout {
  ja_operand a, b, c, out;   // each with its contiguous axis last
  int32_t a_lines, b_lines;  // of each panel in a stage
  float *parts;
  ja_gpu_function *function;
} layout;

// What an axis only repeats is placed once.
static ja_tensor without_repeats(ja_tensor batch, int axis) {
  if (batch.strides[axis] == 0) batch.shape[axis] = 1;
  return batch;
}

static layout lay_out(const ja_gemm_batched_args *args, const ja_gemm_cut *cut,
                      ja_arena *workspace) {
  layout at = {
      .function =
          &variants[args->a.dtype == JA_F16][is_transposed(&args->a)][is_transposed(&args->b)]};
  at.a_lines = is_transposed(&args->a) ? JA_PANEL : cut->height;
  at.b_lines = is_transposed(&args->b) ? JA_PANEL : cut->width;
  at.a = ja_place_factors(&args->a, is_transposed(&args->a), false, workspace);
  at.b = ja_place_factors(&args->b, is_transposed(&args->b), false, workspace);
  if (args->beta != 0) {
    at.c = ja_place_operand(without_repeats(without_repeats(args->c, 0), 1), true, workspace);
  }
  at.out = ja_place_operand(args->out, true, workspace);
  at.parts = ja_arena_take(workspace, ja_part_bytes(cut));
  return at;
}

// ---- The parameters ----

static ja_status map_factor(ja_tensor_map *map, const ja_tensor *batch, int box_rows) {
  const ja_gpu_tiling tiling = {.data = batch->data,
                                .rank = 4,
                                .shape = {batch->shape[2], batch->shape[1], batch->shape[0], 1},
                                .strides = {1, batch->strides[1], batch->strides[0]},
                                .box = {JA_PANEL, box_rows, 1, 1}};
  return ja_gpu_tensor_map(map, &tiling);
}

// The map of `count` columns of tiles, each `width` wide, from column `first` of a result on.
static ja_status map_tiles(ja_tensor_map *map, const ja_tensor *batch, int64_t first, int64_t width,
                           int64_t count) {
  if (width == 0 || count == 0) return ja_ok();
  const int64_t bytes = ja_dtype_bytes(batch->dtype), halves = bytes / 2;
  const ja_gpu_tiling tiling = {
      .data = (char *)batch->data + first * bytes,
      .rank = 4,
      .shape = {width * halves, batch->shape[1], count, batch->shape[0]},
      .strides = {1, batch->strides[1] * halves, width * halves, batch->strides[0] * halves},
      .box = {JA_PANEL, JA_STORE_ROWS, 1, 1}};
  return ja_gpu_tensor_map(map, &tiling);
}

static ja_status map_all(ja_fitted_params *p, const layout *at) {
  const int64_t width = p->cut.width, tiles = p->result.n / width, rest = p->result.n % width;
  const int64_t part_rows = ja_part_bytes(&p->cut) / (width * (int64_t)sizeof(float));
  const ja_tensor parts = {at->parts, JA_F32, 3, {1, part_rows, width}, {0, width, 1}};
  JA_TRY(map_factor(&p->a_map, &at->a.placed, at->a_lines / p->cut.across));
  JA_TRY(map_factor(&p->b_map, &at->b.placed, at->b_lines / p->cut.down));
  JA_TRY(map_tiles(&p->inner, &at->out.placed, 0, width, tiles));
  JA_TRY(map_tiles(&p->edge, &at->out.placed, tiles * width, rest, 1));
  return map_tiles(&p->parts, &parts, 0, width, part_rows > 0);
}

static ja_fitted_matrices matrices_of(const ja_tensor *batch) {
  return (ja_fitted_matrices){batch->data, batch->shape[0] > 1 ? batch->strides[0] : 0,
                              batch->shape[1] > 1 ? batch->strides[1] : 0, batch->dtype};
}

static uint16_t mask_of(int32_t blocks, int32_t stride) {
  uint16_t mask = 0;
  for (int32_t i = 0; i < blocks; ++i) mask |= 1U << i * stride;
  return mask;
}

static ja_fitted_params params_of(const ja_gemm_batched_args *args, const ja_gemm_cut *cut,
                                  const layout *at) {
  const ja_gemm_problem problem = problem_of(args);
  const int32_t a_bytes = cut->height * LINE_BYTES;
  const int32_t b_bytes = ja_lines_of_b(&problem, cut->width) * LINE_BYTES;
  const int32_t stage_bytes = a_bytes + b_bytes;
  return (ja_fitted_params){
      .result = {.out = matrices_of(&at->out.placed),
                 .c = matrices_of(&at->c.placed),
                 .bias = args->bias.data,
                 .bias_type = args->bias.dtype,
                 .alpha = args->alpha,
                 .beta = args->beta,
                 .m = (int32_t)problem.m,
                 .n = (int32_t)problem.n},
      .cut = *cut,
      .a = {0, (uint32_t)a_bytes, at->a.placed.shape[0] > 1, mask_of(cut->across, cut->down)},
      .b = {(uint32_t)a_bytes, (uint32_t)b_bytes, at->b.placed.shape[0] > 1, mask_of(cut->down, 1)},
      .stages = ja_min32(JA_FITTED_RING_BYTES / stage_bytes, JA_FITTED_MAX_STAGES),
      .stage_bytes = stage_bytes,
      .streams = ja_outgrows_l2(&args->out)};
}

// ---- The launches ----

static ja_status join_parts(const ja_gpu *gpu, ja_dtype type, const ja_join_params *params) {
  const int64_t rows =
      (int64_t)params->cut.split * ja_patch_tiles(&params->cut) * params->cut.height;
  const ja_gpu_grid grid = {rows / JA_JOIN_ROWS, JA_JOIN_ROWS * gpu->wave, 0};
  return ja_gpu_launch(gpu, &joins[type == JA_F16], grid, params);
}

static ja_status enqueue_cut(const ja_gpu *gpu, const ja_gemm_batched_args *args,
                             const ja_gemm_cut *cut) {
  ja_arena workspace = gpu->workspace;
  const layout at = lay_out(args, cut, &workspace);
  ja_fitted_params params = params_of(args, cut, &at);
  JA_TRY(map_all(&params, &at));
  JA_TRY(ja_stage_in(gpu, &at.a));
  JA_TRY(ja_stage_in(gpu, &at.b));
  JA_TRY(ja_stage_in(gpu, &at.c));
  const ja_gpu_clusters grid = {
      ja_min32(ja_count_jobs(cut), ja_count_clusters(cut, gpu->processors)), ja_patch_tiles(cut),
      JA_HOPPER_THREADS, JA_HOPPER_SHARED_BYTES, JA_HOPPER_SHARED_BYTES};
  JA_TRY(ja_gpu_launch_clusters(gpu, at.function, grid, &params));
  JA_TRY(join_parts(gpu, args->a.dtype, &(ja_join_params){at.parts, params.result, *cut}));
  return ja_stage_out(gpu, &at.out);
}

static ja_status plan_batch(ja_target target, const void *args, ja_plan *plan) {
  (void)target;
  JA_TRY(check(args));
  const ja_gemm_problem problem = problem_of(args);
  const ja_gemm_cut cut = ja_choose_gemm_cut(&problem);
  ja_arena workspace = {0};
  plan->kernel = lay_out(args, &cut, &workspace).function->name;
  plan->workspace_bytes = ja_arena_bytes(&workspace);
  return ja_ok();
}

// A card with another number of SMs gets the best cut for it that fits the plan's workspace.
static ja_status enqueue_batch(const ja_gpu *gpu, const void *args) {
  ja_gemm_problem problem = problem_of(args);
  ja_gemm_cut cut = ja_choose_gemm_cut(&problem);
  if (gpu->processors != problem.processors) {
    problem.processors = gpu->processors;
    problem.most_part_bytes = ja_part_bytes(&cut);
    cut = ja_choose_gemm_cut(&problem);
  }
  return enqueue_cut(gpu, args, &cut);
}

JA_GPU_KERNEL(ja_hopper_gemm_batched, plan_batch, enqueue_batch);

static ja_status plan_one(ja_target target, const void *args, ja_plan *plan) {
  if (ja_is_skinny(args)) return ja_hopper_gemm_skinny.plan(target, args, plan);
  const ja_gemm_batched_args batch = as_batch(args);
  return plan_batch(target, &batch, plan);
}

static ja_status run_one(const ja_context *context, const void *args) {
  if (ja_is_skinny(args)) return ja_hopper_gemm_skinny.run(context, args);
  const ja_gemm_batched_args batch = as_batch(args);
  return ja_gpu_run(context, enqueue_batch, &batch);
}

const ja_kernel ja_hopper_gemm = {plan_one, run_one};
