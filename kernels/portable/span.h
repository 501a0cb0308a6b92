// A stretch of one row that its threads hold in registers.
#ifndef JA_PORTABLE_SPAN_H
#define JA_PORTABLE_SPAN_H

#include "portable/norm.h"

// The constants that make one kernel of a file's code.
typedef struct variant {
  format f;
  int kept;       // packets that a thread holds
  bool in_parts;  // a row may be longer than that
  bool centers;   // LayerNorm rather than RMSNorm
  bool backward;  // of softmax
} variant;

// Columns count from `start`. A row past the last has width 0, and still takes part in the sums.
typedef struct span {
  int64_t row, start;
  int width;
  row_place place;
} span;

// The span from `start`, of a row or a piece that stops at `end`.
DEVICE span span_from(variant v, row_place place, int64_t row, int64_t start, int64_t end) {
  const int64_t most = v.kept * place.step;
  const span made = {row, start, (int)(v.in_parts && end - start > most ? most : end - start),
                     place};
  return made;
}

// The same span, whose addresses the compiler must work out again and not keep in registers.
DEVICE span span_afresh(span at) {
  at.place.first = (int)opaque((uint32_t)at.place.first);
  return at;
}

// Of the thread's packet number `i`.
DEVICE int column_of(const span *at, int i) { return at->place.first + i * at->place.step; }

// Whether element `j` of that packet lies within the span.
DEVICE bool is_inside(format f, const span *at, int i, int j) {
  return column_of(at, i) + (f.aligned ? 0 : j) < at->width;
}

// The opposite, for a packet that begins within it. It is never so for aligned rows.
DEVICE bool is_past_end(format f, const span *at, int i, int j) {
  return !f.aligned && !is_inside(f, at, i, j);
}

DEVICE void *start_of(format f, ja_rows matrix, const span *at) {
  return element_at(f.type, row_of(f, matrix, at->row), at->start);
}

DEVICE packet load_from(format f, ja_rows matrix, const span *at, int i) {
  return load_packet(f, start_of(f, matrix, at), column_of(at, i), at->width);
}

DEVICE void store_to(format f, ja_rows matrix, const span *at, int i, const float *values) {
  store_values(f, start_of(f, matrix, at), column_of(at, i), at->width, values);
}

// A packet of gamma or of beta.
DEVICE void load_weights(ja_dtype type, const void *weights, format f, const span *at, int i,
                         float *values) {
  load_any_type(type, f.aligned, element_at(type, weights, at->start), column_of(at, i), at->width,
                values);
}

// The squares are those of the differences from a pivot, which lies `offset` below the mean.
DEVICE float inverse_deviation(const ja_norm_shape *shape, float sum_of_squares, float offset) {
  const float variance = sum_of_squares * shape->inverse_width - offset * offset;
  return inverse_sqrt((variance < 0 ? 0 : variance) + shape->epsilon);
}

#endif
