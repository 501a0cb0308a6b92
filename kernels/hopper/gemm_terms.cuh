// What a GEMM's sums meet on their way out: alpha, beta * c and a bias, all in f32.
//
// An element of c is read only on the way to that of out, so the two may be one.
#pragma once

#include "hopper/columns.cuh"
#include "hopper/gemm_fitted_params.h"
#include "hopper/prefetch.cuh"

// Adding it changes nothing, not even the sign of a zero.
constexpr float NO_BIAS = -0.F;

DEVICE bool has_terms(const ja_fitted_result &r) { return r.alpha != 1 || r.c.data || r.bias; }

// The address of element `at`, which is (column, row, product).
DEVICE char *element_of(const ja_fitted_matrices &matrices, int3 at) {
  const int64_t index = at.z * matrices.product_stride + at.y * matrices.row_stride + at.x;
  return static_cast<char *>(matrices.data) + index * (matrices.type == JA_F32 ? 4 : 2);
}

template <ja_dtype TYPE>
DEVICE float2 unpack(float2 pair) {
  return pair;
}

// Adds beta * c to a strip that begins at `at`, as far as its first `columns`. All the loads start
// before the first is used.
template <ja_dtype TYPE, typename Pair>
DEVICE void add_c(float (&added)[2 * STRIP_REGISTERS], const ja_fitted_result &r, int3 at,
                  int columns) {
  Pair pairs[STRIP_REGISTERS];
  UNROLL for (int half = 0; half < 2; ++half) {
    const int row = at.y + fragment_row() + 8 * half;
    const int left = row < r.m ? columns - fragment_column() : 0;
    const Pair *first =
        reinterpret_cast<const Pair *>(element_of(r.c, {at.x + fragment_column(), row, at.z}));
    UNROLL for (int i = half; i < STRIP_REGISTERS; i += 2) {
      pairs[i] = column_of(2 * i) < left ? first[column_of(2 * i) / 2] : Pair{};
    }
  }
  UNROLL for (int i = 0; i < STRIP_REGISTERS; ++i) {
    const float2 c = unpack<TYPE>(pairs[i]);
    added[2 * i] = fmaf(r.beta, c.x, added[2 * i]);
    added[2 * i + 1] = fmaf(r.beta, c.y, added[2 * i + 1]);
  }
}

template <ja_dtype TYPE>
DEVICE void apply_to_strip(float (&sums)[2 * STRIP_REGISTERS], const ja_fitted_result &r, int3 at,
                           int columns) {
  float added[2 * STRIP_REGISTERS];
  const auto bias = [&](int column) { return r.bias ? bias_at(r, column) : NO_BIAS; };
  by_column(read_columns(at.x, bias), [&](int i, float value) { added[i] = value; });
  if (r.c.data && r.c.type == JA_F32) {
    add_c<TYPE, float2>(added, r, at, columns);
  } else if (r.c.data) {
    add_c<TYPE, uint32_t>(added, r, at, columns);
  }
  UNROLL for (int i = 0; i < 2 * STRIP_REGISTERS; ++i) sums[i] = fmaf(r.alpha, sums[i], added[i]);
}

// The same for two neighbouring sums, of which the first lies within out.
template <ja_dtype TYPE>
DEVICE float2 applied_to_pair(float2 sums, const ja_fitted_result &r, int3 at) {
  float2 added = {NO_BIAS, NO_BIAS};
  if (r.bias) added = {bias_at(r, at.x), bias_at(r, at.x + 1)};
  if (r.c.data) {
    const char *from = element_of(r.c, at);
    const float2 c = r.c.type == JA_F32 ? *reinterpret_cast<const float2 *>(from)
                                        : unpack<TYPE>(*reinterpret_cast<const uint32_t *>(from));
    added = {fmaf(r.beta, c.x, added.x), fmaf(r.beta, c.y, added.y)};
  }
  return {fmaf(r.alpha, sums.x, added.x), fmaf(r.alpha, sums.y, added.y)};
}

