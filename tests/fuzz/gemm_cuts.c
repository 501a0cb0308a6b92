// Every cut that Hopper's GEMM may choose multiplies each step of each tile exactly once.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/tensor.h"
#include "gpu/hopper/gemm_cost.h"
#include "sketch.h"

enum { PROBLEMS = 200 };

static bool covers_once(const ja_gemm_problem *problem, const ja_gemm_cut *cut) {
  const int64_t rows = ja_ceil_div(problem->m, cut->height);
  const int64_t columns = ja_ceil_div(problem->n, cut->width);
  const int64_t tiles = problem->products * rows * columns;
  int32_t *steps_done = calloc((size_t)tiles, sizeof *steps_done);
  bool right = steps_done != NULL;
  for (int32_t i = 0; right && i < ja_patch_tiles(cut) * ja_count_jobs(cut); ++i) {
    const ja_gemm_job job = ja_job_at(cut, i / ja_patch_tiles(cut));
    const ja_gemm_corner tile = ja_corner_of(cut, job.patch, i % ja_patch_tiles(cut));
    const int64_t row = tile.row / cut->height, column = tile.column / cut->width;
    right = job.steps > 0 && tile.product < problem->products;
    if (!right || row >= rows || column >= columns) continue;
    int32_t *done = &steps_done[(tile.product * rows + row) * columns + column];
    right = *done == job.first_step;
    *done += job.steps;
  }
  for (int64_t i = 0; right && i < tiles; ++i) {
    right = steps_done[i] == ja_ceil_div(problem->k, JA_GEMM_TILE_K);
  }
  free(steps_done);
  return right;
}

static int64_t draw_length(dice *random) { return 1 + below(random, 64U << below(random, 8)); }

int main(void) {
  dice random = {1};
  int split_cuts = 0;
  for (int i = 0; i < PROBLEMS; ++i) {
    ja_gemm_problem problem = {.products = 1 + i % 3, .most_part_bytes = INT64_MAX};
    problem.m = draw_length(&random), problem.n = draw_length(&random);
    problem.k = draw_length(&random);
    problem.processors = i % 4 ? JA_H100_PROCESSORS : 8 + (int32_t)below(&random, 160);
    problem.b_transposed = i % 5 == 0;
    ja_gemm_cut cuts[JA_MAX_CUTS];
    const int count = ja_list_gemm_cuts(&problem, cuts);
    for (const ja_gemm_cut *cut = cuts; cut < cuts + count; ++cut) {
      split_cuts += cut->splits > 1;
      if (covers_once(&problem, cut)) continue;
      printf("FAILED: %" PRId64 " x %" PRId64 " x %" PRId64 ", width %d, %d splits\n", problem.m,
             problem.n, problem.k, cut->width, cut->splits);
      return 1;
    }
  }
  return split_cuts == 0;
}
