#include "gpu/hopper/strips.h"

#include "gpu/portable/rows.h"
#include "hopper/params.h"

// The widest strips where the cluster can still grow, and the most stages. Small blocks share an
// SM, and hide each other's sums.
enum { SWEEP_STRIP_BYTES = 16 * 1024, GRADIENT_STRIP_BYTES = 4 * 1024, WANTED_STAGES = 3 };
_Static_assert((int)WANTED_STAGES <= JA_STRIP_MAX_STAGES, "each stage has a barrier");

enum {
  WARP = 32,
  LINE_BYTES = 128,  // strips start on lines of the cache, if their row does
  // Up to these sizes of a row, the portable kernels run at the speed of a copy.
  MAX_PORTABLE_SWEEP_BYTES = JA_STRIP_MAX_BYTES,
  MAX_PORTABLE_GRADIENT_COLUMNS = JA_NORM_MAX_THREADS * JA_NORM_BACKWARD_KEPT * JA_PACKET,
  MAX_PORTABLE_GRADIENT_BYTES = 24 * 1024,
  // Fewer blocks leave most SMs idle, which the portable kernels' pieces do not.
  MIN_BLOCKS = 64,
  MAX_ROWS = 1 << 26,  // so that blocks can be counted in 32 bits
  MAX_SHARED_BYTES = JA_HOPPER_SHARED_BYTES - JA_STRIP_STATIC_BYTES,
  // What an SM has, and what a block takes of it besides the launch's bytes.
  PROCESSOR_SHARED_BYTES = 228 * 1024,
  BLOCK_SHARED_BYTES = 1024 + JA_STRIP_STATIC_BYTES,
};

// All of a launch but the number of clusters.
typedef struct layout {
  ja_strips strips;
  int32_t threads, shared_bytes;
} layout;

static bool is_given(const ja_tensor *tensor) { return tensor && ja_present(tensor); }

// An SM takes as many blocks as it can, since they hide each other's sums, and stages get what is
// left. One row is always on its way, and the norms' backward pass works on another in its stage.
static int32_t count_stages(const ja_strips_call *call, int32_t threads, int32_t stage_bytes,
                            int32_t weight_bytes) {
  const int32_t least = 1 + call->sums_weights, fixed_bytes = BLOCK_SHARED_BYTES + weight_bytes;
  const int32_t largest = call->sums_weights ? JA_STRIP_GRADIENT_RESIDENT : JA_STRIP_SWEEP_RESIDENT;
  const int64_t resident = ja_min(largest * JA_NORM_MAX_THREADS / threads,
                                  PROCESSOR_SHARED_BYTES / (fixed_bytes + least * stage_bytes));
  if (resident == 0) return least;
  return (int32_t)ja_min((PROCESSOR_SHARED_BYTES / resident - fixed_bytes) / stage_bytes,
                         WANTED_STAGES);
}

static layout cut_into(const ja_strips_call *call, int32_t blocks) {
  const ja_tensor *x = call->inputs[0];
  ja_strips s = {.rows = (int32_t)x->shape[0],
                 .width = (int32_t)x->shape[1],
                 .blocks = blocks,
                 .element_bytes = (int32_t)ja_dtype_bytes(x->dtype)};
  s.columns = (int32_t)ja_round_up(ja_ceil_div(s.width, blocks), LINE_BYTES / s.element_bytes);
  const int32_t strip_bytes = s.columns * s.element_bytes;
  const int32_t threads = (int32_t)ja_round_up(strip_bytes / JA_STRIP_THREAD_BYTES, WARP);
  s.inputs[s.input_count++] = ja_rows_of(x);
  for (int i = 1; i < JA_STRIP_MAX_INPUTS && is_given(call->inputs[i]); ++i) {
    s.inputs[s.input_count++] = ja_rows_of(call->inputs[i]);
  }
  int32_t weight_bytes = 0;
  for (int i = 0; i < JA_STRIP_MAX_WEIGHTS && is_given(call->weights[i]); ++i) {
    const uint32_t element_bytes = (uint32_t)ja_dtype_bytes(call->weights[i]->dtype);
    s.weights[i] =
        (ja_strip_weights){call->weights[i]->data, element_bytes, (uint32_t)weight_bytes};
    weight_bytes += s.columns * (int32_t)element_bytes;
  }
  s.stages = count_stages(call, threads, s.input_count * strip_bytes, weight_bytes);
  const int32_t staged_bytes = s.stages * s.input_count * strip_bytes;
  for (int i = 0; i < JA_STRIP_MAX_WEIGHTS; ++i) s.weights[i].offset += (uint32_t)staged_bytes;
  return (layout){s, threads, staged_bytes + weight_bytes};
}

