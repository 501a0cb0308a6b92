// Loads, stores and arithmetic on vectors of f32, the same for every instruction set.
#ifndef JA_CPU_VECTOR_H
#define JA_CPU_VECTOR_H

#include <string.h>

#include "core/tensor.h"
#include "core/workspace.h"
#include "cpu/simd.h"

// Calls an inline function with a constant type as its first argument, which folds away the
// branches on the type in its loads and stores.
#define JA_SPECIALIZE_16(dtype, function, ...) \
  ((dtype) == JA_BF16 ? function(JA_BF16, __VA_ARGS__) : function(JA_F16, __VA_ARGS__))
#define JA_SPECIALIZE(dtype, function, ...)          \
  ((dtype) == JA_F32 ? function(JA_F32, __VA_ARGS__) \
                     : JA_SPECIALIZE_16(dtype, function, __VA_ARGS__))

typedef vec unaligned_vec __attribute__((aligned(1), may_alias));
typedef vec_u16 unaligned_vec_u16 __attribute__((aligned(1), may_alias));

static inline float *take_floats(ja_arena *arena, int64_t count) {
  return ja_arena_take(arena, count * (int64_t)sizeof(float));
}

static inline void clear_floats(float *array, int64_t count) {
  memset(array, 0, (size_t)count * sizeof(float));
}

// Whole vectors of f32, for scratch arrays, which are padded to suit.
JA_INLINE vec vec_get(const float *from) { return *(const unaligned_vec *)from; }
JA_INLINE void vec_put(float *to, vec value) { *(unaligned_vec *)to = value; }

JA_INLINE vec vec_decode(ja_dtype dtype, vec_u16 bits) {
  return dtype == JA_BF16 ? (vec)(vec_widen(bits) << 16) : vec_from_f16(bits);
}

JA_INLINE vec_u16 vec_encode(ja_dtype dtype, vec value) {
  if (dtype == JA_F16) return vec_to_f16(value);
  const vec_u32 bits = (vec_u32)value;
  const vec_u32 nearest_even = bits + 0x7fff + (bits >> 16 & 1);
  const vec_u32 quiet = bits | 0x400000;  // rounding could carry a NaN into infinity or zero
  const vec_i32 is_nan = value != value;  // NOLINT(misc-redundant-expression)
  return vec_narrow((vec_u32)vec_select(is_nan, (vec)quiet, (vec)nearest_even) >> 16);
}

JA_INLINE vec vec_load_whole(ja_dtype dtype, const void *from) {
  if (dtype == JA_F32) return *(const unaligned_vec *)from;
  return vec_decode(dtype, *(const unaligned_vec_u16 *)from);
}

// The elements from `index` of a row of `size`. Lanes past its end are zero, and are not read.
JA_INLINE vec vec_load(ja_dtype dtype, const void *row, int64_t index, int64_t size) {
  const char *from = (const char *)row + index * ja_dtype_bytes(dtype);
  if (__builtin_expect(index + LANES <= size, 1)) return vec_load_whole(dtype, from);
  const vec tail = vec_load_bytes(from, (size - index) * ja_dtype_bytes(dtype));
  return vec_load_whole(dtype, &tail);
}

JA_INLINE void vec_store_whole(ja_dtype dtype, void *to, vec value) {
  if (dtype == JA_F32) {
    *(unaligned_vec *)to = value;
  } else {
    *(unaligned_vec_u16 *)to = vec_encode(dtype, value);
  }
}

JA_INLINE void vec_store(ja_dtype dtype, void *row, int64_t index, int64_t size, vec value) {
  char *to = (char *)row + index * ja_dtype_bytes(dtype);
  if (__builtin_expect(index + LANES <= size, 1)) {
    vec_store_whole(dtype, to, value);
  } else {
    vec tail = {0};
    vec_store_whole(dtype, &tail, value);
    vec_store_bytes(to, (size - index) * ja_dtype_bytes(dtype), tail);
  }
}

enum { PAIRS = 2 * LANES };  // the 16-bit elements that fill a vector

