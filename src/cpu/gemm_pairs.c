// Lays bf16 operands out for a product of pairs: each word of the scratch holds two steps of K.
#include "cpu/gemm.h"
#include "cpu/gemm_blocked.h"

static const uint16_t *element_of(slab from, int64_t i, int64_t k) {
  const ja_tensor *tensor = from.of->data;
  return (const uint16_t *)tensor->data + (from.first + i) * tensor->strides[0] +
         (from.start + k) * tensor->strides[1];
}

// Elements from `i` of two steps of K, which have `count` each. A null `odd` is zeros.
JA_INLINE vec interleave(const uint16_t *even, const uint16_t *odd, int64_t i, int64_t count) {
  const vec low = vec_load(JA_BF16, even, i, count);
  const vec high = odd ? vec_load(JA_BF16, odd, i, count) : (vec){0};
  return (vec)((vec_u32)low >> 16 | (vec_u32)high);
}

// ROWS_AHEAD steps of one piece, where whole vectors may be read.
JA_INLINE void deal_whole(int64_t width, float *to, const uint16_t *from, int64_t stride) {
  JA_UNROLL
  for (int64_t k = 0; k < ROWS_AHEAD; k += 2) {
    JA_UNROLL
    for (int64_t j = 0; j < width; j += LANES) {
      const uint16_t *even = from + k * stride + j;
      prefetch_past(even, ROWS_AHEAD * stride);
      prefetch_past(even, (ROWS_AHEAD + 1) * stride);
      vec_put(to + k / 2 * width + j, interleave(even, even + stride, 0, LANES));
    }
  }
}

// Lays a slab that is contiguous across K out as [pieces, pairs, width], `piece_stride` apart, a
// few steps of K at a time. Where a vector is wider than a piece, the excess lands on the next
// pair's place or on padding.
JA_INLINE void deal_pairs(int64_t width, float *to, int64_t piece_stride, slab from) {
  const int64_t stride = from.of->data->strides[1];
  const uint16_t *source = element_of(from, 0, 0);
  for (int64_t start = 0; start < from.depth; start += ROWS_AHEAD) {
    const int64_t end = ja_min(start + ROWS_AHEAD, from.depth);
    float *piece = to;
    for (int64_t i = 0; i < from.count; i += width, piece += piece_stride) {
      if (end - start == ROWS_AHEAD && i + ja_max(width, LANES) <= from.count) {
        deal_whole(width, piece + start / 2 * width, source + start * stride + i, stride);
        continue;
      }
      for (int64_t k = start; k < end; k += 2) {
        const uint16_t *even = source + k * stride, *odd = k + 1 < end ? even + stride : NULL;
        for (int64_t j = 0; j < width && i + j < from.count; j += LANES) {
          vec_put(piece + k / 2 * width + j, interleave(even, odd, i + j, from.count));
        }
      }
    }
  }
}

strips ja_pair_strips(float *to, slab from) {
  const int64_t pairs = ja_ceil_div(from.depth, 2);
  if (from.of->data->strides[1] != 1) {
    const int64_t strip_stride = STRIP * padded_stride(pairs + LANES);
    deal_pairs(STRIP, to, strip_stride, from);
    return (strips){to, strip_stride, 1, STRIP};
  }
  const matrix rows = {to, padded_stride(pairs)};
  const int64_t ahead = ROWS_AHEAD * from.of->data->strides[0];
  for (int64_t i = 0; i < from.count; ++i) {
    const uint16_t *row = element_of(from, i, 0);
    for (int64_t k = 0; k < from.depth; k += PAIRS) {
      prefetch_past(row, ahead + k);
      vec_put(to + i * rows.stride + k / 2, vec_load_pairs(row + k, 0, from.depth - k));
    }
  }
  return rows_of(rows);
}

// Transposes a vector's worth of rows, from row i, into the columns of a panel.
static void transpose_pairs(float *to, slab from, int64_t i) {
  for (int64_t k = 0; k < from.depth; k += PAIRS) {
    vec square[LANES] = {{0}};
    JA_UNROLL
    for (int lane = 0; lane < LANES; ++lane) {
      if (i + lane >= from.count) break;
      const uint16_t *row = element_of(from, i + lane, k);
      prefetch_past(row, LANES * from.of->data->strides[0]);
      square[lane] = vec_load_pairs(row, 0, from.depth - k);
    }
    vec_transpose(square);
    JA_UNROLL
    for (int64_t pair = 0; pair < LANES; ++pair) {
      if (k + 2 * pair < from.depth) vec_put(to + (k / 2 + pair) * PANEL, square[pair]);
    }
  }
}

void ja_pair_panels(float *to, slab from) {
  const int64_t panel_stride = ja_ceil_div(from.depth, 2) * PANEL;
  if (from.of->data->strides[1] != 1) {
    deal_pairs(PANEL, to, panel_stride, from);
    return;
  }
  for (int64_t i = 0; i < from.count; i += LANES) {
    transpose_pairs(to + i / PANEL * panel_stride + i % PANEL, from, i);
  }
}
