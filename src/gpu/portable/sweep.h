// Plans the kernels that sweep rows. See portable/sweep_params.h.
#ifndef JA_GPU_PORTABLE_SWEEP_H
#define JA_GPU_PORTABLE_SWEEP_H

#include "gpu/portable/norm_shape.h"
#include "portable/sweep_params.h"

typedef struct ja_sweep_variant {
  ja_gpu_function function;
  int kept;
} ja_sweep_variant;

// A row of an operator's table, from the arguments that JA_SWEEP_VARIANTS gives after the suffix.
#define JA_SWEEP_INDEX(type, aligned, in_parts) (3 * ((type)-JA_BF16) + (aligned) + !(in_parts))
#define JA_SWEEP_ROW(file, kernel, type, aligned, in_parts, kept) \
  [JA_SWEEP_INDEX(type, aligned, in_parts)] = {                   \
      {.module = (file), .name = (kernel), .starts_early = true}, kept},

typedef struct ja_sweep_plan {
  ja_gpu_function *function;
  int32_t row_threads;
  ja_sweep sweep;
} ja_sweep_plan;

// A width of whole chunks that cuts x's rows into enough pieces to fill a GPU, or into `most`.
int64_t ja_piece_width(const ja_tensor *x, int64_t chunk_width, int64_t most);

ja_sweep_plan ja_plan_sweep(ja_sweep_variant *variants, const ja_tensor *x, bool aligned,
                            ja_arena *workspace);

// `sweep` is the member of `params` that the kernel reads. This fills it in for each launch.
ja_status ja_launch_sweep(const ja_gpu *gpu, const ja_sweep_plan *plan, int64_t rows,
                          const void *params, ja_sweep *sweep);

#endif
