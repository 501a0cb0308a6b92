// The matrix tile: 16 x 16 values spread over a wave, multiplied by mma.sync or MFMA.
//
// On both vendors a lane holds 4 columns of each of its rows, as two pairs, and 4 lanes share a
// row. Sums and operands lie alike, so one product feeds the next without leaving its lanes.
//
//              rows of lane l        its columns
//   NVIDIA     l / 4 + {0, 8}        2 (l % 4) + {0, 1, 8, 9}
//   AMD        l % 16                4 (l / 16) + {0, 1, 2, 3}
//
// The whole wave must call each function that loads, multiplies or reduces.
#ifndef JA_PORTABLE_MATRIX_H
#define JA_PORTABLE_MATRIX_H

#include "portable/device.h"

enum { TILE = 16, LANE_COLUMNS = 4, LANE_ROWS = TILE * TILE / LANE_COLUMNS / WAVE };

// The distances between a lane's two pairs, and between the lanes of a row.
enum { PAIR_GAP = WAVE == 32 ? 8 : 2, ROW_LANE_GAP = WAVE == 32 ? 1 : 16 };

// How far a lane's column c lies from its first.
DEVICE int column_offset(int c) { return c / 2 * PAIR_GAP + c % 2; }

typedef struct tile {
  float at[LANE_ROWS][LANE_COLUMNS];
} tile;

// A tile of bf16 or f16.
typedef struct fragment {
  uint32_t pairs[LANE_ROWS][LANE_COLUMNS / 2];
} fragment;

// The operand that a fragment is loaded to be. Either is correct; the right one saves moves.
typedef enum role { LEFT, RIGHT } role;

// A row-major matrix of 16-bit values in shared memory. Its width is a power of two from 16, and it
// starts on 128 bytes. The packets of each row are permuted, so that the same packet of 8 rows in a
// run lies in 8 different groups of banks.
typedef struct panel {
  uint32_t start;
  int rows, width;
} panel;

DEVICE uint32_t panel_offset(panel p, uint32_t row, uint32_t column) {
  const uint32_t width = (uint32_t)p.width, twist = width >= 64 ? row % 8 : row % 8 * width / 64;
  return 2 * (row * width + (column ^ twist * JA_PACKET));
}

// Where element (i, j) of the tile at (row, column) lies. In this form, all the tiles of an
// unrolled loop are constant distances from four addresses.
DEVICE uint32_t place_in_tile(panel p, int row, int column, int i, int j) {
  const uint32_t within = panel_offset(p, (uint32_t)i, (uint32_t)j) ^ 2 * ((uint32_t)column % 64);
  return p.start + within + 2 * ((uint32_t)(row * p.width) + (uint32_t)column / 64 * 64);
}

#ifdef __CUDACC__

DEVICE int lane_row(int r) { return lane_index() / 4 + 8 * r; }
DEVICE int lane_column(int c) { return lane_index() % 4 * 2 + column_offset(c); }

#define MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])       \
      : "r"(left.pairs[0][0]), "r"(left.pairs[1][0]), "r"(left.pairs[0][1]), \
        "r"(left.pairs[1][1]), "r"(right.pairs[half][0]), "r"(right.pairs[half][1]))

// An instruction makes the left or the right half of a tile.
enum { TILE_PARTS = 2 };

DEVICE void multiply_part(ja_dtype type, tile *sum, fragment left, fragment right, int half) {
  float *upper = &sum->at[0][2 * half], *lower = &sum->at[1][2 * half];
  if (type == JA_BF16) {
    MMA("bf16");
  } else {
    MMA("f16");
  }
}

#define LDMATRIX(modifier)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])               \
               : "r"(address)                                                                 \
               : "memory")

// The tile at (row, column) of a panel, or its transpose. Each 8 lanes address one quarter of it,
// in the order in which the role's registers must follow each other.
DEVICE fragment load_fragment(panel p, int row, int column, bool transposed, role as) {
  const int lane = lane_index(), minor = lane / 8 % 2 * 8, major = lane / 16 * 8;
  const bool down_first = (as == LEFT) != transposed;
  const uint32_t address = shared_address(place_in_tile(
      p, row, column, lane % 8 + (down_first ? minor : major), down_first ? major : minor));
  uint32_t words[4];
  if (transposed) {
    LDMATRIX(".trans");
  } else {
    LDMATRIX("");
  }
  const fragment loaded = {
      {{words[0], words[as == LEFT ? 2 : 1]}, {words[as == LEFT ? 1 : 2], words[3]}}};
  return loaded;
}

#else