// In the smallest cluster that holds the row, or else the largest. A lone block is no cluster, and
// could not send.
static layout lay_out(const ja_strips_call *call) {
  const int32_t wanted = call->sums_weights ? GRADIENT_STRIP_BYTES : SWEEP_STRIP_BYTES;
  for (int32_t blocks = 2;; blocks *= 2) {
    const layout made = cut_into(call, blocks);
    const bool fits = made.strips.columns * made.strips.element_bytes <= wanted &&
                      made.shared_bytes <= MAX_SHARED_BYTES;
    if (fits || blocks == JA_STRIP_MAX_BLOCKS) return made;
  }
}

int32_t ja_strip_threads(const ja_strips_call *call) { return lay_out(call).threads; }

static bool accepts(const ja_strips_call *call) {
  const ja_tensor *x = call->inputs[0];
  const int64_t rows = x->shape[0], width = x->shape[1], bytes = ja_dtype_bytes(x->dtype);
  const int64_t portable_width = call->sums_weights ? ja_max(MAX_PORTABLE_GRADIENT_BYTES / bytes,
                                                             MAX_PORTABLE_GRADIENT_COLUMNS)
                                                    : MAX_PORTABLE_SWEEP_BYTES / bytes;
  if (!call->aligned || rows > MAX_ROWS || width <= portable_width ||
      width > (int64_t)JA_STRIP_MAX_BLOCKS * JA_STRIP_MAX_BYTES / bytes) {
    return false;
  }
  const layout made = lay_out(call);
  return made.shared_bytes <= MAX_SHARED_BYTES && rows * made.strips.blocks >= MIN_BLOCKS;
}

static ja_gpu_function *function_of(const ja_strips_call *call) {
  return &call->variants[call->inputs[0]->dtype - JA_BF16];
}

ja_status ja_plan_strips(const ja_strips_call *call, const ja_kernel *portable, ja_target target,
                         const void *args, ja_plan *plan) {
  if (!accepts(call)) {
    return ja_fail(JA_UNSUPPORTED, "clusters take many wide rows that are aligned to 16 bytes");
  }
  JA_TRY(portable->plan(target, args, plan));
  plan->kernel = function_of(call)->name;
  return ja_ok();
}

ja_status ja_run_strips(const ja_context *context, ja_gpu_enqueue *enqueue,
                        const ja_kernel *portable, const void *args) {
  const ja_status status = ja_gpu_run(context, enqueue, args);
  return status.code == JA_UNSUPPORTED ? portable->run(context, args) : status;
}

ja_status ja_launch_strips(const ja_gpu *gpu, const ja_strips_call *call, int64_t most_clusters,
                           ja_strips_params *params) {
  const layout made = lay_out(call);
  ja_gpu_clusters grid = {(int)most_clusters, made.strips.blocks, made.threads, made.shared_bytes,
                          MAX_SHARED_BYTES};
  JA_TRY(ja_gpu_fit_clusters(gpu, function_of(call), &grid));
  if (grid.count == 0) {
    return ja_fail(JA_UNSUPPORTED, "this device forms no clusters of %d blocks", grid.blocks);
  }
  params->strips = made.strips;
  params->strips.clusters = grid.count;
  return ja_gpu_launch_clusters(gpu, function_of(call), grid, params);
}