// Brings near what a warp's rows of a tile will read. Two lanes share each row.
DEVICE void prefetch_terms(const ja_fitted_result &r, int3 at, int columns) {
  constexpr int LINE_BYTES = 128, LANE_COLUMNS = JA_GEMM_TILE_N / WARP;
  if (r.bias && lane_index() * LANE_COLUMNS < columns) {
    const int64_t column = at.x + lane_index() * LANE_COLUMNS;
    prefetch_to_l1(static_cast<const char *>(r.bias) + column * (r.bias_type == JA_F32 ? 4 : 2));
  }
  at.y += lane_index() / 2;
  const int bytes = r.c.data && at.y < r.m ? columns * (r.c.type == JA_F32 ? 4 : 2) : 0;
  UNROLL for (int line = 0; line < JA_GEMM_TILE_N * 4 / LINE_BYTES; line += 2) {
    const int offset = (line + lane_index() % 2) * LINE_BYTES;
    if (offset < bytes) prefetch_to_l2(element_of(r.c, at) + offset);
  }
}

// ---- Accumulating ----
//
// A 16-bit c fits the registers in which a rounded tile waits to leave. So where it is the only
// term, it comes in whole vectors while the tile is multiplied.

DEVICE bool accumulates(const ja_fitted_result &r) {
  return r.c.data && r.c.type != JA_F32 && r.out.type != JA_F32 && !r.bias;
}

// Vector i of a lane is piece vector_piece() of a strip's row vector_row(i).
constexpr int STRIP_VECTORS = STRIP_REGISTERS / 4, VECTOR_COLUMNS = 8;
DEVICE int vector_row(int i) { return 4 * i + lane_index() / 8; }
DEVICE int vector_piece() { return lane_index() % 8; }

// Starts to load a warp's rows of c, which begin at `at`, as far as the first `columns`.
template <int COUNT>
DEVICE void fetch_c(uint32_t (&c)[COUNT], const ja_fitted_result &r, int3 at, int columns) {
  UNROLL for (int i = 0; i < STRIP_VECTORS; ++i) {
    const int row = at.y + vector_row(i), column = vector_piece() * VECTOR_COLUMNS;
    const int left = row < r.m ? columns - column : 0;
    const uint4 *first =
        reinterpret_cast<const uint4 *>(element_of(r.c, {at.x + column, row, at.z}));
    UNROLL for (int panel = 0; panel < COUNT / STRIP_REGISTERS; ++panel) {
      const uint4 v =
          panel * JA_PANEL < left ? __ldcs(first + panel * JA_PANEL / VECTOR_COLUMNS) : uint4{};
      uint32_t *to = &c[panel * STRIP_REGISTERS + 4 * i];
      to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
    }
  }
}

// Gives a fetched c the layout of the sums, by way of a staging strip that no store still reads.
template <int COUNT>
DEVICE void arrange_c(uint32_t (&c)[COUNT], strip &staging) {
  UNROLL for (int first = 0; first < COUNT; first += STRIP_REGISTERS) {
    __syncwarp();
    UNROLL for (int i = 0; i < STRIP_VECTORS; ++i) {
      const uint32_t *v = &c[first + 4 * i];
      const int row = vector_row(i), piece = vector_piece() ^ row % 8;  // swizzled
      reinterpret_cast<uint4 *>(staging.elements[0][row])[piece] = {v[0], v[1], v[2], v[3]};
    }
    __syncwarp();
    read_strip(&c[first], shared_address(&staging));
  }
}

// Replaces c by the rounded result.
template <ja_dtype TYPE, int COUNT>
DEVICE void accumulate(uint32_t (&c)[COUNT], const float (&sums)[2 * COUNT],
                       const ja_fitted_result &r) {
  UNROLL for (int i = 0; i < COUNT; ++i) {
    const float2 added = unpack<TYPE>(c[i]);
    c[i] = pack<TYPE>(fmaf(r.alpha, sums[2 * i], r.beta * added.x),
                      fmaf(r.alpha, sums[2 * i + 1], r.beta * added.y));
  }
}
