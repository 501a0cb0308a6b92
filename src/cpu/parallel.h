// Spreading work over the caller's threads. How work is cut may depend on their number only where
// that leaves the order of every sum as it is.
#ifndef JA_CPU_PARALLEL_H
#define JA_CPU_PARALLEL_H

#include "core/tensor.h"
#include "core/workspace.h"

// Waking a thread takes tens of microseconds, so a product gives each about that much to do. Passes
// over rows are cut finer, as they mostly follow a product whose threads are still awake.
enum { MULTIPLIES_PER_WORKER = 1 << 21, ELEMENTS_PER_TASK = 1 << 14 };

// How many of the target's threads are worth using for this many multiply-adds.
static inline int32_t workers_for(ja_target target, double multiplies) {
  const double worthwhile = multiplies / MULTIPLIES_PER_WORKER;
  return (int32_t)ja_max(worthwhile < target.threads ? (int64_t)worthwhile : target.threads, 1);
}

static inline void run_tasks(const ja_context *context, ja_task *task, void *data, int64_t count,
                             int32_t workers) {
  if (context->parallel_for && workers > 1 && count > 1) {
    context->parallel_for(context->pool, task, data, count, (int32_t)ja_min(workers, count));
  } else {
    for (int64_t index = 0; index < count; ++index) task(data, index, 0);
  }
}

// One copy of a scratch layout for each worker.
typedef struct per_worker {
  char *base;
  int64_t bytes;
} per_worker;

// `one` is an arena with no memory, on which a single copy was laid out.
static inline per_worker take_per_worker(ja_arena *arena, const ja_arena *one, int64_t copies) {
  return (per_worker){ja_arena_take(arena, one->used * copies), one->used};
}

static inline ja_arena arena_of_worker(per_worker scratch, int64_t worker) {
  if (!scratch.base) __builtin_unreachable();  // only a plan has no memory, and it runs no task
  return (ja_arena){scratch.base + worker * scratch.bytes, 0};
}

typedef void row_function(const void *args, int64_t begin, int64_t end);

typedef struct row_loop {
  row_function *function;
  const void *args;
  int64_t rows, rows_per_task;
} row_loop;

static inline void row_loop_task(void *data, int64_t index, int32_t worker) {
  (void)worker;
  const row_loop *loop = data;
  const int64_t begin = index * loop->rows_per_task;
  loop->function(loop->args, begin, ja_min(begin + loop->rows_per_task, loop->rows));
}

// Covers independent rows, each as costly as a pass over `width` elements, with calls of
// `function`.
static inline void for_each_row(const ja_context *context, row_function *function, const void *args,
                                int64_t rows, int64_t width) {
  row_loop loop = {function, args, rows, ja_ceil_div(ELEMENTS_PER_TASK, width)};
  run_tasks(context, row_loop_task, &loop, ja_ceil_div(rows, loop.rows_per_task),
            context->target.threads);
}

// Entry `index` of a tensor's first axis, or null for a tensor that is left out.
static inline char *row_of(const ja_tensor *tensor, int64_t index) {
  if (!ja_present(tensor)) return NULL;
  return (char *)tensor->data + index * tensor->strides[0] * ja_dtype_bytes(tensor->dtype);
}

#endif
