// Stored MXFP4 is multiplied as int8, which is exact, where FP8 tensor cores would drop low bits.
// If a line's scales lie too far apart for that, a flag on the device hands the product to three
// more launches, in bf16. Otherwise those end at once.
#include "gpu/portable/gemm_fp4.h"
#include "gpu/gpu.h"
#include "gpu/hopper/gemm.h"
#include "gpu/portable/copy.h"
#include "hopper/gemm_quantized_params.h"

static ja_gpu_function dense_if = {.module = "hopper/gemm_if", .name = "ja_gemm_bf16_if"};

typedef struct layout {
  ja_fp4_layout stored;
  ja_operand out;
  ja_gemm_scaled_args integers;  // its operands share the memory of the bf16 values
  ja_tensor unfit;
} layout;

static ja_tensor integers_over(ja_tensor values) {
  values.dtype = JA_I8;
  return values;
}

static ja_tensor take_units(const ja_tensor *values, ja_arena *workspace) {
  const int64_t lines = values->shape[0];
  return (ja_tensor){JA_ARENA_ARRAY(workspace, float, lines), JA_F32, 2, {lines, 1}, {1, 0}};
}

static layout lay_out(const ja_gemm_fp4_args *args, ja_arena *workspace) {
  layout made = {.stored = ja_lay_out_fp4(args, workspace)};
  const ja_gemm_args *dense = &made.stored.dense;
  made.out = ja_place_operand(args->out, true, workspace);
  made.integers = (ja_gemm_scaled_args){.out = made.out.placed,
                                        .a = integers_over(dense->a),
                                        .b = integers_over(dense->b),
                                        .scaling = JA_SCALE_ROWS};
  made.integers.a_scale = take_units(&dense->a, workspace);
  made.integers.b_scale = take_units(&dense->b, workspace);
  made.unfit = (ja_tensor){JA_ARENA_ARRAY(workspace, uint32_t, 1), JA_I32, 1, {1}, {1}};
  return made;
}

static ja_status plan_fp4(ja_target target, const void *untyped, ja_plan *plan) {
  const ja_gemm_fp4_args *args = untyped;
  JA_TRY(ja_check_fp4_size(args));
  ja_arena workspace = {0};
  const layout at = lay_out(args, &workspace);
  JA_TRY(ja_hopper_gemm_scaled.plan(target, &at.integers, plan));
  plan->workspace_bytes = ja_arena_bytes(&workspace);
  return ja_ok();
}

static ja_status multiply_integers(const ja_gpu *gpu, const layout *at) {
  const ja_gemm_scaled_args *args = &at->integers;
  JA_TRY(ja_gpu_fill(gpu, &at->unfit, args->a.shape[1] > JA_MAX_INT8_DEPTH));
  JA_TRY(ja_gpu_mxfp4_to_int8(gpu, &args->a, &args->a_scale, &at->stored.a, &at->unfit));
  JA_TRY(ja_gpu_mxfp4_to_int8(gpu, &args->b, &args->b_scale, &at->stored.b, &at->unfit));
  return ja_hopper_enqueue_scaled(gpu, args, at->unfit.data);
}

static ja_status multiply_if_unfit(const ja_gpu *gpu, const layout *at) {
  const ja_gemm_args *dense = &at->stored.dense;
  ja_gemm_if_params params = {.condition = at->unfit.data};
  ja_gpu_grid grid;
  JA_TRY(ja_tile_gemm(gpu, &at->out.placed, &dense->a, &dense->b, &params.gemm, &grid));
  JA_TRY(ja_gpu_expand_mxfp4(gpu, &dense->a, &at->stored.a, params.condition));
  JA_TRY(ja_gpu_expand_mxfp4(gpu, &dense->b, &at->stored.b, params.condition));
  return ja_gpu_launch(gpu, &dense_if, grid, &params);
}

static ja_status enqueue_fp4(const ja_gpu *gpu, const void *args) {
  ja_arena workspace = gpu->workspace;
  const layout at = lay_out(args, &workspace);
  JA_TRY(ja_stage_in(gpu, &at.stored.a.data));
  JA_TRY(ja_stage_in(gpu, &at.stored.b.data));
  JA_TRY(multiply_integers(gpu, &at));
  JA_TRY(multiply_if_unfit(gpu, &at));
  return ja_stage_out(gpu, &at.out);
}

JA_GPU_KERNEL(ja_hopper_gemm_fp4, plan_fp4, enqueue_fp4);
