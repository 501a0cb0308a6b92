#include <float.h>

#include "rows.h"

// The logits, and one label for each row. Some labels are outside, and some logits are -inf.
typedef struct problem {
  rows_case c;
  array *logits, *labels, *label_logits;
} problem;

static array *floats(const char *name, rows_case c) {
  return input(name, JA_F32, DENSE, SHAPE(c.rows));
}

static problem pose(rows_case c, array *logits) {
  const problem p = {c, logits, input("labels", JA_I32, DENSE, SHAPE(c.rows)),
                     c.variant % 2 ? floats("label_logits", c) : NULL};
  const double edges[] = {c.size - 1, -1, 0, c.size, INT32_MIN, INT32_MAX};
  double *values = logits->initial ? logits->initial : logits->values;
  for (int64_t row = 0; row < c.rows; ++row) {
    const int turn = (int)(row + c.variant) % 9;
    const double label = turn < (int)COUNT(edges) ? edges[turn] : random_below(c.size);
    const double offset = row % 3 == 1 ? -200 : 100 * (double)(row % 3);  // e^offset is no f32
    p.labels->values[row] = label;
    if (p.label_logits) p.label_logits->values[row] = offset + 8 * random_uniform();
    for (int i = 0; i < c.size; ++i) {
      const bool masked = row % 2 && i < c.size / 2 && i != label;
      values[row * c.size + i] =
          masked ? -INFINITY : round_to(c.dtype, offset + 8 * random_uniform());
    }
  }
  return p;
}

static double logit_at(const problem *p, int64_t row, int column) {
  if (p->label_logits && column == p->labels->values[row]) return p->label_logits->values[row];
  return (p->logits->initial ? p->logits->initial : p->logits->values)[row * p->c.size + column];
}

static double lse_of(const problem *p, int64_t row) {
  double sum = 0;
  for (int i = 0; i < p->c.size; ++i) sum += exp(logit_at(p, row, i));
  return log(sum);
}

static double slack_of(double lse) { return F32_ERROR * (2 + fabs(lse) / 8); }

static void expect_loss(const problem *p, const array *loss, int64_t row, double lse) {
  const double label = p->labels->values[row];
  const bool inside = label >= 0 && label < p->c.size;
  expect_near(loss, row, inside ? lse - logit_at(p, row, (int)label) : 0, inside * slack_of(lse));
}

static void check_forward(rows_case c) {
  if (!begin_rows_case("cross_entropy", c)) return;
  const problem p = pose(c, input_rows("logits", c));
  array *loss = output("loss", JA_F32, DENSE, SHAPE(c.rows));
  array *lse = output("lse", JA_F32, DENSE, SHAPE(c.rows));
  const ja_cross_entropy_args args = {sizeof args,      loss->tensor,
                                      lse->tensor,      p.logits->tensor,
                                      p.labels->tensor, tensor_or_none(p.label_logits)};
  RUN(ja_cross_entropy_plan, ja_cross_entropy, &args);
  for (int64_t row = 0; row < c.rows; ++row) {
    const double wanted = lse_of(&p, row);
    expect_near(lse, row, wanted, slack_of(wanted));
    expect_loss(&p, loss, row, wanted);
  }
  end_case();
}

static void check_backward(rows_case c) {
  if (!begin_rows_case("cross_entropy_backward", c)) return;
  const problem p = pose(c, in_place("logits", c.dtype, c.how, SHAPE(c.rows, c.size)));
  array *dloss = floats("dloss", c), *given = c.variant % 3 == 2 ? floats("lse", c) : NULL;
  for (int64_t row = 0; given && row < c.rows; ++row) given->values[row] = lse_of(&p, row) + 0.5;
  array *loss = output("loss", JA_F32, DENSE, SHAPE(c.rows));
  const ja_cross_entropy_backward_args args = {sizeof args,          loss->tensor,
                                               p.logits->tensor,     dloss->tensor,
                                               p.labels->tensor,     tensor_or_none(p.label_logits),
                                               tensor_or_none(given)};
  RUN(ja_cross_entropy_backward_plan, ja_cross_entropy_backward, &args);
  for (int64_t row = 0; row < c.rows; ++row) {
    const double lse = given ? given->values[row] : lse_of(&p, row), scale = dloss->values[row];
    expect_loss(&p, loss, row, lse);
    for (int i = 0; i < c.size; ++i) {
      const double share = exp(logit_at(&p, row, i) - lse), hot = i == p.labels->values[row];
      const double slack = 2 * slack_of(lse) * (share + hot) * fabs(scale);
      expect_near(p.logits, row * c.size + i, scale * (share - hot), slack);
    }
  }
  end_case();
}

static void check_both(rows_case c) {
  check_forward(c);
  check_backward(c);
}

// ---- With the product ----

typedef struct fused_case {
  ja_dtype dtype;
  int rows, size, k;
  layout w, dlogits;
  bool extreme;  // some labels are outside or far below the largest logit, and some dloss tiny
} fused_case;

// Quarters, so that a logit is exact before it is rounded.
static array *quarters(const char *name, fused_case c, layout how, int rows) {
  array *made = input(name, c.dtype, how, SHAPE(rows, c.k));
  for (int64_t i = 0; i < made->count; ++i) made->values[i] = round(2 * made->values[i]) / 4;
  return made;
}

