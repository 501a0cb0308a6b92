#include "gpu/gpu.h"
#include "gpu/portable/gemm_layout.h"
#include "gpu/portable/gemm_plans.h"
#include "gpu/portable/rows.h"

#define ROW(kernel, type, tokens, transposed)                         \
  [(type) == JA_F16][(tokens) > JA_SKINNY_FEW_TOKENS][transposed] = { \
      .module = "portable/gemm_skinny", .name = #kernel},
static ja_gemm_variants variants = {JA_SKINNY_VARIANTS(ROW)};

static ja_gemm_layout lay_out(const ja_gemm_args *args, ja_arena *workspace) {
  const bool many = args->a.shape[0] > JA_SKINNY_FEW_TOKENS;
  ja_gemm_layout layout = ja_lay_out_skinny(args, true, workspace);
  layout.function = &variants[args->a.dtype == JA_F16][many][ja_is_transposed(&args->b)];
  return layout;
}

static ja_status plan_skinny(ja_target target, const void *args, ja_plan *plan) {
  (void)target;
  return ja_plan_gemm(args, lay_out, plan);
}

// The rows are spread over all processors, and spare waves split K.
ja_gpu_grid ja_cut_skinny(const ja_gpu *gpu, int64_t products, bool b_transposed,
                          ja_skinny_params *params) {
  const int64_t max_waves = JA_SKINNY_WAVES(params->m);
  const int64_t row_groups = ja_ceil_div(params->n, JA_SKINNY_ROWS);
  const int64_t each = ja_ceil_div(products * row_groups, gpu->processors);
  // The groups of a block share the tokens in L1, and make longer runs of transposed weights. Where
  // neither counts, smaller blocks spread more evenly, two to a processor.
  const bool apart = params->m <= JA_SKINNY_FEW_TOKENS && !b_transposed;
  const int64_t groups = apart ? 1 : ja_min(ja_min(each, row_groups), max_waves);
  const int64_t splits = ja_min(max_waves / (apart ? ja_min(each, 2) : groups),
                                ja_ceil_div(params->k, JA_SKINNY_STEP));
  params->groups = (uint32_t)groups;
  params->splits = (uint32_t)splits;
  return (ja_gpu_grid){ja_ceil_div(row_groups, groups), (int)(groups * splits) * gpu->wave,
                       (int)max_waves * JA_SKINNY_WAVE_BYTES};
}

static ja_status enqueue_skinny(const ja_gpu *gpu, const void *untyped) {
  const ja_gemm_args *args = untyped;
  ja_arena workspace = gpu->workspace;
  const ja_gemm_layout layout = lay_out(args, &workspace);
  ja_skinny_params params = {
      .out = ja_rows_of(&layout.out.placed),
      .a = ja_rows_of(&layout.a.placed),
      .b = ja_rows_of(&layout.b.placed),
      .m = (int32_t)args->out.shape[0],
      .n = (int32_t)args->out.shape[1],
      .k = (int32_t)args->a.shape[1],
      .out_type = args->out.dtype,
  };
  const ja_gpu_grid grid = ja_cut_skinny(gpu, 1, ja_is_transposed(&args->b), &params);
  return ja_launch_gemm(gpu, &layout, grid, &params);
}

JA_GPU_KERNEL(ja_portable_gemm_skinny, plan_skinny, enqueue_skinny);