// Splits PAIRS consecutive 16-bit elements into those at even and at odd places.
JA_INLINE vec vec_even(ja_dtype dtype, vec pairs) {
  const vec_u32 bits = (vec_u32)pairs;
  return dtype == JA_BF16 ? (vec)(bits << 16) : vec_from_f16(vec_narrow(bits & 0xffff));
}

JA_INLINE vec vec_odd(ja_dtype dtype, vec pairs) {
  const vec_u32 bits = (vec_u32)pairs;
  return dtype == JA_BF16 ? (vec)(bits & 0xffff0000) : vec_from_f16(vec_narrow(bits >> 16));
}

// PAIRS elements of 16 bits, not yet converted; otherwise like vec_load.
JA_INLINE vec vec_load_pairs(const uint16_t *row, int64_t index, int64_t size) {
  if (__builtin_expect(size - index >= PAIRS, 1)) {
    return *(const unaligned_vec *)(row + index);
  }
  return vec_load_bytes(row + index, 2 * (size - index));
}

JA_INLINE vec_i32 vec_lane_numbers(void) {
  vec_i32 numbers = {0};
  JA_UNROLL
  for (int lane = 0; lane < LANES; ++lane) numbers[lane] = lane;
  return numbers;
}

JA_INLINE bool vec_any(vec_i32 mask) {
  int32_t any = 0;
  JA_UNROLL
  for (int lane = 0; lane < LANES; ++lane) any |= mask[lane];
  return any != 0;
}

JA_INLINE vec_i32 vec_splat_i32(int32_t value) { return value + (vec_i32){0}; }

JA_INLINE vec vec_abs(vec x) { return (vec)((vec_u32)x & 0x7fffffff); }

JA_INLINE float vec_sum(vec value) {
  JA_UNROLL
  for (int half = LANES / 2; half > 0; half /= 2) {
    vec upper = value;
    JA_UNROLL
    for (int lane = 0; lane < LANES; ++lane) upper[lane] = value[lane ^ half];
    value += upper;
  }
  return value[0];
}

// e^x for x below 88, within 3e-7 of itself. NaN stays NaN, and what would be subnormal is zero.
JA_INLINE vec vec_exp(vec x) {
  // Adding 1.5 * 2^23 rounds x / ln 2 to a whole n, and leaves n + 127 in the low bits.
  const vec magic = vec_splat(0x1.8p23F + 127);
  const vec biased = vec_fma(x, vec_splat(0x1.715476p0F), magic);
  const vec n = biased - magic;
  // r = x - n ln 2, with ln 2 in two parts of which the first multiplies exactly.
  const vec r = vec_fma(n, vec_splat(-0x1.7f7d1cp-20F), vec_fma(n, vec_splat(-0x1.62e4p-1F), x));
  // A minimax fit of the relative error over |r| <= ln 2 / 2.
  vec series = vec_fma(vec_splat(0.00829022937F), r, vec_splat(0.0418983921F));
  series = vec_fma(series, r, vec_splat(0.166676402F));
  series = vec_fma(series, r, vec_splat(0.499991447F));
  series = vec_fma(series, r, vec_splat(0.999999702F));
  series = vec_fma(series, r, vec_splat(1));
  const vec power_of_two = (vec)((vec_u32)biased << 23);
  return vec_select(x < -87.3F, (vec){0}, series * power_of_two);
}

// Within 3e-7 of itself, however small x is. Below 1, where 1 - e^-2|x| would cancel, it takes five
// terms of Lambert's continued fraction.
JA_INLINE vec vec_tanh(vec x) {
  const vec size = vec_abs(x), square = x * x, decay = vec_exp(-2 * size);
  const vec_i32 small = size < 1;
  const vec numerator = size * vec_fma(square + 105, square, vec_splat(945));
  const vec denominator = vec_fma(15 * square + 420, square, vec_splat(945));
  const vec ratio =
      vec_select(small, numerator, 1 - decay) / vec_select(small, denominator, 1 + decay);
  return (vec)((vec_u32)ratio | ((vec_u32)x & 0x80000000));
}

#endif
