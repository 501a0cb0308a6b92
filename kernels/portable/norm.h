// What the norm kernels share: a row's threads, their sums, and gamma. See ja_norm_shape.
#ifndef JA_PORTABLE_NORM_H
#define JA_PORTABLE_NORM_H

#include "portable/packet.h"

enum { MAX_WAVES = JA_NORM_MAX_THREADS / WAVE };

// A thread's packets start at columns first, first + step, and so on.
typedef struct row_place {
  int row, rows;  // its row among the block's
  int first, step;
} row_place;

// Where a row has the whole block.
DEVICE row_place place_in_block(void) {
  const row_place place = {0, 1, (int)(thread_index() * JA_PACKET),
                           (int)(block_threads() * JA_PACKET)};
  return place;
}

DEVICE row_place find_place(const ja_norm_shape *shape) {
  // A division would cost a thread as much as a packet. Only powers of two share a block.
  const uint32_t threads = (uint32_t)shape->row_threads;
  const uint32_t shift = (ja_bits_of((float)(2 * threads - 1)) >> 23) - 127;  // log2, rounded up
  const uint32_t row = thread_index() >> shift;
  const row_place place = {(int)row, (int)((block_threads() - 1) >> shift) + 1,
                           (int)((thread_index() - (row << shift)) * JA_PACKET),
                           (int)(threads * JA_PACKET)};
  return place;
}

typedef enum reduction { TOTAL, LARGEST } reduction;

DEVICE float join(reduction kind, float a, float b) { return kind == TOTAL ? a + b : larger(a, b); }

DEVICE void reduce_over_lanes(reduction kind, float *values, int count, int lanes) {
  UNROLL for (int mask = 1; mask < WAVE; mask *= 2) {
    if (mask >= lanes) continue;
    UNROLL for (int i = 0; i < count; ++i) {
      values[i] = join(kind, values[i], shuffle_xor(values[i], mask));
    }
  }
}

// Replaces `count` values by their reductions over the row's threads, in a fixed order. The whole
// block must call it. `exchange` holds count * MAX_WAVES floats, and the next call needs another.
DEVICE void reduce_over_row(reduction kind, float *values, int count, int row_threads,
                            float *exchange) {
  if (row_threads < WAVE) {
    reduce_over_lanes(kind, values, count, row_threads);
    return;
  }
  reduce_over_lanes(kind, values, count, WAVE);
  if (row_threads == WAVE) return;
  const int lane = (int)thread_index() % WAVE, wave = (int)thread_index() / WAVE;
  UNROLL for (int i = 0; i < count; ++i) {
    if (lane == 0) exchange[i * MAX_WAVES + wave] = values[i];
  }
  block_barrier();
  const int source = lane % MAX_WAVES;
  const float neutral = kind == TOTAL ? 0 : -infinity();
  UNROLL for (int i = 0; i < count; ++i) {
    values[i] = source * WAVE < row_threads ? exchange[i * MAX_WAVES + source] : neutral;
  }
  reduce_over_lanes(kind, values, count, MAX_WAVES);
}

DEVICE void sum_over_row(float *values, int count, int row_threads, float *exchange) {
  reduce_over_row(TOTAL, values, count, row_threads, exchange);
}

DEVICE float inverse_rms(const ja_norm_shape *shape, float sum_of_squares) {
  return inverse_sqrt(sum_of_squares * shape->inverse_width + shape->epsilon);
}

// Weights are a small part of the traffic, so their type is a branch rather than a variant.
DEVICE void load_any_type(ja_dtype type, bool aligned, const void *weights, int64_t column,
                          int64_t width, float *values) {
  if (type == JA_BF16) {
    load_values(format_of(JA_BF16, aligned), weights, column, width, values);
  } else if (type == JA_F16) {
    load_values(format_of(JA_F16, aligned), weights, column, width, values);
  } else {
    load_values(format_of(JA_F32, aligned), weights, column, width, values);
  }
}

DEVICE void load_gamma(const ja_norm_shape *shape, bool aligned, int64_t column, float *values) {
  load_any_type(shape->gamma_type, aligned, shape->gamma, column, shape->width, values);
}

// A packet that waits through a row's sum should wait packed, not as twice as many floats.
DEVICE void keep_packed(ja_dtype type, packet *kept) {
  UNROLL for (int i = 0; i < JA_PACKET / 2; ++i) {
    if (type != JA_F32) kept->words[i] = opaque(kept->words[i]);
  }
}

#endif
