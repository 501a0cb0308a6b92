#include "gpu/hopper/gemm_cost.h"

#include <math.h>

#include "core/tensor.h"

// ---- The cuts ----

typedef struct patch_shape {
  int32_t height, down, across;
} patch_shape;

// With the widest tile, the first is the standard cut: the best known on large products.
static const patch_shape PATCH_SHAPES[JA_PATCH_SHAPES] = {
    {128, 2, 1}, {128, 1, 2}, {128, 2, 2}, {128, 4, 1}, {128, 1, 4}, {128, 4, 2},
    {128, 2, 4}, {64, 1, 1},  {64, 1, 2},  {64, 4, 2},  {64, 2, 4}};

// A cluster lies within one group of SMs. Clusters of four or eight cover this many of an H100's,
// and are not used on a card whose groups may be others.
enum { PROCESSORS_IN_LARGE_CLUSTERS = 120 };

static bool is_large(const ja_gemm_cut *cut) { return ja_patch_tiles(cut) > JA_GEMM_CLUSTER; }

int32_t ja_count_clusters(const ja_gemm_cut *cut, int32_t processors) {
  return (is_large(cut) ? PROCESSORS_IN_LARGE_CLUSTERS : processors) / ja_patch_tiles(cut);
}

static ja_gemm_cut unsplit(const ja_gemm_problem *problem, patch_shape shape, int32_t width) {
  const int64_t height = (int64_t)shape.down * shape.height, span = (int64_t)shape.across * width;
  const int64_t rows = ja_ceil_div(problem->m, height), columns = ja_ceil_div(problem->n, span);
  // The tiles in flight then form a near square.
  const int64_t band_rows =
      (int64_t)(sqrt((double)problem->processors * width * shape.height) / (double)height);
  return (ja_gemm_cut){
      .height = shape.height,
      .width = width,
      .down = shape.down,
      .across = shape.across,
      .splits = 1,
      .rows = (int32_t)rows,
      .columns = (int32_t)columns,
      .band_rows = (int32_t)ja_min(ja_max(band_rows, 1), rows),
      .whole = (int32_t)ja_min(problem->products * rows * columns, JA_MAX_PATCHES + 1),
      .steps = (int32_t)ja_ceil_div(problem->k, JA_GEMM_TILE_K)};
}

// Splits the patches that are left after the last full round, into at most `splits` jobs each.
static ja_gemm_cut with_splits(ja_gemm_cut cut, int32_t clusters, int64_t splits) {
  const int32_t left = cut.whole % clusters;
  if (left == 0 || ja_min(splits, cut.steps) < 2) return cut;
  cut.splits = (int32_t)ja_min(splits, cut.steps);
  cut.split = left;
  cut.whole -= left;
  return cut;
}

int64_t ja_part_bytes(const ja_gemm_cut *cut) {
  const int64_t parts = (int64_t)cut->splits * cut->split;
  return parts * ja_patch_tiles(cut) * cut->height * cut->width * (int64_t)sizeof(float);
}

int32_t ja_lines_of_b(const ja_gemm_problem *problem, int32_t width) {
  return problem->b_transposed ? (int32_t)ja_round_up(width, JA_PANEL) : width;
}

// Lists a cut, and its splits that fill half a round, a whole one, and so on.
static int list_splits(const ja_gemm_problem *problem, ja_gemm_cut whole, ja_gemm_cut *cuts) {
  const int32_t clusters = ja_count_clusters(&whole, problem->processors),
                left = whole.whole % clusters;
  int count = 0;
  cuts[count++] = whole;
  for (int32_t halves = 1; left > 0 && halves <= 2 * JA_MAX_PART_ROUNDS; ++halves) {
    const ja_gemm_cut cut = with_splits(whole, clusters, halves * clusters / (2 * left));
    if (cut.splits > cuts[count - 1].splits && ja_part_bytes(&cut) <= problem->most_part_bytes) {
      cuts[count++] = cut;
    }
  }
  return count;
}

