// Quantises blocks that lie within a row, after RMSNorm or without it. A block is read once, and
// waits in its team's registers for its scale. What does not fit there is read again.
//
// At three bytes an element, instructions run short before bandwidth does. So indices have 32 bits,
// and a branch on a type or on the residual is taken once for all of a thread's packets.
#include "portable/norm_row.h"
#include "portable/quantize.h"

// A thread's packets start at `column`, and lie `step` apart within the next `width` columns.
typedef struct team_place {
  uint32_t row, across, column;
  int32_t step, width;
  bool leads;
} team_place;

DEVICE uint32_t low_bits(uint32_t word, uint32_t count) { return word & ((1U << count) - 1); }

DEVICE team_place find_team(const ja_quantize_rows_params *p, bool normalises) {
  const uint32_t blocks = (uint32_t)p->to.blocks_across, columns = (uint32_t)p->to.block_columns;
  const uint32_t first = low_bits(thread_index(), p->team_bits) * JA_PACKET;
  team_place own;
  own.row = block_index() * p->rows_in_block + (thread_index() >> p->row_bits);
  own.across = low_bits(thread_index(), p->row_bits) >> p->team_bits;
  if (!normalises && blocks > 1) {
    own.across = own.row % blocks;
    own.row /= blocks;
  }
  own.column = own.across * columns + first;
  own.step = p->team_threads * JA_PACKET;
  own.width =
      ja_min32((int32_t)(columns - first), (int32_t)((uint32_t)p->shape.width - own.column));
  if (own.row >= (uint32_t)p->shape.rows || own.across >= blocks) own.width = 0;
  own.leads = first == 0 && own.width > 0;
  return own;
}

DEVICE void *start_in(format f, ja_rows matrix, const team_place *own) {
  return element_at(f.type, matrix.data, own->row * matrix.stride + own->column);
}

DEVICE void apply_gamma(format f, const void *gamma, const team_place *own, int32_t offset,
                        int count, float *values) {
  const void *start = element_at(f.type, gamma, own->column);
  UNROLL for (int i = 0; i < count; ++i) {
    const packet weights = load_packet(f, start, offset + i * own->step, own->width);
    UNROLL for (int j = 0; j < JA_PACKET; ++j) {
      values[i * JA_PACKET + j] *= value_at(f.type, &weights, j);
    }
  }
}

DEVICE void unpack(ja_dtype type, const packet *x, int count, float *values) {
  UNROLL for (int i = 0; i < count * JA_PACKET; ++i) {
    values[i] = value_at(type, &x[i / JA_PACKET], i % JA_PACKET);
  }
}

// How a variant turns values of x into the values that are quantised.
typedef struct weighing {
  format f;
  bool normalises;
  float factor;
} weighing;

DEVICE void weigh(const ja_norm_shape *shape, weighing by, const team_place *own, int32_t offset,
                  int count, float *values) {
  UNROLL for (int i = 0; i < count * JA_PACKET; ++i) values[i] *= by.factor;
  if (by.normalises && shape->gamma_type == JA_BF16) {
    apply_gamma(format_of(JA_BF16, by.f.aligned), shape->gamma, own, offset, count, values);
  } else if (by.normalises && shape->gamma_type == JA_F16) {
    apply_gamma(format_of(JA_F16, by.f.aligned), shape->gamma, own, offset, count, values);
  } else if (by.normalises || shape->gamma) {
    apply_gamma(format_of(JA_F32, by.f.aligned), shape->gamma, own, offset, count, values);
  }
}

// The whole block must call it.
DEVICE float largest_in_team(float largest, int team_threads) {
  SHARED float exchange[MAX_WAVES];
  if (team_threads < WAVE) return largest_in_lanes(largest, team_threads);
  largest = largest_in_wave(largest);
  if (team_threads == WAVE) return largest;
  const int lane = lane_index();
  if (lane == 0) exchange[thread_index() / WAVE] = largest;
  block_barrier();
  return largest_in_wave(lane * WAVE < team_threads ? exchange[lane] : 0);
}

DEVICE void quantize_rows(const ja_quantize_rows_params *p, format f, int kept, bool normalises) {
  SHARED float exchange[MAX_WAVES];
  const team_place own = find_team(p, normalises);
  const row_place place = {0, 1, 0, own.step};
  const row_data row = {NULL,
                        start_in(f, p->sum, &own),
                        start_in(f, p->x, &own),
                        start_in(f, p->residual, &own),
                        own.width,
                        normalises && p->residual.data};
  packet x[MAX_KEPT];
  float values[MAX_KEPT * JA_PACKET], squares = read_row(f, &row, place, kept, false, x);
  unpack(f.type, x, kept, values);
  weighing weights = {f, normalises, 1};
  if (normalises) {
    sum_over_row(&squares, 1, p->shape.row_threads, (float *)exchange);
    weights.factor = inverse_rms(&p->shape, squares);
    if (p->inverse_rms) {
      if (own.leads) p->inverse_rms[own.row] = weights.factor;
      return;
    }
  }

  float more[JA_PACKET], largest = 0;
  NO_UNROLL for (int32_t offset = tail_of(place, kept); offset < own.width; offset += own.step) {
    const packet again = read_again(f, &row, offset);
    unpack(f.type, &again, 1, more);
    weigh(&p->shape, weights, &own, offset, 1, more);
    largest = largest_of(largest, more);
  }
  weigh(&p->shape, weights, &own, 0, kept, values);
  UNROLL for (int i = 0; i < kept; ++i) largest = largest_of(largest, values + i * JA_PACKET);
  largest = largest_in_team(largest, p->team_threads);

  const float scale = ja_dynamic_scale(ja_bits_of(largest), p->to.qmax);
  if (own.leads) *scale_at(&p->to, own.row, own.across) = scale;
  const divisor by = divisor_of(scale);
  uint8_t *q = byte_row(&p->to, own.row) + own.column;
  uint64_t bytes[MAX_KEPT];
  encode(&p->to, values, kept, by, true, bytes);
  UNROLL for (int i = 0; i < kept; ++i)
      store_bytes(f.aligned, q, i * own.step, own.width, bytes[i]);
  NO_UNROLL for (int32_t offset = tail_of(place, kept); offset < own.width; offset += own.step) {
    const packet again = read_again(f, &row, offset);
    unpack(f.type, &again, 1, more);
    weigh(&p->shape, weights, &own, offset, 1, more);
    encode(&p->to, more, 1, by, true, bytes);
    store_bytes(f.aligned, q, offset, own.width, bytes[0]);
  }
}

#define DEFINE(suffix, type, kept)                                                          \
  KERNEL(JA_NORM_MAX_THREADS) ja_quantize_rows_##suffix(const ja_quantize_rows_params p) {  \
    quantize_rows(&p, variant_format(type, p.x_type), kept, false);                         \
  }                                                                                         \
  KERNEL(JA_NORM_MAX_THREADS) ja_rms_norm_quant_##suffix(const ja_quantize_rows_params p) { \
    quantize_rows(&p, variant_format(type, p.x_type), kept, true);                          \
  }
JA_QUANTIZE_VARIANTS(DEFINE)
