// The vector type, and the few operations that differ between instruction sets. No other file
// uses an intrinsic.
#ifndef JA_CPU_SIMD_H
#define JA_CPU_SIMD_H

#include "common/inline.h"

#define JA_UNROLL _Pragma("GCC unroll 32")

#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, VECTOR_REGISTERS = 32 };
#elif defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 8, VECTOR_REGISTERS = 16 };
#elif defined(__aarch64__)
#include <arm_neon.h>
enum { LANES = 4, VECTOR_REGISTERS = 32 };
#else
enum { LANES = 4, VECTOR_REGISTERS = 16 };
#endif

enum { TABLE = 16 };  // the entries that vec_lookup reads

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t vec_i32 __attribute__((vector_size(4 * LANES)));  // also a comparison's result
typedef uint32_t vec_u32 __attribute__((vector_size(4 * LANES)));
typedef uint16_t vec_u16 __attribute__((vector_size(2 * LANES)));

JA_INLINE vec vec_splat(float value) { return value - (vec){0}; }  // x - 0 is x, even for -0

JA_INLINE vec vec_select(vec_i32 mask, vec yes, vec no) {
  return (vec)((mask & (vec_i32)yes) | (~mask & (vec_i32)no));
}

// The first `bytes` of a vector, fewer than all. A load puts zeros after them.
#if defined(__AVX512F__)
JA_INLINE vec vec_load_bytes(const void *from, int64_t bytes) {
  return (vec)_mm512_maskz_loadu_epi8((UINT64_C(1) << bytes) - 1, from);
}
JA_INLINE void vec_store_bytes(void *to, int64_t bytes, vec value) {
  _mm512_mask_storeu_epi8(to, (UINT64_C(1) << bytes) - 1, (__m512i)value);
}
#else
// Out of line, to keep the hot loops short.
__attribute__((noinline, unused)) static vec vec_load_bytes(const void *from, int64_t bytes) {
  vec value = {0};
  __builtin_memcpy(&value, from, (size_t)bytes);
  return value;
}
JA_INLINE void vec_store_bytes(void *to, int64_t bytes, vec value) {
  __builtin_memcpy(to, &value, (size_t)bytes);
}
#endif

// vec_dot_pairs adds to each lane of c the two products of the bf16 pairs in that lane of a and b.
// The instruction takes subnormal numbers for zeros. Only AMD's is faster than two of vec_fma.
#if defined(__AVX512F__)
JA_INLINE bool has_fast_pairs(void) {
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
}

JA_INLINE vec vec_dot_pairs(vec a, vec b, vec c) {
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

// To the nearest even bf16. Like vec_dot_pairs, it takes subnormal numbers for zeros.
JA_INLINE vec_u16 vec_round_pair_sums(vec sums) {
  vec_u16 rounded;
  __asm__("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(sums));
  return rounded;
}
#define JA_HAS_PAIRS 1
#else
#define JA_HAS_PAIRS 0
#endif

// Each instruction set defines:
//
//   vec_fma(a, b, c)             a * b + c, fused where the processor can
//   vec_max(a, b), vec_min(a, b) b if either is NaN
//   vec_max_i32, vec_min_i32     of signed integers
//   vec_lookup(table, index)     table[index % TABLE] in each lane
//   vec_load_u8, vec_store_u8    LANES bytes, one in the low end of each lane
//   vec_widen, vec_narrow        between 16 and 32 bits, for values below 2^16
//   vec_from_f16, vec_to_f16     IEEE conversions, rounding to nearest even
//   vec_transpose(rows)          of a square of LANES vectors, in place
#if defined(__AVX512F__)
JA_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
JA_INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }
JA_INLINE vec vec_min(vec a, vec b) { return _mm512_min_ps(a, b); }
JA_INLINE vec_i32 vec_max_i32(vec_i32 a, vec_i32 b) {
  return (vec_i32)_mm512_max_epi32((__m512i)a, (__m512i)b);
}
JA_INLINE vec_i32 vec_min_i32(vec_i32 a, vec_i32 b) {
  return (vec_i32)_mm512_min_epi32((__m512i)a, (__m512i)b);
}
JA_INLINE vec vec_lookup(const float table[TABLE], vec_u32 index) {
  return _mm512_permutexvar_ps((__m512i)index, _mm512_loadu_ps(table));
}
JA_INLINE vec_i32 vec_load_u8(const uint8_t *from) {
  return (vec_i32)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from));
}
JA_INLINE void vec_store_u8(uint8_t *to, vec_i32 x) {
  _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)x));
}
JA_INLINE vec_u32 vec_widen(vec_u16 x) { return (vec_u32)_mm512_cvtepu16_epi32((__m256i)x); }
JA_INLINE vec_u16 vec_narrow(vec_u32 x) { return (vec_u16)_mm512_cvtepi32_epi16((__m512i)x); }
JA_INLINE vec vec_from_f16(vec_u16 x) { return _mm512_cvtph_ps((__m256i)x); }
JA_INLINE vec_u16 vec_to_f16(vec x) {
  return (vec_u16)_mm512_maskz_cvtps_ph(UINT16_MAX, x, _MM_FROUND_TO_NEAREST_INT);
}

