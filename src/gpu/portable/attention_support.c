#include "gpu/portable/attention_support.h"

#include "core/attention_mask.h"
#include "gpu/gpu.h"
#include "portable/attention_support_params.h"

#define TABLES "portable/attention_tables"
#define STATISTICS "portable/attention_statistics"

static ja_gpu_function describe_tiles = {.module = TABLES, .name = "ja_describe_tiles"};
static ja_gpu_function match_tiles = {.module = TABLES, .name = "ja_match_tiles"};
static ja_gpu_function order_tiles = {.module = TABLES, .name = "ja_order_tiles"};
static ja_gpu_function scrub_padding = {.module = TABLES, .name = "ja_scrub_padding"};
static ja_gpu_function sink_gradients = {.module = STATISTICS, .name = "ja_sink_gradients"};

#define ROW(kernel, type, aligned) \
  [JA_VARIANT(type, aligned)] = {.module = STATISTICS, .name = #kernel},
static ja_gpu_function statistics_variants[] = {JA_STATISTICS_VARIANTS(ROW)};

ja_status ja_check_tile_count(const ja_tensor *q, const ja_tensor *k) {
  const int64_t padded = ja_round_up(ja_max(q->shape[1], k->shape[1]) + 1, JA_MAX_TILE);
  // A broadcast bias has a gradient even if there is no batch, or no head.
  const int64_t batch = ja_max(q->shape[0], 1), heads = ja_max(ja_max(q->shape[2], k->shape[2]), 1);
  if (batch * heads < (INT64_C(1) << 33) / padded) return ja_ok();
  return ja_fail(JA_UNSUPPORTED, "batch x heads x length must be under 2^33; split the batch");
}

ja_tiling ja_lay_out_tiling(const ja_attention_options *options, const ja_tensor *q,
                            const ja_tensor *k, ja_side held, int tile_queries, int tile_keys,
                            ja_arena *workspace) {
  ja_tiling t = {.mask = ja_mask_of(options, q, k), .held = held};
  const bool tabled = t.mask.ranged || ja_present(&options->query_segments);
  const int64_t batch = q->shape[0];
  for (int side = JA_QUERIES; side <= JA_KEYS; ++side) {
    const int size = side == JA_QUERIES ? tile_queries : tile_keys;
    t.tile_bits[side] = __builtin_ctz((unsigned)size);
    t.tiles[side] = (int32_t)ja_ceil_div(t.mask.sides[side].length, size);
    t.padded[side] = (int32_t)ja_round_up(t.mask.sides[side].length, JA_MAX_TILE);
    if (!tabled) continue;
    t.tokens[side] = JA_ARENA_ARRAY(workspace, ja_token, batch * t.padded[side]);
    t.segments[side] = JA_ARENA_ARRAY(workspace, int32_t, batch * t.padded[side]);
    t.summaries[side] = JA_ARENA_ARRAY(workspace, ja_tile_summary, batch * t.tiles[side]);
  }
  if (!tabled) return t;
  t.words = (int32_t)ja_ceil_div(t.tiles[1 - held], 32);
  t.visits = JA_ARENA_ARRAY(workspace, ja_visits, batch * t.tiles[held]);
  t.bits = JA_ARENA_ARRAY(workspace, ja_visit_bits, batch * t.tiles[held] * t.words);
  t.order = JA_ARENA_ARRAY(workspace, ja_work_place, batch * t.tiles[held]);
  return t;
}

ja_status ja_build_tables(const ja_gpu *gpu, const ja_tiling *tiling, int64_t batch) {
  if (!tiling->visits) return ja_ok();
  const ja_tables_params params = {*tiling, (int32_t)batch};
  const int64_t tokens = batch * (tiling->padded[JA_QUERIES] + tiling->padded[JA_KEYS]);
  const ja_gpu_grid each_run = {tokens / JA_MAX_TILE, JA_MAX_TILE, 0};
  const ja_gpu_grid each_held_tile = {batch * tiling->tiles[tiling->held], JA_BLOCK, 0};
  JA_TRY(ja_gpu_launch(gpu, &describe_tiles, each_run, &params));
  JA_TRY(ja_gpu_launch(gpu, &match_tiles, each_held_tile, &params));
  return ja_gpu_launch(gpu, &order_tiles, (ja_gpu_grid){1, JA_ORDER_THREADS, 0}, &params);
}

ja_status ja_scrub_tiles(const ja_gpu *gpu, const ja_tiling *tiling, ja_side side,
                         const ja_tensor *to, const ja_tensor *from, int count) {
  ja_scrub_params params = {*tiling, side, (int32_t)from->shape[2], .arrays = count};
  for (int i = 0; i < count; ++i) {
    params.to[i] = ja_heads_of(&to[i]);
    params.from[i] = ja_heads_of(&from[i]);
    params.sizes[i] = (int32_t)from[i].shape[3];
  }
  const ja_gpu_grid grid = {from->shape[0] * tiling->tiles[side] * params.heads, JA_BLOCK, 0};
  return ja_gpu_launch(gpu, &scrub_padding, grid, &params);
}

ja_row_statistics ja_lay_out_statistics(const ja_tensor *lse, ja_arena *workspace) {
  const int64_t rows = lse->shape[0] * lse->shape[1] * ja_round_up(lse->shape[2], JA_MAX_TILE);
  ja_row_statistics statistics;
  statistics.log2_lse = JA_ARENA_ARRAY(workspace, float, rows);
  statistics.delta = JA_ARENA_ARRAY(workspace, float, rows);
  return statistics;
}

ja_status ja_compute_statistics(const ja_gpu *gpu, const ja_attention_backward_args *args,
                                ja_row_statistics statistics) {
  const int64_t *shape = args->out.shape;
  // From 8 lanes a row on, a block's rows divide the padded length.
  ja_statistics_params params = {
      .statistics = statistics,
      .out = ja_heads_of(&args->out),
      .dout = ja_heads_of(&args->dout),
      .lse = ja_head_floats_of(&args->lse),
      .dlse = ja_head_floats_of(&args->dlse),
      .heads = (int32_t)shape[2],
      .queries = (int32_t)shape[1],
      .padded = (int32_t)ja_round_up(shape[1], JA_MAX_TILE),
      .value_size = (int32_t)shape[3],
      .lane_bits = 3,
  };
  while (JA_PACKET << params.lane_bits < params.value_size) ++params.lane_bits;
  const int64_t streams = shape[0] * shape[2],
                block_rows = JA_STATISTICS_PASSES * (JA_BLOCK >> params.lane_bits);
  const bool aligned = ja_in_packets(&args->out) && ja_in_packets(&args->dout);
  JA_TRY(ja_gpu_launch(gpu, &statistics_variants[JA_VARIANT(args->out.dtype, aligned)],
                       (ja_gpu_grid){streams * params.padded / block_rows, JA_BLOCK, 0}, &params));
  if (!ja_present(&args->dsinks)) return ja_ok();

  const ja_sink_gradient_params sinks = {ja_head_floats_of(&args->dsinks),
                                         ja_head_floats_of(&args->options.sinks),
                                         params.lse,
                                         ja_head_floats_of(&args->lse_error),
                                         statistics,
                                         params.heads,
                                         params.queries,
                                         params.padded};
  return ja_gpu_launch(gpu, &sink_gradients, (ja_gpu_grid){streams, JA_BLOCK, 0}, &sinks);
}
