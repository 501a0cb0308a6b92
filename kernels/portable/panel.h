// Moves panels between global and shared memory, and multiplies them.
#ifndef JA_PORTABLE_PANEL_H
#define JA_PORTABLE_PANEL_H

#include "portable/matrix.h"

DEVICE panel panel_at(uint32_t start, int rows, int width) {
  const panel made = {start, rows, width};
  return made;
}

DEVICE uint32_t panel_bytes(panel p) { return 2 * (uint32_t)(p.rows * p.width); }

DEVICE panel panel_after(panel before, int rows, int width) {
  return panel_at(before.start + panel_bytes(before), rows, width);
}

// What is left of a 16-bit matrix in global memory, from some element on. Its rows are in aligned
// whole packets, and either count may be negative.
typedef struct region {
  uint16_t *data;
  int64_t stride;
  int32_t rows, columns;
} region;

DEVICE uint16_t *element_of(region within, int32_t row, int32_t column) {
  return within.data + row * within.stride + column;
}

DEVICE region region_from(region whole, int32_t row, int32_t column) {
  const region rest = {element_of(whole, row, column), whole.stride, whole.rows - row,
                       whole.columns - column};
  return rest;
}

// A thread moves the packet at `column` of rows `row`, `row + step`, and so on.
typedef struct share {
  int row, column, step;
} share;

DEVICE share share_of(panel p, int waves, uint32_t thread) {
  const uint32_t packets = (uint32_t)p.width / JA_PACKET;
  const share own = {(int)(thread / packets), (int)(thread % packets * JA_PACKET),
                     waves * WAVE / (int)packets};
  return own;
}

// The permutation repeats every 8 rows, so most packets lie a constant distance from another.
DEVICE uint32_t place_of_share(panel p, share own, int down) {
  return p.start + panel_offset(p, (uint32_t)(own.row + down % 8), (uint32_t)own.column) +
         2 * (uint32_t)(down / 8 * 8 * p.width);
}

// A thread starts to fill its share of a panel, from a region that begins at its first packet. What
// lies outside the region becomes zero.
DEVICE void start_share_copy(panel to, share own, region from) {
  const int32_t rows = from.columns > 0 ? from.rows : 0;
  const uint16_t *source = from.data;
  UNROLL for (int down = 0; down < to.rows; down += own.step) {
    start_copy(place_of_share(to, own, down), source, down < rows);
    source = stepped(source, own.step * from.stride);
  }
}

// The block starts to fill a whole panel.
DEVICE void start_panel_copy(panel to, region from, int waves) {
  const share own = share_of(to, waves, thread_index());
  if (own.step > to.rows && own.row >= to.rows) return;
  start_share_copy(to, own, region_from(from, own.row, own.column));
}

// The block writes as much of a panel as lies within the region.
DEVICE void write_panel(region to, panel from, int waves) {
  const share own = share_of(from, waves, opaque(thread_index()));
  const int32_t rows_left = own.column < to.columns ? ja_min32(to.rows, from.rows) - own.row : 0;
  uint16_t *target = element_of(to, own.row, own.column);
  UNROLL for (int down = 0; down < from.rows; down += own.step, target += own.step * to.stride) {
    if (down < rows_left) {
      *(vector16 *)target = *(const vector16 *)shared_at(place_of_share(from, own, down));
    }
  }
}

// One side of a product: a panel's rows from `first` on, or its columns if it is transposed. The
// sum runs along the other axis.
typedef struct factor {
  panel source;
  int first;
  bool transposed;
} factor;

DEVICE factor rows_of(panel source, int first) {
  const factor made = {source, first, false};
  return made;
}

DEVICE factor columns_of(panel source, int first) {
  const factor made = {source, first, true};
  return made;
}

// The factor's tile number `index`, at step `k` of the sum.
DEVICE fragment load_factor(factor f, int index, int k, role as) {
  const int along = f.first + index * TILE, across = k * TILE;
  return load_fragment(f.source, f.transposed ? across : along, f.transposed ? along : across,
                       f.transposed, as);
}

enum { MAX_LEFT_TILES = 2 };

// One step of sums[rows][columns] += left @ right.T. All counts are in tiles.
DEVICE void multiply_step(ja_dtype type, tile *sums, const fragment *left, int rows, factor right,
                          int columns, int k) {
  UNROLL for (int j = 0; j < columns; ++j) {
    multiply_column(type, &sums[j], columns, left, rows, load_factor(right, j, k, RIGHT));
  }
}

// All steps of the same, with both sides in shared memory.
DEVICE void multiply_panels(ja_dtype type, tile *sums, factor left, int rows, factor right,
                            int columns) {
  const int depth = left.transposed ? left.source.rows : left.source.width;
  UNROLL for (int k = 0; k < depth / TILE; ++k) {
    fragment loaded[MAX_LEFT_TILES];
    UNROLL for (int i = 0; i < rows; ++i) { loaded[i] = load_factor(left, i, k, LEFT); }
    multiply_step(type, sums, loaded, rows, right, columns, k);
  }
}

// Rounds a row of tiles, times `multiplier`, into a panel.
DEVICE void store_tiles(ja_dtype type, panel to, int row, int column, const tile *tiles, int count,
                        float multiplier) {
  UNROLL for (int j = 0; j < count; ++j) {
    store_fragment(to, row, column + j * TILE, round_tile(type, tiles[j], multiplier));
  }
}

#endif
