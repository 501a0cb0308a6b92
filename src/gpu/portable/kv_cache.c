#include "jax_aiter/kv_cache.h"

#include "common/fp8.h"
#include "gpu/gpu.h"
#include "gpu/portable/rows.h"
#include "portable/kv_cache_params.h"

#define FUNCTION(kernel) \
  { .module = "portable/kv_cache", .name = #kernel }

// ---- Tokens ----

typedef struct write_variant {
  bool narrows, aligned;
  ja_dtype type;
  ja_gpu_function function;
} write_variant;

#define WRITE_ROW(kernel, narrows, type, aligned) {narrows, aligned, type, FUNCTION(kernel)},
static write_variant write_variants[] = {JA_WRITE_TOKENS_VARIANTS(WRITE_ROW)};

static ja_gpu_function *choose_write(const ja_reshape_and_cache_args *args) {
  const bool narrows = args->key_cache.dtype != args->key.dtype;
  const bool aligned = ja_in_packets(&args->key) && ja_in_packets(&args->value) &&
                       ja_in_packets(&args->key_cache) && ja_in_packets(&args->value_cache);
  write_variant *variant = write_variants;
  while (variant->narrows != narrows || variant->aligned != aligned ||
         (narrows && aligned && variant->type != args->key.dtype)) {
    ++variant;
  }
  return &variant->function;
}

static ja_status plan_write(ja_target target, const void *untyped, ja_plan *plan) {
  (void)target;
  const ja_reshape_and_cache_args *args = untyped;
  if (args->key.shape[1] * ja_max(args->key.shape[2], args->value.shape[2]) > INT32_MAX) {
    return ja_fail(JA_UNSUPPORTED, "a token has 2^31 features or more; split its heads");
  }
  plan->kernel = choose_write(args)->name;
  return ja_ok();
}

static ja_cache_part part_of(const ja_tensor *cache, const ja_tensor *tokens,
                             const ja_tensor *scale, int64_t first) {
  const int64_t head_packets = ja_ceil_div(tokens->shape[2], JA_PACKET);
  if (head_packets == 0) return (ja_cache_part){.head_packets = 1};
  return (ja_cache_part){
      .cache = ja_heads_of(cache),
      .tokens = {(uint16_t *)tokens->data + first * tokens->strides[0], 0, tokens->strides[0],
                 tokens->strides[1]},
      .scale = scale->data,
      .head_size = (uint32_t)tokens->shape[2],
      .head_packets = (uint32_t)head_packets,
      .packets = (uint32_t)(tokens->shape[1] * head_packets),
  };
}

static ja_status enqueue_write(const ja_gpu *gpu, const void *untyped) {
  const ja_reshape_and_cache_args *args = untyped;
  const ja_tensor *cache = &args->key_cache;
  const int64_t tokens = args->key.shape[0], past_slots = INT64_C(1) << 31;
  for (int64_t first = 0; first < tokens; first += JA_LAUNCH_TOKENS) {
    const ja_write_tokens_params params = {
        .parts = {part_of(cache, &args->key, &args->k_scale, first),
                  part_of(&args->value_cache, &args->value, &args->v_scale, first)},
        .slots = (const int32_t *)args->slot_mapping.data + first,
        .tokens = (int32_t)ja_min(tokens - first, JA_LAUNCH_TOKENS),
        .slot_count = (uint32_t)ja_min(cache->shape[0] * cache->shape[1], past_slots),
        .page_size = (uint32_t)ja_min(cache->shape[1], past_slots),
        .token_type = args->key.dtype,
        .encoding = {.type = cache->dtype, .qmax = ja_qmax(cache->dtype, false)},
    };
    const ja_gpu_grid grid = {ja_ceil_div(params.tokens, JA_BLOCK_TOKENS), JA_BLOCK, 0};
    JA_TRY(ja_gpu_launch(gpu, choose_write(args), grid, &params));
  }
  return ja_ok();
}

JA_GPU_KERNEL(ja_portable_reshape_and_cache, plan_write, enqueue_write);

// ---- Pages ----

#define COPY_ROW(kernel, unit) FUNCTION(kernel),
static ja_gpu_function copy_variants[] = {JA_COPY_PAGES_VARIANTS(COPY_ROW)};  // by `aligned`
static ja_gpu_function find_writers = FUNCTION(ja_find_page_writers);

// A call that moves much of a cache goes strip by strip, and stages about a sixteenth of it.
enum { MOST_STRIPS = 16 };

typedef struct copy_job {
  ja_copy_pages_params params;
  ja_gpu_function *function;
  int64_t page_bytes, strip_bytes, unit_bytes;
} copy_job;

static copy_job lay_out_copy(const ja_copy_blocks_args *args, ja_arena *arena) {
  const ja_tensor *cache = &args->cache;
  const int64_t pages = cache->shape[0], pairs = args->source_pages.shape[0];
  const int64_t page_bytes = cache->shape[1] * ja_dtype_bytes(cache->dtype);
  const int64_t page_stride = cache->strides[0] * ja_dtype_bytes(cache->dtype);
  const bool aligned = ((uintptr_t)cache->data | (uintptr_t)(page_bytes | page_stride)) % 16 == 0;
  const int64_t strips = ja_min(MOST_STRIPS * pairs / pages + 1, MOST_STRIPS);
  copy_job job = {
      .params = {.page_stride = page_stride,
                 .pages = pages,
                 .sources = args->source_pages.data,
                 .targets = args->target_pages.data,
                 .pairs = (int32_t)pairs},
      .function = &copy_variants[aligned],
      .page_bytes = page_bytes,
      .strip_bytes = ja_round_up(ja_ceil_div(page_bytes, strips), JA_ARENA_ALIGNMENT),
      .unit_bytes = aligned ? 16 : 1,
  };
  job.params.writers = JA_ARENA_ARRAY(arena, int32_t, pages);
  job.params.staged = ja_arena_take(arena, pairs * job.strip_bytes);
  return job;
}

// Pairs may repeat, so the size of the cache does not bound what they stage.
static ja_status plan_copy(ja_target target, const void *untyped, ja_plan *plan) {
  (void)target;
  const ja_copy_blocks_args *args = untyped;
  if (args->source_pages.shape[0] > (INT64_C(1) << 48) / ja_max(args->cache.shape[1], 1)) {
    return ja_fail(JA_UNSUPPORTED, "the pairs move over 2^48 elements; split the call");
  }
  ja_arena arena = {0};
  plan->kernel = lay_out_copy(args, &arena).function->name;
  plan->workspace_bytes = ja_arena_bytes(&arena);
  return ja_ok();
}

static ja_status enqueue_copy(const ja_gpu *gpu, const void *untyped) {
  const ja_copy_blocks_args *args = untyped;
  ja_arena arena = gpu->workspace;
  const copy_job job = lay_out_copy(args, &arena);
  ja_copy_pages_params params = job.params;
  if (params.pairs == 0) return ja_ok();
  const int threads = (int)ja_min(ja_round_up(params.pairs, gpu->wave), JA_WRITERS_THREADS);
  JA_TRY(ja_gpu_launch(gpu, &find_writers, (ja_gpu_grid){1, threads, 0}, &params));

  for (int64_t first = 0; first < job.page_bytes; first += job.strip_bytes) {
    params.strip = (char *)args->cache.data + first;
    params.units = ja_min(job.strip_bytes, job.page_bytes - first) / job.unit_bytes;
    const int64_t chunks = ja_ceil_div(params.units, JA_THREAD_UNITS * JA_BLOCK);
    const ja_gpu_grid grid = {params.pairs * chunks, JA_BLOCK, 0};
    params.chunks = (uint32_t)chunks;
    params.is_staging = true;
    JA_TRY(ja_gpu_launch(gpu, job.function, grid, &params));
    params.is_staging = false;
    JA_TRY(ja_gpu_launch(gpu, job.function, grid, &params));
  }
  return ja_ok();
}

JA_GPU_KERNEL(ja_portable_copy_blocks, plan_copy, enqueue_copy);