// Interleaving the two halves of the rows rotates the bits of (row, lane) by one place.
JA_INLINE void vec_transpose(vec rows[LANES]) {
  const vec_i32 low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  JA_UNROLL
  for (int round = 0; round < 4; ++round) {
    vec mixed[LANES];
    JA_UNROLL
    for (int i = 0; i < LANES; ++i) {
      const vec_i32 pick = i % 2 ? low + 8 : low;
      mixed[i] = _mm512_permutex2var_ps(rows[i / 2], (__m512i)pick, rows[i / 2 + 8]);
    }
    JA_UNROLL
    for (int i = 0; i < LANES; ++i) rows[i] = mixed[i];
  }
}

#elif defined(__AVX2__)
JA_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
JA_INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }
JA_INLINE vec vec_min(vec a, vec b) { return _mm256_min_ps(a, b); }
JA_INLINE vec_i32 vec_max_i32(vec_i32 a, vec_i32 b) {
  return (vec_i32)_mm256_max_epi32((__m256i)a, (__m256i)b);
}
JA_INLINE vec_i32 vec_min_i32(vec_i32 a, vec_i32 b) {
  return (vec_i32)_mm256_min_epi32((__m256i)a, (__m256i)b);
}
JA_INLINE vec vec_lookup(const float table[TABLE], vec_u32 index) {
  const vec low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)index);
  const vec high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), (__m256i)index);
  return _mm256_blendv_ps(low, high, (vec)(index << 28));
}
JA_INLINE vec_u32 vec_widen(vec_u16 x) { return (vec_u32)_mm256_cvtepu16_epi32((__m128i)x); }
JA_INLINE vec_u16 vec_narrow(vec_u32 x) {
  const __m128i high = _mm256_extracti128_si256((__m256i)x, 1);
  return (vec_u16)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), high);
}
JA_INLINE vec_i32 vec_load_u8(const uint8_t *from) {
  return (vec_i32)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
}
JA_INLINE void vec_store_u8(uint8_t *to, vec_i32 x) {
  const __m128i halves = (__m128i)vec_narrow((vec_u32)x & 0xff);
  _mm_storel_epi64((void *)to, _mm_packus_epi16(halves, halves));
}
JA_INLINE vec vec_from_f16(vec_u16 x) { return _mm256_cvtph_ps((__m128i)x); }
JA_INLINE vec_u16 vec_to_f16(vec x) {
  return (vec_u16)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

// Transposes the four 4 x 4 quarters, then swaps the two off the diagonal.
JA_INLINE void vec_transpose(vec rows[LANES]) {
  vec quarters[LANES];
  JA_UNROLL
  for (int i = 0; i < LANES; i += 4) {
    const vec low01 = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    const vec high01 = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    const vec low23 = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]);
    const vec high23 = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
    quarters[i] = _mm256_shuffle_ps(low01, low23, 0x44);
    quarters[i + 1] = _mm256_shuffle_ps(low01, low23, 0xee);
    quarters[i + 2] = _mm256_shuffle_ps(high01, high23, 0x44);
    quarters[i + 3] = _mm256_shuffle_ps(high01, high23, 0xee);
  }
  JA_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(quarters[i], quarters[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quarters[i], quarters[i + 4], 0x31);
  }
}