static bool is_worth_weighing(const ja_gemm_problem *problem, const ja_gemm_cut *cut) {
  const int64_t narrower = (int64_t)cut->columns * cut->across * (cut->width - JA_CUT_WIDTH_STEP);
  // Each block's box of b starts on a whole swizzle of 8 lines.
  const bool shares_b_evenly = problem->b_transposed || cut->width % (8 * cut->down) == 0;
  return narrower < problem->n && shares_b_evenly && cut->whole <= JA_MAX_PATCHES &&
         (!is_large(cut) || problem->processors == JA_H100_PROCESSORS);
}

int ja_list_gemm_cuts(const ja_gemm_problem *problem, ja_gemm_cut cuts[JA_MAX_CUTS]) {
  int count = 0;
  for (int shape = 0; shape < JA_PATCH_SHAPES; ++shape) {
    for (int32_t width = JA_GEMM_TILE_N; width > 0; width -= JA_CUT_WIDTH_STEP) {
      const ja_gemm_cut cut = unsplit(problem, PATCH_SHAPES[shape], width);
      if (count == 0 || is_worth_weighing(problem, &cut)) {
        count += list_splits(problem, cut, cuts + count);
      }
    }
  }
  return count;
}

// ---- Their times ----
//
// In nanoseconds, fitted by least squares to an H100's times for up to 56 cuts of each of 129
// random shapes from 128 to 16384. On 30 other shapes, the cut that it picked ran at 0.96 of the
// best.

static const double LAUNCH = 1830, CLUSTER_BLOCK = 22, JOB = 550, JOIN = 2080;
static const double CROWDED = 570;  // over half the SMs, so the next kernel cannot start beside it
// For each column of a tile 128 high: multiplying a step, storing the last tile, or one in f32.
static const double COLUMN = 1.72, LAST_COLUMN = 5.4, F32_COLUMN = 1.2;
// For each line of 128 bytes: that a block receives, that every block asks of L2, or that TMA fills
// with zeros.
static const double RECEIVED_LINE = 1.0, ASKED_LINE = 1.65, EMPTY_LINE = 1.3;
static const double PART_BYTE = 0.377e-3, MEMORY_BYTE = 0.364e-3;
// Shares by which a line costs L2 more if it straddles two of its own, or starts within a sector,
// and by which the power limit slows a card that is all busy.
static const double STRADDLING = 0.26, WITHIN_SECTOR = 0.44, THROTTLE = 0.44;
// The standard cut yields to another patch only if that is estimated at under this share of its
// time.
static const double CLEAR_GAIN = 0.97;

// Of two things that go on at once: a maximum with its corner rounded off.
static double overlapped(double one, double other) {
  return sqrt(sqrt(one * one * one * one + other * other * other * other));
}

// Rows of that length are taken to lie densely.
static double cost_of_asking(int64_t row_length) {
  const int64_t alignment = ja_max(ja_min(row_length & -row_length, JA_PANEL), 8);
  return ASKED_LINE *
         (1 + STRADDLING * (1 - (double)alignment / JA_PANEL) + WITHIN_SECTOR * (alignment == 8));
}

// `busy` is the share of the card's time in which its SMs have a job.
static double time_of_step(const ja_gemm_problem *problem, const ja_gemm_cut *cut, double busy) {
  const double b_lines = ja_lines_of_b(problem, cut->width);
  const double spanned = (double)cut->columns * cut->across * cut->width;
  const double own_a = (double)ja_min(cut->height, problem->m) / cut->across;
  const double own_b = b_lines / cut->down;
  const double asked = own_a * cost_of_asking(problem->a_transposed ? problem->m : problem->k) +
                       own_b * cost_of_asking(problem->b_transposed ? problem->n : problem->k) *
                           (double)problem->n / spanned;
  const double beyond = spanned - (double)problem->n;
  const double empty =
      (double)cut->height / cut->across - own_a + (beyond < own_b ? beyond : own_b);
  const double products =
      COLUMN * cut->width * cut->height / JA_GEMM_TILE_M * (1 + THROTTLE * busy);
  return overlapped(overlapped(products, RECEIVED_LINE * (cut->height + b_lines)),
                    overlapped(asked * busy, EMPTY_LINE * empty));
}

