// The GEMM that ends in a cross entropy's gradient. It takes bf16 that needs no copy.
#include "gpu/gpu.h"
#include "gpu/hopper/gemm.h"
#include "gpu/portable/gemm_layout.h"
#include "hopper/gemm_cross_entropy_params.h"
#include "jax_aiter/cross_entropy.h"

#define MODULE "hopper/gemm_cross_entropy"
#define ROW(kernel, transposed) [transposed] = {.module = MODULE, .name = #kernel},
static ja_gpu_function variants[] = {JA_GEMM_CROSS_ENTROPY_VARIANTS(ROW)};
static ja_gpu_function sum_rows = {.module = MODULE, .name = "ja_sum_exponentials"};

static ja_gemm_cross_entropy_params lay_out(const ja_gemm_cross_entropy_args *args,
                                            ja_arena *workspace) {
  const int64_t m = args->dlogits.shape[0], n = args->dlogits.shape[1];
  ja_gemm_cross_entropy_params params = {.dlogits = args->dlogits.data,
                                         .dlogits_stride = args->dlogits.strides[0],
                                         .loss = args->loss.data,
                                         .factors = args->factors.data,
                                         .dloss = args->dloss.data,
                                         .label_logits = args->label_logits.data,
                                         .labels = args->labels.data,
                                         .m = (int32_t)m,
                                         .n = (int32_t)n,
                                         .streams = ja_outgrows_l2(&args->dlogits)};
  params.tiles = JA_ARENA_ARRAY(workspace, ja_exponentials, m * ja_gemm_tiles(m, n).columns);
  params.shifts = JA_ARENA_ARRAY(workspace, float, m);
  params.flag = JA_ARENA_ARRAY(workspace, uint32_t, 1);
  return params;
}

static ja_status plan_fused(ja_target target, const void *untyped, ja_plan *plan) {
  (void)target;
  const ja_gemm_cross_entropy_args *args = untyped;
  if (args->x.dtype != JA_BF16) return ja_fail(JA_UNSUPPORTED, "hopper fuses only bf16");
  JA_TRY(ja_check_fusable(&(ja_gemm_args){0, args->dlogits, args->x, args->w}, &args->dlogits, 1));
  JA_TRY(ja_check_gemm_size(&args->dlogits, args->x.shape[1]));
  ja_arena workspace = {0};
  (void)lay_out(args, &workspace);
  plan->kernel = variants[ja_is_transposed(&args->w)].name;
  plan->workspace_bytes = ja_arena_bytes(&workspace);
  return ja_ok();
}

static ja_status enqueue_fused(const ja_gpu *gpu, const void *untyped) {
  const ja_gemm_cross_entropy_args *args = untyped;
  ja_arena workspace = gpu->workspace;
  ja_gemm_cross_entropy_params params = lay_out(args, &workspace);
  const ja_tensor w = ja_as_stored(&args->w);
  const ja_gpu_grid rows = {ja_ceil_div(params.m, JA_SUMMED_ROWS), JA_SUMMING_WARPS * gpu->wave, 0};
  ja_gpu_grid tiles;
  JA_TRY(ja_tile_gemm(gpu, &args->dlogits, &args->x, &w, &params.gemm, &tiles));
  for (int round = 0; round < 2; ++round) {
    params.is_second_round = round > 0;
    JA_TRY(ja_gpu_launch(gpu, &variants[ja_is_transposed(&args->w)], tiles, &params));
    JA_TRY(ja_gpu_launch(gpu, &sum_rows, rows, &params));
  }
  return ja_ok();
}

JA_GPU_KERNEL(ja_hopper_gemm_cross_entropy, plan_fused, enqueue_fused);
