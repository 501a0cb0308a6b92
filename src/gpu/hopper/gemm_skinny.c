#include "gpu/gpu.h"
#include "gpu/hopper/operand.h"
#include "gpu/portable/gemm_layout.h"
#include "hopper/gemm_skinny_params.h"

#define ROW(kernel, type, transposed, splits)      \
  [(type) == JA_F16][transposed][(splits) > 1] = { \
      .module = "hopper/gemm_skinny", .name = #kernel, .starts_early = true},
static ja_gemm_variants variants = {JA_HOPPER_SKINNY_VARIANTS(ROW)};

enum {
  ROW_BYTES = 2 * JA_PANEL,
  // Up to this N, 64 rows for each pair of an H100's SMs cover the weights.
  MAX_SPLIT_WIDTH = 66 * JA_PANEL,
  MIN_SPLIT_DEPTH = 1024,
  // The weights that a block keeps in flight. More only lengthens the queues at the end.
  FLIGHT_BYTES = 64 * 1024,
  MIN_STAGES = 3,
  // More outputs than this slow the reads of the weights if they are left to gather in L2.
  MAX_KEPT_OUTPUTS = 1 << 18,
  HALF_SHARED_BYTES = 113 * 1024,  // what each of two blocks on an SM may have
};

static int64_t splits_of(const ja_gemm_args *args) {
  return args->b.shape[0] <= MAX_SPLIT_WIDTH && args->b.shape[1] >= MIN_SPLIT_DEPTH ? 2 : 1;
}

static ja_gemm_layout lay_out(const ja_gemm_args *args, ja_arena *workspace) {
  ja_gemm_layout layout = ja_lay_out_skinny(args, false, workspace);
  layout.function =
      &variants[args->a.dtype == JA_F16][ja_is_transposed(&args->b)][splits_of(args) > 1];
  return layout;
}

static ja_status plan_skinny(ja_target target, const void *args, ja_plan *plan) {
  (void)target;
  return ja_plan_gemm(args, lay_out, plan);
}

// Whether a block has an SM to itself. Transposed weights are read in long runs only by tall
// blocks. Other blocks are short and may come in many rounds, so two on an SM cover each other's
// start.
static bool is_alone(const ja_gemm_args *args) {
  return ja_is_transposed(&args->b) || splits_of(args) > 1;
}

// The rows of weights in a block, so that each SM gets as many blocks as any other. Each block
// reads all the tokens, so with many of them it takes more rows.
static int64_t rows_of_block(const ja_gpu *gpu, const ja_gemm_args *args) {
  const bool transposed = ja_is_transposed(&args->b);
  const int64_t most = is_alone(args)          ? JA_HOPPER_SKINNY_MAX_ROWS
                       : args->a.shape[0] > 32 ? 2 * JA_PANEL
                                               : JA_PANEL;
  const int64_t share = ja_ceil_div(args->b.shape[0] * splits_of(args), gpu->processors);
  return ja_round_up(ja_ceil_div(share, ja_ceil_div(share, most)), transposed ? JA_PANEL : 8);
}

// Divides the block's shared memory. A product reads 64 tokens, so that many follow the last slab's
// weights.
static void cut_shared(ja_hopper_skinny_params *p, int64_t shared_bytes, int64_t splits) {
  const int64_t tokens = ja_round_up(p->m, 8), slab_bytes = (p->rows + tokens) * ROW_BYTES;
  const int64_t sums = splits > 1 ? ja_round_up(p->m, 16) * ja_round_up(p->rows, JA_PANEL) : 0;
  const int64_t inbox = shared_bytes - sums * (int64_t)sizeof(float);
  const int64_t room = inbox - JA_HOPPER_SKINNY_BARRIER_BYTES - (JA_PANEL - tokens) * ROW_BYTES;
  const int64_t wanted = FLIGHT_BYTES / (JA_HOPPER_SKINNY_SLABS * ROW_BYTES * p->rows);
  const int64_t fitting = room / (JA_HOPPER_SKINNY_SLABS * slab_bytes);
  p->stages =
      (int32_t)ja_min(ja_max(wanted, MIN_STAGES), ja_min(fitting, JA_HOPPER_SKINNY_MAX_STAGES));
  p->slab_bytes = (uint32_t)slab_bytes;
  p->inbox = (uint32_t)inbox;
}

// A stage takes two neighbouring boxes from each row, unless the matrix is transposed.
static ja_status map_matrix(ja_tensor_map *map, const ja_tensor *matrix, int box_rows,
                            bool transposed) {
  const ja_gpu_tiling tiling = {.data = matrix->data,
                                .rank = 2,
                                .shape = {matrix->shape[1], matrix->shape[0]},
                                .strides = {matrix->strides[1], matrix->strides[0]},
                                .box = {JA_PANEL, box_rows}};
  return transposed ? ja_gpu_tensor_map(map, &tiling) : ja_gpu_read_ahead_map(map, &tiling);
}

static ja_status enqueue_skinny(const ja_gpu *gpu, const void *untyped) {
  const ja_gemm_args *args = untyped;
  ja_arena workspace = gpu->workspace;
  const ja_gemm_layout layout = lay_out(args, &workspace);
  const bool transposed = ja_is_transposed(&args->b);
  const int64_t splits = splits_of(args), rows = rows_of_block(gpu, args);
  ja_hopper_skinny_params params = {
      .b_data = layout.b.placed.data,
      .b_stride = layout.b.placed.strides[0],
      .out = layout.out.placed.data,
      .out_stride = layout.out.placed.strides[0],
      .out_type = args->out.dtype,
      .m = (int32_t)args->out.shape[0],
      .n = (int32_t)args->out.shape[1],
      .k = (int32_t)args->a.shape[1],
      .rows = (int32_t)rows,
      // With many tokens or rows, a lone block's deeper ring fills the queues sooner.
      .prefetched_slabs = is_alone(args) && (args->out.shape[0] > 16 || rows > JA_PANEL) ? 2 : 4,
      .evicts_output = ja_elements(&args->out) > MAX_KEPT_OUTPUTS,
  };
  const int shared_bytes = is_alone(args) ? JA_HOPPER_SHARED_BYTES : HALF_SHARED_BYTES;
  cut_shared(&params, shared_bytes, splits);
  JA_TRY(map_matrix(&params.a, &layout.a.placed, params.m, false));
  JA_TRY(map_matrix(&params.b, &layout.b.placed, transposed ? JA_PANEL : params.rows, transposed));
  const int warps = 4 * (int)ja_ceil_div(rows, JA_PANEL) + 1;
  const ja_gpu_grid grid = {ja_ceil_div(params.n, rows) * splits, warps * gpu->wave, shared_bytes};
  return ja_launch_gemm(gpu, &layout, grid, &params);
}

JA_GPU_KERNEL(ja_hopper_gemm_skinny, plan_skinny, enqueue_skinny);
