// The backward pass of RMSNorm and LayerNorm. A thread owns the same columns of every row that it
// meets, so its shares of dgamma and dbeta stay on the chip until the end.
#include "common/overlap.h"
#include "portable/norm_gradient.h"

enum { KEPT = JA_NORM_BACKWARD_KEPT, MAX_KEPT = JA_NORM_WIDE_KEPT };

// The strip in the row that is dealt as number `index`. After a launch that measured the rows, the
// last come first, since the cache still holds them.
DEVICE span in_row(const params *p, variant v, span strip, int64_t index) {
  strip.row = v.in_parts ? p->shape.rows - 1 - index : index;
  if (index >= p->shape.rows) strip.width = 0;
  return v.kept == KEPT ? strip : span_afresh(strip);
}

DEVICE void prefetch_span(variant v, ja_rows matrix, const span *at) {
  UNROLL for (int i = 0; i < v.kept; ++i) {
    if (is_inside(v.f, at, i, 0)) {
      prefetch(element_at(v.f.type, start_of(v.f, matrix, at), column_of(at, i)));
    }
  }
}

DEVICE void add_measured_sums(const params *p, variant v, int64_t row, float *sums) {
  const float *measured = p->sums + row * p->pieces * JA_NORM_SUMS;
  NO_UNROLL for (uint32_t piece = 0; piece < p->pieces; ++piece, measured += JA_NORM_SUMS) {
    UNROLL for (int k = 0; k < sum_count(v); ++k) sums[k] += measured[k];
  }
}

// Registers hold the dgamma of a thread's first KEPT packets, and shared memory that of the others.
typedef enum direction { PARK, FETCH } direction;

DEVICE void move_dgamma(direction way, int i, shares *own) {
  SHARED float parked[MAX_KEPT - KEPT][JA_PACKET][JA_NORM_MAX_THREADS];
  UNROLL for (int j = 0; i >= KEPT && j < JA_PACKET; ++j) {
    if (way == PARK) parked[i - KEPT][j][thread_index()] = own->dgamma[j];
    if (way == FETCH) own->dgamma[j] = parked[i - KEPT][j][thread_index()];
  }
}

// Adds up the shares of the block's rows, and stores the sum.
DEVICE void store_shares(const params *p, variant v, ja_rows partials, const span *strip, int i,
                         float *share) {
  SHARED float others[JA_PACKET][JA_BLOCK];
  if (!v.in_parts && v.kept == KEPT && strip->place.rows > 1) {
    block_barrier();
    UNROLL for (int j = 0; j < JA_PACKET; ++j) others[j][thread_index()] = share[j];
    block_barrier();
    if (strip->place.row > 0) return;
    NO_UNROLL for (int row = 1; row < strip->place.rows; ++row) {
      UNROLL for (int j = 0; j < JA_PACKET; ++j) share[j] +=
          others[j][row * p->shape.row_threads + thread_index()];
    }
  }
  store_to(format_of(JA_F32, true), partials, strip, i, share);
}