#elif defined(__aarch64__)
JA_INLINE vec vec_fma(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
// Given a NaN, FMAX returns it and FMAXNM the other operand, whichever side it is on.
JA_INLINE vec vec_max(vec a, vec b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
JA_INLINE vec vec_min(vec a, vec b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
JA_INLINE vec_i32 vec_max_i32(vec_i32 a, vec_i32 b) { return vmaxq_s32(a, b); }
JA_INLINE vec_i32 vec_min_i32(vec_i32 a, vec_i32 b) { return vminq_s32(a, b); }
// TBL picks bytes, and entry i is bytes 4i to 4i + 3.
JA_INLINE vec vec_lookup(const float table[TABLE], vec_u32 index) {
  const uint8_t *bytes = (const uint8_t *)table;
  const uint8x16x4_t entries = {
      {vld1q_u8(bytes), vld1q_u8(bytes + 16), vld1q_u8(bytes + 32), vld1q_u8(bytes + 48)}};
  const vec_u32 places = vmlaq_n_u32(vdupq_n_u32(0x03020100), index & 15, 0x04040404);
  return (vec)vqtbl4q_u8(entries, (uint8x16_t)places);
}
JA_INLINE vec_u32 vec_widen(vec_u16 x) { return vmovl_u16(x); }
JA_INLINE vec_u16 vec_narrow(vec_u32 x) { return vmovn_u32(x); }
JA_INLINE vec_i32 vec_load_u8(const uint8_t *from) {
  uint32_t bytes = 0;
  __builtin_memcpy(&bytes, from, sizeof bytes);
  return (vec_i32)vec_widen(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32(bytes))));
}
JA_INLINE void vec_store_u8(uint8_t *to, vec_i32 x) {
  const vec_u16 halves = vec_narrow((vec_u32)x);
  const uint32_t bytes = vget_lane_u32((uint32x2_t)vmovn_u16(vcombine_u16(halves, halves)), 0);
  __builtin_memcpy(to, &bytes, sizeof bytes);
}
// These keep f16's subnormal numbers even where FPCR says to flush.
JA_INLINE vec vec_from_f16(vec_u16 x) { return vcvt_f32_f16((float16x4_t)x); }
JA_INLINE vec_u16 vec_to_f16(vec x) { return (vec_u16)vcvt_f16_f32(x); }

// Transposes the four 2 x 2 quarters, then swaps the two off the diagonal.
JA_INLINE void vec_transpose(vec rows[LANES]) {
  const float32x4x2_t top = vtrnq_f32(rows[0], rows[1]), bottom = vtrnq_f32(rows[2], rows[3]);
  JA_UNROLL
  for (int i = 0; i < 2; ++i) {
    rows[i] = (vec)vzip1q_f64((float64x2_t)top.val[i], (float64x2_t)bottom.val[i]);
    rows[i + 2] = (vec)vzip2q_f64((float64x2_t)top.val[i], (float64x2_t)bottom.val[i]);
  }
}

#else
JA_INLINE vec vec_fma(vec a, vec b, vec c) { return a * b + c; }
JA_INLINE vec vec_max(vec a, vec b) { return vec_select(a > b, a, b); }
JA_INLINE vec vec_min(vec a, vec b) { return vec_select(a < b, a, b); }
JA_INLINE vec_i32 vec_max_i32(vec_i32 a, vec_i32 b) {
  return (vec_i32)vec_select(a > b, (vec)a, (vec)b);
}
JA_INLINE vec_i32 vec_min_i32(vec_i32 a, vec_i32 b) {
  return (vec_i32)vec_select(a < b, (vec)a, (vec)b);
}
JA_INLINE vec vec_lookup(const float table[TABLE], vec_u32 index) {
  index &= 15;
  return (vec){table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}
JA_INLINE vec_i32 vec_load_u8(const uint8_t *from) {
  return (vec_i32){from[0], from[1], from[2], from[3]};
}
JA_INLINE void vec_store_u8(uint8_t *to, vec_i32 x) {
  JA_UNROLL
  for (int lane = 0; lane < LANES; ++lane) to[lane] = (uint8_t)x[lane];
}
JA_INLINE vec_u32 vec_widen(vec_u16 x) { return __builtin_convertvector(x, vec_u32); }
JA_INLINE vec_u16 vec_narrow(vec_u32 x) { return __builtin_convertvector(x, vec_u16); }

// Neither conversion computes with an f32 subnormal that matters, as XLA flushes those to zero.
JA_INLINE vec vec_from_f16(vec_u16 x) {
  const vec_u32 bits = vec_widen(x);
  const vec_i32 magnitude = (vec_i32)(bits & 0x7fff);
  const vec_i32 normal = (magnitude << 13) + ((127 - 15) << 23);
  const vec_i32 special = (magnitude >= 0x7c00) & 0x7f800000;
  const vec subnormal = __builtin_convertvector(magnitude, vec) * 0x1p-24F;
  const vec value = vec_select(magnitude < 0x400, subnormal, (vec)(normal | special));
  return (vec)((vec_u32)value | (bits & 0x8000) << 16);
}

JA_INLINE vec_u16 vec_to_f16(vec x) {
  const vec_u32 bits = (vec_u32)x & 0x7fffffff;
  const vec magnitude = (vec)bits;
  const vec_u32 normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  // The last place of 0.5 is worth 2^-24, so the addition rounds to an f16 subnormal.
  const vec_u32 subnormal = (vec_u32)(magnitude + 0.5F) - (vec_u32)vec_splat(0.5F);
  const vec_i32 special = 0x7c00 | (((vec_i32)bits > 0x7f800000) & 0x200);
  const vec finite = vec_select(magnitude < 0x1p-14F, (vec)subnormal, (vec)normal);
  const vec_u32 half = (vec_u32)vec_select(magnitude < 0x1p16F, finite, (vec)special);
  return vec_narrow(half | ((vec_u32)x >> 16 & 0x8000));
}

JA_INLINE void vec_transpose(vec rows[LANES]) {
  JA_UNROLL
  for (int round = 0; round < 2; ++round) {
    const vec a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    rows[0] = (vec){a[0], c[0], a[1], c[1]};
    rows[1] = (vec){a[2], c[2], a[3], c[3]};
    rows[2] = (vec){b[0], d[0], b[1], d[1]};
    rows[3] = (vec){b[2], d[2], b[3], d[3]};
  }
}
#endif

#endif
