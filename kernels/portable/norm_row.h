// A forward pass's first look at a row: it adds the residual, and keeps what fits in registers.
#ifndef JA_PORTABLE_NORM_ROW_H
#define JA_PORTABLE_NORM_ROW_H

#include "portable/norm.h"

enum { MAX_KEPT = 4 };

// One row of each tensor. A thread past the last row has width 0, and still takes part in the sum.
typedef struct row_data {
  void *out, *sum, *x, *residual;
  int64_t width;
  bool adds;  // whether there is a residual
} row_data;

// Loads `count` packets, and adds the residual to them if there is one.
DEVICE void read_packets(format f, const row_data *row, int64_t first, int step, int count,
                         packet *x) {
  UNROLL for (int i = 0; i < count; ++i) x[i] =
      load_packet(f, row->x, first + i * step, row->width);
  if (!row->adds) return;
  packet residual[MAX_KEPT];
  UNROLL for (int i = 0; i < count; ++i) {
    residual[i] = load_packet(f, row->residual, first + i * step, row->width);
  }
  UNROLL for (int i = 0; i < count; ++i) {
    float sum[JA_PACKET];
    UNROLL for (int j = 0; j < JA_PACKET; ++j) {
      sum[j] = value_at(f.type, &x[i], j) + value_at(f.type, &residual[i], j);
    }
    x[i] = round_packet(f.type, sum);
    store_packet(f, row->sum, first + i * step, row->width, x[i]);
  }
}

DEVICE float squares_of(ja_dtype type, const packet *x) {
  float squares = 0;
  UNROLL for (int i = 0; i < JA_PACKET; ++i) squares += value_at(type, x, i) * value_at(type, x, i);
  return squares;
}

// The column of a thread's first packet that is not kept.
DEVICE int tail_of(row_place place, int kept) { return place.first + kept * place.step; }

// Leaves this thread's first packets in `x`, and gives their squares.
DEVICE float read_kept(format f, const row_data *row, row_place place, int kept, bool packed,
                       packet *x) {
  read_packets(f, row, place.first, place.step, kept, x);
  float squares = 0;
  UNROLL for (int i = 0; i < kept; ++i) {
    squares += squares_of(f.type, &x[i]);
    if (packed) keep_packed(f.type, &x[i]);
  }
  return squares;
}

// The same, but gives the squares of all its packets.
DEVICE float read_row(format f, const row_data *row, row_place place, int kept, bool packed,
                      packet *x) {
  float squares = read_kept(f, row, place, kept, packed, x);
  NO_UNROLL for (int64_t column = tail_of(place, kept); column < row->width; column += place.step) {
    packet more;
    read_packets(f, row, column, 0, 1, &more);
    squares += squares_of(f.type, &more);
  }
  return squares;
}

DEVICE packet read_again(format f, const row_data *row, int64_t column) {
  return load_packet(f, row->adds ? row->sum : row->x, column, row->width);
}

#endif