DEVICE void norm_backward(const params *p, variant v) {
  SHARED float exchange[2][JA_NORM_SUMS * MAX_WAVES];
  const ja_norm_shape *shape = &p->shape;
  const row_place place = v.kept > KEPT ? place_in_block() : find_place(shape);
  const uint32_t strips = v.in_parts ? grid_blocks() / p->groups : 1;
  const span strip =
      span_from(v, place, block_index() / strips,
                (int64_t)(block_index() % strips) * v.kept * place.step, shape->width);
  const int64_t start = strip.row * place.rows, stride = (int64_t)p->groups * place.rows;

  // Few blocks fit an SM, so the next row is on its way while this one is worked on: to registers
  // where they allow, and otherwise to L2. In the first case gamma must be held too: loads return
  // in order, and it would queue behind that row.
  const bool ahead = v.f.aligned && v.f.type != JA_F32 && v.kept == KEPT && !v.in_parts;
  float gamma[MAX_KEPT][JA_PACKET];
  shares own[MAX_KEPT] = {{{0}, {0}}};
  UNROLL for (int i = 0; i < v.kept; ++i) move_dgamma(PARK, i, &own[i]);
  inputs next[MAX_KEPT];
  packet dsum[MAX_KEPT];
  const span first = in_row(p, v, strip, start + place.row);
  float next_pivot = load_pivot(p, v, &first);
  UNROLL for (int i = 0; ahead && i < v.kept; ++i) {
    next[i] = load_inputs(p, v.f, &first, i);
    dsum[i] = load_dsum(p, v.f, &first, i);
    load_scales(p, v, &strip, i, gamma[i]);
  }

  int turn = 0;
  NO_UNROLL for (int64_t top = start; top < shape->rows; top += stride, turn ^= 1) {
    const span at = in_row(p, v, strip, top + place.row);
    const span later = in_row(p, v, strip, top + place.row + stride);
    const float pivot = next_pivot;
    next_pivot = load_pivot(p, v, &later);
    inputs in[MAX_KEPT];
    UNROLL for (int i = 0; i < v.kept; ++i) {
      in[i] = ahead ? next[i] : load_inputs(p, v.f, &at, i);
      if (ahead) next[i] = load_inputs(p, v.f, &later, i);
    }
    if (!ahead) prefetch_span(v, p->x, &later);
    if (!ahead) prefetch_span(v, p->dout, &later);

    float sums[JA_NORM_SUMS] = {0};
    UNROLL for (int i = 0; !v.in_parts && i < v.kept; ++i) {
      if (!ahead) load_scales(p, v, &at, i, gamma[i]);
      add_to_sums(v, &at, i, &in[i], gamma[i], pivot, sums);
      keep_packed(v.f.type, &in[i].x);
      keep_packed(v.f.type, &in[i].dout);
    }
    // No registers are left for the next dsum until this one is used.
    if (p->dsum.data) prefetch_span(v, p->dsum, &later);
    if (v.in_parts) {
      add_measured_sums(p, v, at.row, sums);
    } else {
      sum_over_row(sums, sum_count(v), shape->row_threads, exchange[turn]);
    }
    if (at.width == 0) continue;

    const row_terms terms = terms_of(shape, v, pivot, sums);
    UNROLL for (int i = 0; i < v.kept; ++i) {
      if (!ahead) load_scales(p, v, &at, i, gamma[i]);
      // LayerNorm's widest rows leave no registers for dout, which waits in L1.
      if (v.centers && v.kept > KEPT) in[i].dout = load_from(v.f, p->dout, &at, i);
      if (!ahead) dsum[i] = load_dsum(p, v.f, &at, i);
      float dx[JA_PACKET];
      move_dgamma(FETCH, i, &own[i]);
      differentiate(v, &in[i], dsum[i], gamma[i], &terms, dx, &own[i]);
      move_dgamma(PARK, i, &own[i]);
      store_to(v.f, p->dx, &at, i, dx);
    }
    UNROLL for (int i = 0; ahead && i < v.kept; ++i) dsum[i] = load_dsum(p, v.f, &later, i);
  }

  UNROLL for (int i = 0; i < v.kept; ++i) {
    move_dgamma(FETCH, i, &own[i]);
    store_shares(p, v, p->partials[0], &strip, i, own[i].dgamma);
    if (v.centers) store_shares(p, v, p->partials[1], &strip, i, own[i].dbeta);
  }
}