static double time_in_memory(const ja_gemm_problem *problem) {
  const double m = (double)problem->m, n = (double)problem->n;
  const double bytes = 2 * (m + n) * (double)problem->k + (problem->f32_out ? 4 : 2) * m * n;
  return MEMORY_BYTE * (double)problem->products * bytes;
}

// The busiest cluster sets the time.
static double estimate(const ja_gemm_problem *problem, const ja_gemm_cut *cut) {
  const int32_t clusters = ja_count_clusters(cut, problem->processors), tiles = ja_patch_tiles(cut);
  const double rounds = (double)ja_ceil_div(cut->whole, clusters);
  const double part_rounds = (double)ja_ceil_div((int64_t)cut->splits * cut->split, clusters);
  const double longest =
      rounds * cut->steps + part_rounds * (double)ja_ceil_div(cut->steps, cut->splits);
  const double mean = (double)(cut->whole + cut->split) * tiles * cut->steps / problem->processors;

  const double f32_tiles = part_rounds + (problem->f32_out ? rounds : 0);
  const double stores = (double)cut->width * cut->height / JA_GEMM_TILE_M *
                        (f32_tiles > 0 ? f32_tiles * F32_COLUMN : LAST_COLUMN);
  const double jobs =
      longest * time_of_step(problem, cut, mean / longest) + (rounds + part_rounds) * JOB + stores;
  const bool crowded = 2 * ja_min32(ja_count_jobs(cut), clusters) * tiles > problem->processors;
  const double join = cut->split ? JOIN + PART_BYTE * (double)ja_part_bytes(cut) : 0;
  return LAUNCH + CLUSTER_BLOCK * tiles + CROWDED * crowded +
         overlapped(jobs, time_in_memory(problem)) + join;
}

// ---- The choice ----

static bool same_patch(const ja_gemm_cut *a, const ja_gemm_cut *b) {
  return a->height == b->height && a->width == b->width && a->down == b->down &&
         a->across == b->across;
}

static ja_gemm_cut search(const ja_gemm_problem *problem) {
  ja_gemm_cut cuts[JA_MAX_CUTS];
  const int count = ja_list_gemm_cuts(problem, cuts);
  int best = 0;
  double least = INFINITY;
  for (int i = 0; i < count; ++i) {
    const double time = estimate(problem, &cuts[i]) * (same_patch(&cuts[i], cuts) ? CLEAR_GAIN : 1);
    if (time < least) best = i, least = time;
  }
  return cuts[best];
}

static bool same_problem(const ja_gemm_problem *a, const ja_gemm_problem *b) {
  return a->m == b->m && a->n == b->n && a->k == b->k && a->products == b->products &&
         a->a_transposed == b->a_transposed && a->b_transposed == b->b_transposed &&
         a->f32_out == b->f32_out && a->processors == b->processors &&
         a->most_part_bytes == b->most_part_bytes;
}

// A search takes longer than a small product, so each thread remembers its latest.
ja_gemm_cut ja_choose_gemm_cut(const ja_gemm_problem *problem) {
  enum { REMEMBERED = 64 };
  static _Thread_local struct {
    ja_gemm_problem problems[REMEMBERED];
    ja_gemm_cut cuts[REMEMBERED];
    int newest;
  } known;
  for (int i = 0; i < REMEMBERED; ++i) {
    if (same_problem(&known.problems[i], problem)) return known.cuts[i];
  }
  known.newest = (known.newest + 1) % REMEMBERED;
  known.problems[known.newest] = *problem;
  return known.cuts[known.newest] = search(problem);
}
