// The dense GEMM: how operands of any layout are widened or copied for the blocked loop.
#include "cpu/gemm.h"

// For an operand with no contiguous axis: `to` gets the slab's transpose.
static void gather(matrix to, slab from) {
  const ja_tensor *tensor = from.of->data;
  for (int64_t k = 0; k < from.depth; ++k) {
    const uint16_t *column = (const uint16_t *)tensor->data + (from.start + k) * tensor->strides[1];
    for (int64_t i = 0; i < from.count; i += LANES) {
      vec_u16 bits = {0};
      for (int lane = 0; lane < ja_min(LANES, from.count - i); ++lane) {
        bits[lane] = column[(from.first + i + lane) * tensor->strides[0]];
      }
      vec_put(to.data + k * to.stride + i, vec_decode(tensor->dtype, bits));
    }
  }
}

// Widens the vectors that cover `width` elements, of the `count` that may be read.
JA_INLINE void copy_step(ja_dtype dtype, int64_t width, float *to, const uint16_t *from,
                         int64_t count) {
  JA_UNROLL
  for (int64_t j = 0; j < width; j += LANES) {
    if (j < count) vec_put(to + j, vec_load(dtype, from, j, count));
  }
}

// Lays a slab that is contiguous across K out as [pieces, depth, width], `piece_stride` apart. It
// takes a few steps of K at a time, to read and to write whole cache lines. Where a vector is wider
// than a piece, the excess lands on the next step's place or on the padding after the last.
JA_INLINE void deal(ja_dtype dtype, int64_t width, float *to, int64_t piece_stride, slab from) {
  const int64_t stride = from.of->data->strides[1], whole = ja_round_up(width, LANES);
  const uint16_t *source = (const uint16_t *)from.of->data->data + from.start * stride + from.first;
  for (int64_t start = 0; start < from.depth; start += ROWS_AHEAD) {
    const int64_t end = ja_min(start + ROWS_AHEAD, from.depth);
    float *piece = to;
    int64_t i = 0;
    for (; i + whole <= from.count; i += width, piece += piece_stride) {
      for (int64_t k = start; k < end; ++k) {
        prefetch_past(source, (k + ROWS_AHEAD) * stride + i);
        copy_step(dtype, width, piece + k * width, source + k * stride + i, whole);
      }
    }
    for (; i < from.count; i += width, piece += piece_stride) {
      for (int64_t k = start; k < end; ++k) {
        copy_step(dtype, width, piece + k * width, source + k * stride + i, from.count - i);
      }
    }
  }
}

// Keeps the slab's contiguous axis, since the product reads its left operand in any order.
strips ja_widen_strips(float *to, slab from) {
  const int64_t *strides = from.of->data->strides;
  if (strides[1] == 1) {
    const matrix rows = {to, padded_stride(from.depth)};
    const tensor_rows source = block_of(from.of->data, from.start, from.depth);
    ja_load_rows(rows, &source, from.first, from.count);
    return rows_of(rows);
  }
  const int64_t strip_stride = STRIP * padded_stride(from.depth + LANES);
  if (strides[0] == 1) {
    JA_SPECIALIZE_16(from.of->data->dtype, deal, STRIP, to, strip_stride, from);
  } else {
    for (int64_t i = 0; i < from.count; i += STRIP) {
      gather((matrix){to + i / STRIP * strip_stride, STRIP}, part_of(from, i, STRIP));
    }
  }
  return (strips){to, strip_stride, 1, STRIP};
}

static void widen_panels(float *to, slab from) {
  const int64_t *strides = from.of->data->strides;
  if (strides[0] == 1 && strides[1] != 1) {
    JA_SPECIALIZE_16(from.of->data->dtype, deal, PANEL, to, from.depth * PANEL, from);
    return;
  }
  for (int64_t j = 0; j < from.count; j += PANEL) {
    const matrix panel = {to + j * from.depth, PANEL};
    const slab part = part_of(from, j, PANEL);
    if (strides[1] == 1) {
      const tensor_rows source = block_of(from.of->data, from.start, from.depth);
      ja_load_columns(panel, &source, part.first, part.count);
    } else {
      gather(panel, part);
    }
  }
}

// An f32 slab needs no widening, and its product is deep enough to hide a copy by elements. Element
// (i, k) goes to `to[i * row_stride + k * depth_stride]`.
static void copy_f32(float *to, int64_t row_stride, int64_t depth_stride, slab from) {
  const int64_t *strides = from.of->data->strides;
  const float *source =
      (const float *)from.of->data->data + from.first * strides[0] + from.start * strides[1];
  for (int64_t start = 0; start < from.depth; start += LINE_FLOATS) {
    const int64_t end = ja_min(start + LINE_FLOATS, from.depth);
    for (int64_t i = 0; i < from.count; ++i) {
      for (int64_t k = start; k < end; ++k) {
        to[i * row_stride + k * depth_stride] = source[i * strides[0] + k * strides[1]];
      }
    }
  }
}

static strips copy_strips(float *to, slab from) {
  const matrix rows = {to, padded_stride(from.depth)};
  copy_f32(to, rows.stride, 1, from);
  return rows_of(rows);
}

static void copy_panels(float *to, slab from) {
  for (int64_t j = 0; j < from.count; j += PANEL) {
    if (from.count - j < PANEL) clear_floats(to + j * from.depth, from.depth * PANEL);
    copy_f32(to + j * from.depth, 1, PANEL, part_of(from, j, PANEL));
  }
}

blocked_gemm ja_describe_gemm(const ja_gemm_args *args) {
  return (blocked_gemm){.out = &args->out,
                        .a = {.data = &args->a},
                        .b = {.data = &args->b},
                        .depth = args->a.shape[1],
                        .step = MAX_STEP,
                        .load_a = args->a.dtype == JA_F32 ? copy_strips : ja_widen_strips,
                        .load_b = args->b.dtype == JA_F32 ? copy_panels : widen_panels};
}

#if JA_HAS_PAIRS
JA_INLINE bool can_pair(const ja_tensor *operand) {
  return operand->dtype == JA_BF16 && (operand->strides[0] == 1 || operand->strides[1] == 1);
}
#endif

blocked_gemm ja_paired_if_faster(blocked_gemm gemm) {
#if JA_HAS_PAIRS
  if (can_pair(gemm.a.data) && can_pair(gemm.b.data) && has_fast_pairs()) {
    gemm.pairs = true;
    gemm.step *= 2;
    gemm.load_a = ja_pair_strips;
    gemm.load_b = ja_pair_panels;
  }
#endif
  return gemm;
}

static ja_status plan_gemm(ja_target target, const void *args, ja_plan *plan) {
  if (ja_gemm_is_skinny(args)) return ja_isa_gemm_skinny.plan(target, args, plan);
  return planned(plan, "gemm_" JA_ISA, ja_blocked_workspace(target, ja_describe_gemm(args)));
}

static ja_status run_gemm(const ja_context *context, const void *args) {
  if (ja_gemm_is_skinny(args)) return ja_isa_gemm_skinny.run(context, args);
  return ja_run_blocked(context, ja_paired_if_faster(ja_describe_gemm(args)));
}

const ja_kernel ja_isa_gemm = {plan_gemm, run_gemm};
