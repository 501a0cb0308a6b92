#include "gpu/gpu.h"
#include "gpu/portable/gemm_layout.h"
#include "gpu/portable/gemm_plans.h"
#include "gpu/portable/rows.h"
#include "portable/gemm_params.h"

#define ROW(kernel, type, a_transposed, b_transposed) \
  [(type) == JA_F16][a_transposed][b_transposed] = {.module = "portable/gemm", .name = #kernel},
static ja_gemm_variants variants = {JA_PORTABLE_GEMM_VARIANTS(ROW)};

// From this N on, blocks of 128 columns fill an NVIDIA GPU, and read many tokens far less often.
enum { WIDE = 128 * JA_PORTABLE_GEMM_N };

bool ja_suits_skinny(ja_backend backend, const ja_gemm_args *args) {
  const bool fills_blocks = backend == JA_BACKEND_CUDA &&
                            args->out.shape[0] > JA_SKINNY_FEW_TOKENS && args->out.shape[1] >= WIDE;
  return ja_is_skinny(args) && !fills_blocks;
}

// The kernel that serves a call better than this one, if any does.
static const ja_kernel *specialist(ja_target target, const ja_gemm_args *args) {
  if (ja_has_f32_operand(args)) return &ja_portable_gemm_f32;
  return ja_suits_skinny(target.backend, args) ? &ja_portable_gemm_skinny : NULL;
}

static ja_gemm_layout lay_out(const ja_gemm_args *args, ja_arena *workspace) {
  return ja_lay_out_gemm(args, variants, workspace);
}

static ja_status plan_gemm(ja_target target, const void *args, ja_plan *plan) {
  const ja_kernel *other = specialist(target, args);
  return other ? other->plan(target, args, plan) : ja_plan_gemm(args, lay_out, plan);
}

static ja_status enqueue_gemm(const ja_gpu *gpu, const void *untyped) {
  const ja_gemm_args *args = untyped;
  ja_arena workspace = gpu->workspace;
  const ja_gemm_layout layout = lay_out(args, &workspace);
  const ja_portable_gemm_params params = {
      .out = ja_rows_of(&layout.out.placed),
      .a = ja_rows_of(&layout.a.placed),
      .b = ja_rows_of(&layout.b.placed),
      .m = (int32_t)args->out.shape[0],
      .n = (int32_t)args->out.shape[1],
      .k = (int32_t)args->a.shape[1],
      .f32_out = args->out.dtype == JA_F32,
  };
  const ja_gpu_grid grid = {
      ja_ceil_div(params.m, JA_PORTABLE_GEMM_M) * ja_ceil_div(params.n, JA_PORTABLE_GEMM_N),
      JA_PORTABLE_GEMM_WAVES * gpu->wave, JA_PORTABLE_GEMM_SHARED_BYTES};
  return ja_launch_gemm(gpu, &layout, grid, &params);
}

static ja_status run_gemm(const ja_context *context, const void *args) {
  const ja_kernel *other = specialist(context->target, args);
  return other ? other->run(context, args) : ja_gpu_run(context, enqueue_gemm, args);
}

const ja_kernel ja_portable_gemm = {plan_gemm, run_gemm};