// A block sums one piece of a row that is too long for the registers.
DEVICE void measure(const params *p, variant v) {
  SHARED float exchange[JA_NORM_SUMS * MAX_WAVES];
  const row_place place = find_place(&p->shape);
  const int64_t row = block_index() / p->pieces, begin = block_index() % p->pieces * p->piece_width;
  const int64_t end =
      begin + p->piece_width < p->shape.width ? begin + p->piece_width : p->shape.width;
  const span first = span_from(v, place, row, begin, end);
  const float pivot = load_pivot(p, v, &first);
  float sums[JA_NORM_SUMS] = {0};
  NO_UNROLL for (int64_t start = begin; start < end; start += v.kept * place.step) {
    const span at = span_from(v, place, row, start, end);
    inputs in[KEPT];
    UNROLL for (int i = 0; i < v.kept; ++i) in[i] = load_inputs(p, v.f, &at, i);
    float of_chunk[JA_NORM_SUMS] = {0};
    UNROLL for (int i = 0; i < v.kept; ++i) {
      float gamma[JA_PACKET];
      load_scales(p, v, &at, i, gamma);
      add_to_sums(v, &at, i, &in[i], gamma, pivot, of_chunk);
    }
    UNROLL for (int k = 0; k < sum_count(v); ++k) sums[k] += of_chunk[k];
  }
  sum_over_row(sums, sum_count(v), p->shape.row_threads, exchange);
  UNROLL for (int k = 0; k < sum_count(v); ++k) {
    if (thread_index() == 0) p->sums[(int64_t)block_index() * JA_NORM_SUMS + k] = sums[k];
  }
}

#define DEFINE_ONE(name, body, kept, in_parts, centers, type, aligned)            \
  KERNEL(JA_NORM_MAX_THREADS) name(const params p) {                              \
    const variant v = {format_of(type, aligned), kept, in_parts, centers, false}; \
    ja_take_turn();                                                               \
    body(&p, v);                                                                  \
  }
#define DEFINE_BOTH(suffix, body, kept, in_parts, ...)                                \
  DEFINE_ONE(ja_rms_norm_backward_##suffix, body, kept, in_parts, false, __VA_ARGS__) \
  DEFINE_ONE(ja_layer_norm_backward_##suffix, body, kept, in_parts, true, __VA_ARGS__)
#define DEFINE(suffix, ...)                                       \
  DEFINE_BOTH(suffix, norm_backward, KEPT, false, __VA_ARGS__)    \
  DEFINE_BOTH(suffix##_measure, measure, KEPT, true, __VA_ARGS__) \
  DEFINE_BOTH(suffix##_strips, norm_backward, KEPT, true, __VA_ARGS__)
#define DEFINE_WIDE(suffix, ...) \
  DEFINE_BOTH(suffix##_wide, norm_backward, MAX_KEPT, false, __VA_ARGS__)
JA_NORM_BACKWARD_VARIANTS(DEFINE)
JA_NORM_WIDE_VARIANTS(DEFINE_WIDE)

KERNEL(JA_SUM_THREADS) ja_sum_partials(const ja_sum_partials_params p) {
  SHARED float sums[JA_SUM_THREADS];
  ja_take_turn();
  const bool second = block_index() >= p.blocks_each;
  const ja_rows partials = second ? p.partials[1] : p.partials[0];
  const uint32_t columns = 1U << p.column_bits, slices = JA_SUM_THREADS >> p.column_bits;
  const uint32_t lane = thread_index() & (columns - 1), slice = thread_index() >> p.column_bits;
  const int64_t column = (int64_t)(block_index() - (second ? p.blocks_each : 0)) * columns + lane;
  float sum = 0;
  if (column < p.width) {
    _Pragma("unroll 8") for (uint32_t row = slice; row < p.rows; row += slices) {
      sum += ((const float *)partials.data)[row * partials.stride + column];
    }
  }
  sums[thread_index()] = sum;
  block_barrier();
  if (slice > 0 || column >= p.width) return;
  _Pragma("unroll 8") for (uint32_t other = 1; other < slices; ++other) {
    sum += sums[other * columns + lane];
  }
  const ja_dtype type = second ? p.out_types[1] : p.out_types[0];
  store_bits(type, second ? p.out[1] : p.out[0], column,
             type == JA_F32 ? ja_bits_of(sum) : round_pair(type, sum, 0));
}
