#include "gpu/hopper/gemm.h"

#include "gpu/portable/gemm_layout.h"

enum { KEPT_RESULT_BYTES = 24 << 20 };  // each half of an H100's L2 keeps its own copy

ja_gemm_params ja_gemm_tiles(int64_t m, int64_t n) {
  return (ja_gemm_params){.rows = (int32_t)ja_ceil_div(m, JA_GEMM_CLUSTER * JA_GEMM_TILE_M),
                          .columns = (int32_t)ja_ceil_div(n, JA_GEMM_TILE_N)};
}

ja_gpu_grid ja_gemm_grid(const ja_gpu *gpu, int64_t tiles) {
  return ja_persistent_grid(ja_min(tiles, gpu->processors / JA_GEMM_CLUSTER) * JA_GEMM_CLUSTER);
}

ja_status ja_tile_factors(const ja_gpu *gpu, const ja_tensor *a, const ja_tensor *b,
                          int64_t columns, ja_gemm_params *params, ja_gpu_grid *grid) {
  *params = ja_gemm_tiles(a->shape[0], columns);
  params->k_steps = (int32_t)ja_ceil_div(a->shape[1], JA_GEMM_TILE_K);
  *grid = ja_gemm_grid(gpu, (int64_t)params->rows * params->columns);
  JA_TRY(ja_map_tensor(&params->a, a, JA_PANEL));
  return ja_map_tensor(&params->b, b, JA_PANEL);
}

ja_status ja_tile_gemm(const ja_gpu *gpu, const ja_tensor *out, const ja_tensor *a,
                       const ja_tensor *b, ja_gemm_params *params, ja_gpu_grid *grid) {
  JA_TRY(ja_tile_factors(gpu, a, b, out->shape[1], params, grid));
  return ja_map_tensor(&params->out, out, JA_STORE_ROWS);
}

bool ja_outgrows_l2(const ja_tensor *result) {
  return ja_elements(result) * ja_dtype_bytes(result->dtype) > KEPT_RESULT_BYTES;
}

bool ja_in_reach(ja_tensor tensor, bool whole_vectors) {
  ja_arena unused = {0};
  return !ja_present(&tensor) || !ja_place_operand(tensor, whole_vectors, &unused).staged;
}

ja_status ja_check_fusable(const ja_gemm_args *product, const ja_tensor *rows, size_t count) {
  bool fits = product->a.shape[1] > 0 && !ja_is_skinny(product) && ja_in_reach(product->a, false) &&
              ja_in_reach(ja_as_stored(&product->b), false);
  for (size_t i = 0; i < count; ++i) fits &= ja_in_reach(rows[i], true);
  return fits ? ja_ok() : ja_fail(JA_UNSUPPORTED, "hopper fuses only over 64 aligned rows");
}
