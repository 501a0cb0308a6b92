// The steps of a sweep for softmax and its gradient. With e = exp(x - max x) over a row:
//
//   out = e / sum(e)        dx = out (dout - sum(dout e) / sum(e))
//
// The gradient starts from x again, since a rounded `out` near 1 has lost what it depends on.
#ifndef JA_PORTABLE_SOFTMAX_H
#define JA_PORTABLE_SOFTMAX_H

#include "portable/norm_row.h"
#include "portable/sweep_params.h"

typedef ja_softmax_params params;
typedef struct chunk {
  packet x[MAX_KEPT], dout[MAX_KEPT];
} chunk;

#include "portable/sweep.h"

enum { POWERS, PRODUCTS };

DEVICE float exp_for(ja_dtype type, float value) {
  return type == JA_F32 ? exact_exp(value) : fast_exp2(value * JA_LOG2_E);
}

// The pivot starts at the lowest finite number, so that a stretch of -inf sums to 0 and not to NaN.
DEVICE ja_row_summary empty_summary(void) {
  const ja_row_summary empty = {-ja_float_of(JA_INFINITY_BITS - 1), 0, {0, 0}};
  return empty;
}

DEVICE void move_pivot(variant v, ja_row_summary *s, float pivot) {
  const float factor = exp_for(v.f.type, s->pivot - pivot);
  s->sums[POWERS] *= factor;
  s->sums[PRODUCTS] *= factor;
  s->pivot = pivot;
}

DEVICE void reload_chunk(const params *p, variant v, const span *at, chunk *held) {
  UNROLL for (int i = 0; i < v.kept; ++i) {
    held->x[i] = load_from(v.f, p->x, at, i);
    if (v.backward) held->dout[i] = load_from(v.f, p->dout, at, i);
  }
}

// Of a packet that begins within the span.
DEVICE float largest_of(format f, const span *at, int i, const packet *x) {
  float largest = value_at(f.type, x, 0);
  UNROLL for (int j = 1; j < JA_PACKET; ++j) {
    if (!is_past_end(f, at, i, j)) largest = larger(largest, value_at(f.type, x, j));
  }
  return largest;
}

DEVICE void measure_chunk(const params *p, variant v, const span *at, chunk *held,
                          ja_row_summary *own) {
  reload_chunk(p, v, at, held);
  float largest = own->pivot;
  UNROLL for (int i = 0; i < v.kept; ++i) {
    if (is_inside(v.f, at, i, 0)) largest = larger(largest, largest_of(v.f, at, i, &held->x[i]));
    keep_packed(v.f.type, &held->x[i]);
  }
  move_pivot(v, own, largest);

  UNROLL for (int i = 0; i < v.kept; ++i) {
    if (!is_inside(v.f, at, i, 0)) continue;
    float powers = 0, products = 0;
    UNROLL for (int j = 0; j < JA_PACKET; ++j) {
      if (is_past_end(v.f, at, i, j)) continue;
      const float power = exp_for(v.f.type, value_at(v.f.type, &held->x[i], j) - largest);
      powers += power;
      if (v.backward) products += power * value_at(v.f.type, &held->dout[i], j);
    }
    own->sums[POWERS] += powers;
    own->sums[PRODUCTS] += products;
    keep_packed(v.f.type, &held->x[i]);
    if (v.backward) keep_packed(v.f.type, &held->dout[i]);
  }
}

DEVICE ja_row_summary merge_over_row(const params *p, variant v, ja_row_summary own, float count) {
  SHARED float exchange[MAX_WAVES];
  SHARED float second_exchange[2 * MAX_WAVES];
  float largest = own.pivot;
  reduce_over_row(LARGEST, &largest, 1, p->shape.row_threads, exchange);
  move_pivot(v, &own, largest);
  sum_over_row(own.sums, v.backward ? 2 : 1, p->shape.row_threads, second_exchange);
  own.count = count;
  return own;
}

DEVICE void write_chunk(const params *p, variant v, const span *at, chunk *held,
                        ja_row_summary row) {
  const float scale = fast_inverse(row.sums[POWERS]), mean = row.sums[PRODUCTS] * scale;
  UNROLL for (int i = 0; i < v.kept; ++i) {
    float values[JA_PACKET];
    UNROLL for (int j = 0; j < JA_PACKET; ++j) {
      values[j] = exp_for(v.f.type, value_at(v.f.type, &held->x[i], j) - row.pivot) * scale;
      if (v.backward) values[j] *= value_at(v.f.type, &held->dout[i], j) - mean;
    }
    store_to(v.f, p->out, at, i, values);
  }
}

#endif
