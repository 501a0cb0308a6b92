#include "gpu/cdna/gemm_launch.h"
#include "gpu/gpu.h"
#include "gpu/portable/gemm_layout.h"

#define ROW(kernel, type, a_transposed, b_transposed) \
  [(type) == JA_F16][a_transposed][b_transposed] = {.module = "cdna/gemm", .name = #kernel},
static ja_gemm_variants variants = {JA_CDNA_GEMM_VARIANTS(ROW)};

ja_cdna_gemm_call ja_cdna_lay_out_gemm(const ja_gemm_args *args, int arch, ja_arena *workspace) {
  const ja_gemm_layout layout = ja_lay_out_gemm(args, variants, workspace);
  ja_cdna_gemm_call call = {layout.function, JA_UNSCALED, {layout.a, layout.b}, .out = layout.out};
  ja_cdna_describe_gemm(&call, arch, 2 * args->a.shape[1], workspace);
  return call;
}

static ja_status plan_gemm(ja_target target, const void *untyped, ja_plan *plan) {
  const ja_gemm_args *args = untyped;
  if (ja_is_skinny(args) || ja_has_f32_operand(args) || args->out.dtype == JA_F32) {
    return ja_fail(JA_UNSUPPORTED, "cdna takes only many rows, of 16-bit types");
  }
  ja_arena workspace = {0};
  const ja_cdna_gemm_call call = ja_cdna_lay_out_gemm(args, target.arch, &workspace);
  return ja_cdna_plan_gemm(&call, &workspace, plan);
}

static ja_status enqueue_gemm(const ja_gpu *gpu, const void *args) {
  ja_arena workspace = gpu->workspace;
  const ja_cdna_gemm_call call = ja_cdna_lay_out_gemm(args, gpu->arch, &workspace);
  return ja_cdna_launch_gemm(gpu, &call);
}

JA_GPU_KERNEL(ja_cdna_gemm, plan_gemm, enqueue_gemm);
