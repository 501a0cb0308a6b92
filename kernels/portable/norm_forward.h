// The steps of a sweep for RMSNorm and LayerNorm, with or without a residual.
//
// LayerNorm sums the differences from a pivot near the mean, and their squares. The first sum then
// gives the rest of the mean, so neither the variance nor a result suffers from a large one.
#ifndef JA_PORTABLE_NORM_FORWARD_H
#define JA_PORTABLE_NORM_FORWARD_H

#include "portable/narrow.h"
#include "portable/norm_params.h"
#include "portable/norm_row.h"

typedef ja_norm_params params;
typedef struct chunk {
  packet x[MAX_KEPT];
} chunk;

#include "portable/sweep.h"

enum { SQUARES, DEVIATIONS };

DEVICE ja_row_summary empty_summary(void) {
  const ja_row_summary empty = {0, 0, {0, 0}};
  return empty;
}

DEVICE float total_of(const ja_row_summary *s) { return s->pivot * s->count + s->sums[DEVIATIONS]; }

// Moves the pivot to about total / count. All its uses must see one rounded number, so it is not a
// plain product, which the compiler would fuse into some of them.
DEVICE void move_pivot(ja_row_summary *s, float total, float count) {
  const float pivot = fused(total, fast_inverse(count), 0);
  const float step = s->pivot - pivot, deviations = s->sums[DEVIATIONS] + s->count * step;
  s->sums[SQUARES] += step * (s->sums[DEVIATIONS] + deviations);
  s->sums[DEVIATIONS] = deviations;
  s->pivot = pivot;
}

DEVICE int count_inside(format f, const span *at, int i) {
  const int left = at->width - column_of(at, i);
  return left <= 0 ? 0 : f.aligned || left > JA_PACKET ? JA_PACKET : left;
}

// The pivot becomes the mean of the thread's earlier elements and its first new packet. Those are
// at least a quarter of all, which bounds how much the squares can cancel.
DEVICE void add_deviations(variant v, const span *at, chunk *held, ja_row_summary *own) {
  float total = total_of(own);
  UNROLL for (int j = 0; j < JA_PACKET; ++j) total += value_at(v.f.type, &held->x[0], j);
  move_pivot(own, total, larger(own->count + (float)count_inside(v.f, at, 0), 1));

  int count = 0;
  float squares = 0, deviations = 0;
  UNROLL for (int i = 0; i < v.kept; ++i) {
    if (is_inside(v.f, at, i, 0)) {
      UNROLL for (int j = 0; j < JA_PACKET; ++j) {
        if (is_past_end(v.f, at, i, j)) continue;
        const float deviation = value_at(v.f.type, &held->x[i], j) - own->pivot;
        squares += deviation * deviation;
        deviations += deviation;
      }
    }
    count += count_inside(v.f, at, i);
    keep_packed(v.f.type, &held->x[i]);
  }
  own->count += (float)count;
  own->sums[SQUARES] += squares;
  own->sums[DEVIATIONS] += deviations;
}

DEVICE void measure_chunk(const params *p, variant v, const span *at, chunk *held,
                          ja_row_summary *own) {
  const row_data row = {
      NULL,      start_of(v.f, p->sum, at), start_of(v.f, p->x, at), start_of(v.f, p->residual, at),
      at->width, p->residual.data != NULL};
  const float squares = read_kept(v.f, &row, at->place, v.kept, true, held->x);
  if (v.centers) {
    add_deviations(v, at, held, own);
  } else {
    own->sums[SQUARES] += squares;
  }
}

DEVICE ja_row_summary merge_over_row(const params *p, variant v, ja_row_summary own, float count) {
  SHARED float exchange[MAX_WAVES];
  SHARED float second_exchange[2 * MAX_WAVES];
  if (!v.centers) {
    sum_over_row(&own.sums[SQUARES], 1, p->shape.row_threads, exchange);
    return own;
  }
  float total = total_of(&own);
  sum_over_row(&total, 1, p->shape.row_threads, exchange);
  move_pivot(&own, total, count);
  sum_over_row(own.sums, 2, p->shape.row_threads, second_exchange);
  own.count = count;
  return own;
}

DEVICE void reload_chunk(const params *p, variant v, const span *at, chunk *held) {
  const ja_rows source = p->residual.data ? p->sum : p->x;
  UNROLL for (int i = 0; i < v.kept; ++i) held->x[i] = load_from(v.f, source, at, i);
}

// The mean lies `offset` above the pivot.
DEVICE void write_normalised(const params *p, variant v, const span *at, const chunk *held,
                             float pivot, float offset, float scale) {
  UNROLL for (int i = 0; i < v.kept; ++i) {
    float values[JA_PACKET], beta[JA_PACKET];
    load_weights(p->shape.gamma_type, p->shape.gamma, v.f, at, i, values);
    if (v.centers) load_weights(p->beta_type, p->beta, v.f, at, i, beta);
    UNROLL for (int j = 0; j < JA_PACKET; ++j) {
      const float x = value_at(v.f.type, &held->x[i], j);
      values[j] = v.centers ? (x - pivot - offset) * scale * values[j] + beta[j]
                            : x * scale * (values[j] + p->gamma_offset);
    }
    store_to(v.f, p->out, at, i, values);
  }
}

DEVICE void write_chunk(const params *p, variant v, const span *at, chunk *held,
                        ja_row_summary row) {
  const float offset = row.sums[DEVIATIONS] * p->shape.inverse_width;
  const float scale = v.centers ? inverse_deviation(&p->shape, row.sums[SQUARES], offset)
                                : inverse_rms(&p->shape, row.sums[SQUARES]);
  if (v.f.aligned && p->shape.gamma_type == v.f.type && (!v.centers || p->beta_type == v.f.type)) {
    // The usual case has its own copy of the code, with no branch between the weights' loads.
    params usual = *p;
    usual.shape.gamma_type = usual.beta_type = v.f.type;
    write_normalised(&usual, v, at, held, row.pivot, offset, scale);
  } else {
    write_normalised(p, v, at, held, row.pivot, offset, scale);
  }
  if (v.centers && p->mean && at->start + at->place.first == 0 && at->row < p->shape.rows) {
    p->mean[at->row] = at->width > 0 ? row.pivot + offset : 0;
  }
}

#endif
