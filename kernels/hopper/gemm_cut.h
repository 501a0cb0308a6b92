// How a batch of products is cut into jobs for the clusters of a persistent grid. Host C compiles
// this too.
//
// A block takes a tile, and a cluster a patch of them: tiles one above the other share b, and those
// abreast share a. Jobs are dealt out in rounds. The first `whole` are a patch each. The other
// patches would leave most of the last round idle, so each is split along K into several jobs,
// whose sums are called parts.
#ifndef JA_HOPPER_GEMM_CUT_H
#define JA_HOPPER_GEMM_CUT_H

#include "hopper/bands.h"
#include "hopper/params.h"

enum { JA_CUT_WIDTH_STEP = 16 };

typedef struct ja_gemm_cut {
  int32_t height;                    // of a tile: 64 for each warpgroup that multiplies
  int32_t width;                     // a multiple of JA_CUT_WIDTH_STEP, up to JA_GEMM_TILE_N
  int32_t down, across;              // tiles in a patch: 1, 2 or 4 each way
  int32_t splits;                    // from 1 to `steps`
  int32_t rows, columns, band_rows;  // of one product's grid of patches
  int32_t whole, split;              // patches of each kind, in all the products
  int32_t steps;                     // of JA_GEMM_TILE_K, in the whole depth
} ja_gemm_cut;

typedef struct ja_gemm_job {
  int32_t patch, first_step, steps;
  int32_t part;  // its place in [splits, split], or negative if the patch is whole
} ja_gemm_job;

// A tile's first element. Only the first tile of a patch is sure to lie within the result.
typedef struct ja_gemm_corner {
  int32_t product, row, column;
} ja_gemm_corner;

JA_INLINE int32_t ja_patch_tiles(const ja_gemm_cut *cut) { return cut->down * cut->across; }

JA_INLINE int32_t ja_count_jobs(const ja_gemm_cut *cut) {
  return cut->whole + cut->splits * cut->split;
}

// Neighbouring jobs have the same run of K, and so share operands in L2.
JA_INLINE ja_gemm_job ja_job_at(const ja_gemm_cut *cut, int32_t index) {
  ja_gemm_job job = {index, 0, cut->steps, index - cut->whole};
  if (job.part < 0) return job;
  const int32_t run = job.part / cut->split;
  const int32_t least = cut->steps / cut->splits, longer = cut->steps % cut->splits;
  job.patch -= run * cut->split;
  job.first_step = run * least + ja_min32(run, longer);
  job.steps = least + (run < longer);
  return job;
}

// The place in its patch of the cluster's block `rank`.
JA_INLINE ja_cell ja_place_in_patch(const ja_gemm_cut *cut, int32_t rank) {
  const ja_cell place = {rank >> cut->down / 2, rank & (cut->down - 1)};
  return place;
}

JA_INLINE ja_gemm_corner ja_corner_of(const ja_gemm_cut *cut, int32_t patch, int32_t rank) {
  const int32_t patches = cut->rows * cut->columns, product = patch < patches ? 0 : patch / patches;
  const ja_cell place = ja_place_in_patch(cut, rank);
  const ja_cell cell =
      ja_walk_in_bands(cut->band_rows, cut->rows, cut->columns, patch - product * patches);
  const ja_gemm_corner corner = {product, (cell.row * cut->down + place.row) * cut->height,
                                 (cell.column * cut->across + place.column) * cut->width};
  return corner;
}

#endif
