#include "gpu/portable/gemm_layout.h"

#include "core/tensor.h"
#include "portable/gemm_skinny_params.h"

// Kernels keep coordinates and tile numbers in 32 bits.
enum { MAX_LENGTH = INT32_MAX - 1024 };
static const int64_t MAX_OUTPUTS = INT64_C(1) << 44;

bool ja_is_transposed(const ja_tensor *matrix) {
  return matrix->strides[1] != 1 && matrix->strides[0] <= 1;
}

bool ja_has_f32_operand(const ja_gemm_args *args) {
  return args->a.dtype == JA_F32 || args->b.dtype == JA_F32;
}

bool ja_is_skinny(const ja_gemm_args *args) {
  return !ja_has_f32_operand(args) && args->a.shape[0] <= JA_SKINNY_MAX_TOKENS &&
         args->a.shape[1] > 0;
}

ja_tensor ja_as_stored(const ja_tensor *matrix) {
  return ja_is_transposed(matrix) ? ja_swap_axes(*matrix) : *matrix;
}

ja_operand ja_place_factors(const ja_tensor *batch, bool transposed, bool whole_vectors,
                            ja_arena *workspace) {
  ja_tensor stored = transposed ? ja_swap_axes(*batch) : *batch;
  if (stored.strides[0] == 0) stored.shape[0] = 1;
  return ja_place_operand(stored, whole_vectors, workspace);
}

static ja_gemm_layout place(const ja_gemm_args *args, ja_tensor a, bool whole_vectors,
                            ja_arena *workspace) {
  ja_gemm_layout layout = {0};
  layout.a = ja_place_operand(a, whole_vectors, workspace);
  layout.b = ja_place_operand(ja_as_stored(&args->b), whole_vectors, workspace);
  layout.out = ja_place_operand(args->out, true, workspace);
  return layout;
}

ja_gemm_layout ja_lay_out_skinny(const ja_gemm_args *args, bool whole_vectors,
                                 ja_arena *workspace) {
  return place(args, args->a, whole_vectors, workspace);
}

ja_gemm_layout ja_lay_out_gemm(const ja_gemm_args *args, ja_gemm_variants variants,
                               ja_arena *workspace) {
  ja_gemm_layout layout = place(args, ja_as_stored(&args->a), true, workspace);
  layout.function =
      &variants[args->a.dtype == JA_F16][ja_is_transposed(&args->a)][ja_is_transposed(&args->b)];
  return layout;
}

ja_status ja_check_gemm_size(const ja_tensor *out, int64_t depth) {
  if (ja_max(ja_max(out->shape[0], out->shape[1]), depth) > MAX_LENGTH ||
      ja_elements(out) > MAX_OUTPUTS) {
    return ja_fail(JA_UNSUPPORTED,
                   "M, N and K must be at most %d, and M N at most 2^44; split the call",
                   MAX_LENGTH);
  }
  return ja_ok();
}

ja_status ja_plan_gemm(const ja_gemm_args *args, ja_gemm_lay_out *lay_out, ja_plan *plan) {
  ja_arena workspace = {0};
  plan->kernel = lay_out(args, &workspace).function->name;
  plan->workspace_bytes = ja_arena_bytes(&workspace);
  return ja_check_gemm_size(&args->out, args->a.shape[1]);
}

ja_status ja_launch_gemm(const ja_gpu *gpu, const ja_gemm_layout *layout, ja_gpu_grid grid,
                         const void *params) {
  JA_TRY(ja_stage_in(gpu, &layout->a));
  JA_TRY(ja_stage_in(gpu, &layout->b));
  JA_TRY(ja_gpu_launch(gpu, layout->function, grid, params));
  return ja_stage_out(gpu, &layout->out);
}