DEVICE int lane_row(int r) { return lane_index() % 16 + r; }
DEVICE int lane_column(int c) { return lane_index() / 16 * 4 + column_offset(c); }

typedef float f32x4 __attribute__((ext_vector_type(4)));
typedef _Float16 f16x4 __attribute__((ext_vector_type(4)));
typedef short bits16x4 __attribute__((ext_vector_type(4)));

enum { TILE_PARTS = 1 };

// MFMA leaves a lane with part of a column. Swapping the operands makes that part of a row.
DEVICE void multiply_part(ja_dtype type, tile *sum, fragment left, fragment right, int part) {
  (void)part;
  f32x4 values = __builtin_bit_cast(f32x4, *sum);
  if (type == JA_BF16) {
    values = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(
        __builtin_bit_cast(bits16x4, right), __builtin_bit_cast(bits16x4, left), values, 0, 0, 0);
  } else {
    values = __builtin_amdgcn_mfma_f32_16x16x16f16(
        __builtin_bit_cast(f16x4, right), __builtin_bit_cast(f16x4, left), values, 0, 0, 0);
  }
  *sum = __builtin_bit_cast(tile, values);
}

DEVICE bits16x4 load_transposed(panel p, int row, int column) {
#ifdef __gfx950__
  // Among each 16 lanes, value e of lane j comes from value j % 4 of lane 4 e + j / 4.
  const int j = lane_index() % 16;
  void *source = shared_at(place_in_tile(p, row, column, lane_column(j / 4), j % 4 * 4));
  return __builtin_amdgcn_ds_read_tr16_b64_v4i16((IN_LDS bits16x4 *)source);
#else
  bits16x4 values;
  UNROLL for (int c = 0; c < LANE_COLUMNS; ++c) {
    values[c] = *(short *)shared_at(place_in_tile(p, row, column, lane_column(c), lane_row(0)));
  }
  return values;
#endif
}

DEVICE fragment load_fragment(panel p, int row, int column, bool transposed, role as) {
  (void)as;
  if (transposed) return __builtin_bit_cast(fragment, load_transposed(p, row, column));
  const void *source = shared_at(place_in_tile(p, row, column, lane_row(0), lane_column(0)));
  return __builtin_bit_cast(fragment, *(const bits16x4 *)source);
}

#endif

// sums[i * stride] += left[i] @ right.T, for `count` tiles. Runs of mma.sync that share their right
// operand are a few percent faster than runs that share their left one.
DEVICE void multiply_column(ja_dtype type, tile *sums, int stride, const fragment *left, int count,
                            fragment right) {
  UNROLL for (int part = 0; part < TILE_PARTS; ++part) {
    UNROLL for (int i = 0; i < count; ++i) {
      multiply_part(type, &sums[i * stride], left[i], right, part);
    }
  }
}

// sum += left @ right.T
DEVICE void multiply_add(ja_dtype type, tile *sum, fragment left, fragment right) {
  multiply_column(type, sum, 1, &left, 1, right);
}

DEVICE void store_fragment(panel p, int row, int column, fragment stored) {
  UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
    UNROLL for (int c = 0; c < LANE_COLUMNS; c += 2) {
      *(uint32_t *)shared_at(place_in_tile(p, row, column, lane_row(r), lane_column(c))) =
          stored.pairs[r][c / 2];
    }
  }
}

// Runs the statement that follows for each of this lane's values of a tile.
#define EACH_VALUE(r, c) \
  UNROLL for (int r = 0; r < LANE_ROWS; ++r) UNROLL for (int c = 0; c < LANE_COLUMNS; ++c)

DEVICE void clear_tiles(tile *tiles, int count) {
  UNROLL for (int i = 0; i < count; ++i) {
    EACH_VALUE(r, c) { tiles[i].at[r][c] = 0; }
  }
}

DEVICE fragment round_tile(ja_dtype type, tile values, float multiplier) {
  fragment rounded;
  UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
    UNROLL for (int c = 0; c < LANE_COLUMNS; c += 2) {
      rounded.pairs[r][c / 2] =
          round_pair(type, values.at[r][c] * multiplier, values.at[r][c + 1] * multiplier);
    }
  }
  return rounded;
}

// Over the four lanes of a row.
DEVICE float row_sum(float value) {
  value += shuffle_xor(value, ROW_LANE_GAP);
  return value + shuffle_xor(value, 2 * ROW_LANE_GAP);
}

DEVICE float row_max(float value) {
  value = larger(value, shuffle_xor(value, ROW_LANE_GAP));
  return larger(value, shuffle_xor(value, 2 * ROW_LANE_GAP));
}

#endif
