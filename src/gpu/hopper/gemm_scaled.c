#include "gpu/gpu.h"
#include "gpu/hopper/gemm.h"
#include "gpu/portable/gemm_layout.h"
#include "hopper/gemm_quantized_params.h"

enum { TYPES = JA_F8_E4M3FNUZ - JA_I8 + 1 };

#define ROW(kernel, scaling, a, b) \
  [scaling][(a)-JA_I8][(b)-JA_I8] = {.module = "hopper/gemm_scaled", .name = #kernel},
static ja_gpu_function variants[][TYPES][TYPES] = {
    [JA_SCALE_FOLDED][JA_F8_E5M2 - JA_I8][JA_F8_E5M2 - JA_I8] = {.module = "hopper/gemm_folded",
                                                                 .name = "ja_gemm_folded"},
    [JA_SCALE_ROWS][0][0] = {.module = "hopper/gemm_int8", .name = "ja_gemm_rows_i8"},
    JA_GEMM_SCALED_VARIANTS(ROW)};

typedef struct placed_scales {
  ja_operand operand;  // as it is stored, with its contiguous axis last
  ja_gemm_scales scales;
} placed_scales;

typedef struct layout {
  ja_operand a, b, out;
  placed_scales a_scale, b_scale;
  ja_gpu_function *function;
} layout;

// How a kernel reads some scales: one at a time, or in vectors along the lines or the runs.
typedef enum reading { SINGLY, ALONG_LINES, ALONG_RUNS } reading;

static placed_scales place_scales(const ja_tensor *scale, reading how, ja_arena *workspace) {
  if (how == SINGLY)
    return (placed_scales){.scales = {scale->data, scale->strides[0], scale->strides[1]}};
  const ja_operand operand =
      ja_place_operand(how == ALONG_LINES ? ja_swap_axes(*scale) : *scale, true, workspace);
  const int64_t stride = operand.placed.strides[0];
  return (placed_scales){
      operand,
      {operand.placed.data, how == ALONG_LINES ? 1 : stride, how == ALONG_LINES ? stride : 1}};
}

static reading reading_of_a(const ja_gemm_scaled_args *args) {
  if (args->scaling == JA_SCALE_ROWS) return SINGLY;
  const bool lines_contiguous = args->a_scale.strides[0] == 1;
  return args->scaling == JA_SCALE_FOLDED || lines_contiguous ? ALONG_LINES : ALONG_RUNS;
}

static layout lay_out(const ja_gemm_scaled_args *args, ja_arena *workspace) {
  layout made;
  made.a = ja_place_operand(args->a, true, workspace);
  made.b = ja_place_operand(args->b, true, workspace);
  made.out = ja_place_operand(args->out, true, workspace);
  made.a_scale = place_scales(&args->a_scale, reading_of_a(args), workspace);
  made.b_scale = place_scales(&args->b_scale,
                              args->scaling == JA_SCALE_FOLDED ? ALONG_LINES : SINGLY, workspace);
  made.function = &variants[args->scaling][args->a.dtype - JA_I8][args->b.dtype - JA_I8];
  return made;
}

static ja_status plan_scaled(ja_target target, const void *untyped, ja_plan *plan) {
  (void)target;
  const ja_gemm_scaled_args *args = untyped;
  JA_TRY(ja_check_gemm_size(&args->out, args->a.shape[1]));
  if (args->out.dtype == JA_F32 || args->a.shape[1] == 0) {
    return ja_fail(JA_UNSUPPORTED, "hopper needs a 16-bit result, and a K above 0");
  }
  ja_arena workspace = {0};
  plan->kernel = lay_out(args, &workspace).function->name;
  plan->workspace_bytes = ja_arena_bytes(&workspace);
  return plan->kernel ? ja_ok() : ja_fail(JA_UNSUPPORTED, "hopper does not multiply e4m3fnuz");
}

ja_status ja_hopper_enqueue_scaled(const ja_gpu *gpu, const ja_gemm_scaled_args *given,
                                   const uint32_t *unless) {
  ja_arena workspace = gpu->workspace;
  const layout at = lay_out(given, &workspace);
  const ja_tensor a = ja_in_pairs(&at.a), b = ja_in_pairs(&at.b);
  ja_gemm_scaled_params params = {
      .a_scale = at.a_scale.scales,
      .b_scale = at.b_scale.scales,
      .bias = given->bias.data,
      .bias_type = given->bias.dtype,
      .out_type = given->out.dtype,
      .m = (int32_t)given->out.shape[0],
      .n = (int32_t)given->out.shape[1],
      .unless = unless,
  };
  ja_gpu_grid grid;
  JA_TRY(ja_tile_gemm(gpu, &at.out.placed, &a, &b, &params.gemm, &grid));
  JA_TRY(ja_stage_in(gpu, &at.a));
  JA_TRY(ja_stage_in(gpu, &at.b));
  JA_TRY(ja_stage_in(gpu, &at.a_scale.operand));
  JA_TRY(ja_stage_in(gpu, &at.b_scale.operand));
  JA_TRY(ja_gpu_launch(gpu, at.function, grid, &params));
  return ja_stage_out(gpu, &at.out);
}

static ja_status enqueue_scaled(const ja_gpu *gpu, const void *args) {
  return ja_hopper_enqueue_scaled(gpu, args, NULL);
}

JA_GPU_KERNEL(ja_hopper_gemm_scaled, plan_scaled, enqueue_scaled);