static void check_fused(fused_case c) {
  if (!begin_case("gemm_cross_entropy %s %dx%dx%d layouts %d %d extreme %d", dtype_name(c.dtype),
                  c.rows, c.size, c.k, c.w, c.dlogits, c.extreme)) {
    return;
  }
  const rows_case rows = {c.dtype, c.rows, c.size, DENSE, 0};
  const array *x = quarters("x", c, DENSE, c.rows), *w = quarters("w", c, c.w, c.size);
  array logits = {.values = scratch_doubles((int64_t)c.rows * c.size)};
  const problem p = {rows, &logits, input("labels", JA_I32, DENSE, SHAPE(c.rows)),
                     floats("label_logits", rows)};
  array *dloss = floats("dloss", rows);
  const double edges[] = {c.size - 1, 0, -1, c.size, INT32_MIN}, offsets[] = {0, -30, -120, 120};
  for (int64_t row = 0; row < c.rows; ++row) {
    const bool on_edge = row % 9 < (c.extreme ? (int)COUNT(edges) : 2);
    p.labels->values[row] = on_edge ? edges[row % 9] : random_below(c.size);
    p.label_logits->values[row] += c.extreme ? offsets[row % 4] : 0;
    if (c.extreme && c.dtype != JA_F16 && row % 5 == 0) dloss->values[row] = 0x1p-100;
    for (int64_t i = 0; i < c.size; ++i) {
      double sum = 0;
      for (int k = 0; k < c.k; ++k) sum += x->values[row * c.k + k] * w->values[i * c.k + k];
      logits.values[row * c.size + i] = round_to(c.dtype, sum);
    }
  }
  array *loss = output("loss", JA_F32, DENSE, SHAPE(c.rows));
  array *dlogits = output("dlogits", c.dtype, c.dlogits, SHAPE(c.rows, c.size));
  array *factors = output("factors", JA_F32, DENSE, SHAPE(c.rows));
  const ja_gemm_cross_entropy_args args = {
      sizeof args, loss->tensor,  dlogits->tensor,  factors->tensor,       x->tensor,
      w->tensor,   dloss->tensor, p.labels->tensor, p.label_logits->tensor};
  RUN(ja_gemm_cross_entropy_plan, ja_gemm_cross_entropy, &args);

  for (int64_t row = 0; row < c.rows && case_has_results(); ++row) {
    const double lse = lse_of(&p, row), scale = dloss->values[row] / factors->values[row];
    const double slack = slack_of(fabs(lse) + fabs(p.label_logits->values[row]));
    const double label = p.labels->values[row];
    const bool inside = label >= 0 && label < c.size;
    expect_near(loss, row, inside ? lse - p.label_logits->values[row] : 0, inside * slack);
    if (!isfinite(scale)) fail("factor %lld is %g", (long long)row, factors->values[row]);
    for (int i = 0; i < c.size; ++i) {
      const double share = exp(logit_at(&p, row, i) - lse), hot = i == label;
      expect_near(dlogits, row * c.size + i, scale * (share - hot),
                  2 * slack * (share + hot) * fabs(scale) + FLT_MIN);
    }
  }
  end_case();
}

static void check_all_fused(void) {
  static const fused_case CASES[] = {
      {JA_BF16, 70, 264, 24, DENSE, DENSE, false},
      {JA_BF16, 133, 520, 72, TRANSPOSED, PADDED, true},
      {JA_BF16, 65, 8, 8, PADDED, FAR, true},
      {JA_BF16, 9, 37, 5, ODD, ODD, true},
      {JA_F16, 66, 24, 16, DENSE, DENSE, true},
      {JA_F32, 9, 17, 3, TRANSPOSED, DENSE, true},
      {JA_BF16, 66, 8, 0, DENSE, DENSE, false},
      {JA_BF16, 0, 8, 8, DENSE, DENSE, false},
  };
  // A Hopper block takes several tiles, with fewer steps than a tile has pieces, and with more.
  static const fused_case LARGE[] = {
      {JA_BF16, 300, 18008, 8, DENSE, DENSE, false},
      {JA_BF16, 260, 9000, 16, TRANSPOSED, DENSE, true},
      {JA_BF16, 72, 264, 1288, DENSE, DENSE, false},
  };
  for (size_t i = 0; i < COUNT(CASES); ++i) check_fused(CASES[i]);
  for (size_t i = 0; i < COUNT(LARGE) && current_target().backend == JA_BACKEND_CUDA; ++i) {
    check_fused(LARGE[i]);
  }
}

void test_cross_entropy(void) {
  check_all_fused();

  // To either side of a vector, a packet, a wave's kept packets, and a block's.
  static const int SIZES[] = {1, 7, 8, 17, 264, 2048, 2056, 4104, 9001};
  for (int type = JA_BF16; type <= JA_F32; ++type) {
    const ja_dtype dtype = (ja_dtype)type;
    for (int i = 0; i < (int)COUNT(SIZES); ++i) {
      check_both(
          (rows_case){dtype, SIZES[i] < 300 ? 9 : 3, SIZES[i], i % 2 ? DENSE : PADDED, i + type});
    }
    check_both((rows_case){dtype, 0, 24, DENSE, type});
    check_both((rows_case){dtype, 9, 24, ODD, type});
    check_both((rows_case){dtype, 3, 72, FAR, type});
    check_backward((rows_case){dtype, 2, 65544, DENSE, 7 + type});
  }
  check_both((rows_case){JA_BF16, 2, 128256, DENSE, 9});
  check_backward((rows_case){JA_BF16, 700, 200, PADDED, 1});
}
