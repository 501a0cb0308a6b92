// The GEMMs that end in SwiGLU. They take what needs no copy, and leave the rest to separate calls.
#include "jax_aiter/gemm_swiglu.h"

#include "gpu/gpu.h"
#include "gpu/hopper/gemm.h"
#include "gpu/portable/gemm_layout.h"
#include "hopper/gemm_swiglu_params.h"

typedef struct variant {
  ja_gpu_function forward, backward;
} variant;

#define FUNCTION(kernel) \
  { .module = "hopper/gemm_swiglu", .name = #kernel, .starts_early = true }
#define ROW(forward, backward, type, transposed) \
  [(type) == JA_F16][transposed] = {FUNCTION(forward), FUNCTION(backward)},
static variant variants[2][2] = {JA_SWIGLU_VARIANTS(ROW)};

static variant *choose(const ja_tensor *weights) {
  return &variants[weights->dtype == JA_F16][ja_is_transposed(weights)];
}

// `product` has the shape of the call's outputs. `rows` are all its tensors of that shape.
static ja_status check(const ja_gemm_args *product, const ja_tensor *rows, size_t count) {
  JA_TRY(ja_check_fusable(product, rows, count));
  ja_tensor both = product->out;  // gates and ups
  both.shape[1] *= 2;
  return ja_check_gemm_size(&both, product->a.shape[1]);
}

static ja_status map_strips(ja_tensor_map *map, const ja_tensor *tensor) {
  return ja_present(tensor) ? ja_map_tensor(map, tensor, JA_STORE_ROWS) : ja_ok();
}

static ja_status plan_forward(ja_target target, const void *untyped, ja_plan *plan) {
  (void)target;
  const ja_gemm_swiglu_args *args = untyped;
  const ja_tensor rows[] = {args->hidden, args->gate, args->up};
  JA_TRY(check(&(ja_gemm_args){0, args->hidden, args->x, args->w_gate}, rows, JA_COUNT(rows)));
  if (choose(&args->w_up) != choose(&args->w_gate) ||
      !ja_in_reach(ja_as_stored(&args->w_up), false)) {
    return ja_fail(JA_UNSUPPORTED, "hopper fuses only aligned weights that lie alike");
  }
  plan->kernel = choose(&args->w_gate)->forward.name;
  return ja_ok();
}

static ja_status enqueue_forward(const ja_gpu *gpu, const void *untyped) {
  const ja_gemm_swiglu_args *args = untyped;
  const ja_tensor w_gate = ja_as_stored(&args->w_gate), w_up = ja_as_stored(&args->w_up);
  ja_swiglu_params params = {.has_gate_and_up = ja_present(&args->gate),
                             .streams = ja_outgrows_l2(&args->hidden)};
  ja_gpu_grid grid;
  JA_TRY(ja_tile_factors(gpu, &args->x, &w_gate, 2 * args->hidden.shape[1], &params.gemm, &grid));
  JA_TRY(ja_map_tensor(&params.w_up, &w_up, JA_PANEL));
  JA_TRY(map_strips(&params.gemm.out, &args->hidden));
  JA_TRY(map_strips(&params.gate, &args->gate));
  JA_TRY(map_strips(&params.up, &args->up));
  return ja_gpu_launch(gpu, &choose(&args->w_gate)->forward, grid, &params);
}

static ja_status plan_backward(ja_target target, const void *untyped, ja_plan *plan) {
  (void)target;
  const ja_gemm_swiglu_backward_args *args = untyped;
  const ja_gemm_args product = {0, args->dup, args->dout, ja_swap_axes(args->w_down)};
  const ja_tensor rows[] = {args->gate, args->up, args->dgate, args->dup, args->hidden};
  plan->kernel = choose(&product.b)->backward.name;
  return check(&product, rows, JA_COUNT(rows));
}

static ja_status enqueue_backward(const ja_gpu *gpu, const void *untyped) {
  const ja_gemm_swiglu_backward_args *args = untyped;
  const ja_tensor weights = ja_swap_axes(args->w_down), stored = ja_as_stored(&weights);
  ja_swiglu_backward_params params = {.has_hidden = ja_present(&args->hidden),
                                      .streams = ja_outgrows_l2(&args->dup)};
  ja_gpu_grid grid;
  JA_TRY(ja_tile_factors(gpu, &args->dout, &stored, args->gate.shape[1], &params.gemm, &grid));
  JA_TRY(map_strips(&params.gemm.out, &args->hidden));
  JA_TRY(map_strips(&params.gate, &args->gate));
  JA_TRY(map_strips(&params.up, &args->up));
  JA_TRY(map_strips(&params.dgate, &args->dgate));
  JA_TRY(map_strips(&params.dup, &args->dup));
  return ja_gpu_launch(gpu, &choose(&weights)->backward, grid, &params);
}

JA_GPU_KERNEL(ja_hopper_gemm_swiglu, plan_forward, enqueue_forward);
JA_GPU_KERNEL(ja_hopper_gemm_swiglu_backward, plan_backward, enqueue_backward);
