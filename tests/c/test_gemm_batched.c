#include "harness.h"

// What is added to the products.
enum { BIAS = 1, ADDEND = 2, IN_PLACE = 4, UNREAD = 8 };  // the last two are kinds of c

typedef struct batch_case {
  int count, m, n, k;  // with a count of 0, the tensors have no batch axis
  layout a, b, out;    // c lies as out does
  float alpha;
  int terms;
} batch_case;

typedef struct types {
  ja_dtype a, b, terms, out;
} types;

static const types BF16 = {JA_BF16, JA_BF16, JA_BF16, JA_BF16},
                   F16 = {JA_F16, JA_F16, JA_F16, JA_F16};

typedef struct matrices {
  array *of;
  ja_tensor tensor;
  bool turned;  // the array holds each matrix's transpose
} matrices;

static shape batch_of(int count, int rows, int columns) {
  return count ? SHAPE(count, rows, columns) : SHAPE(rows, columns);
}

// Here a transposed layout turns each matrix, and leaves the batch outermost.
static matrices operand(const char *name, ja_dtype dtype, layout how, int count, int rows, int k) {
  if (how != TRANSPOSED && how != ODD_TRANSPOSED) {
    array *upright = input(name, dtype, how, batch_of(count, rows, k));
    return (matrices){upright, upright->tensor, false};
  }
  array *stored = input(name, dtype, how == TRANSPOSED ? DENSE : ODD, batch_of(count, k, rows));
  ja_tensor tensor = stored->tensor;
  const int last = tensor.rank - 1;
  for (int i = 0; i < 2; ++i) {
    tensor.shape[last - i] = stored->tensor.shape[last - 1 + i];
    tensor.strides[last - i] = stored->tensor.strides[last - 1 + i];
  }
  return (matrices){stored, tensor, true};
}

static double element(matrices of, int64_t index, int64_t row, int64_t k) {
  const int64_t rows = of.tensor.shape[of.tensor.rank - 2];
  const int64_t depth = of.tensor.shape[of.tensor.rank - 1];
  return of.of->values[index * rows * depth + (of.turned ? k * rows + row : row * depth + k)];
}

static void check(types of, batch_case c) {
  if (!begin_case("gemm_batched %s %s %s %s %dx%dx%dx%d layouts %d %d %d alpha %g terms %d",
                  dtype_name(of.a), dtype_name(of.b), dtype_name(of.terms), dtype_name(of.out),
                  c.count, c.m, c.n, c.k, c.a, c.b, c.out, c.alpha, c.terms)) {
    return;
  }
  const matrices a = operand("a", of.a, c.a, c.count, c.m, c.k);
  const matrices b = operand("b", of.b, c.b, c.count, c.n, c.k);
  const shape results = batch_of(c.count, c.m, c.n);
  array *out = (c.terms & IN_PLACE ? in_place : output)("out", of.out, c.out, results);
  array *addend = c.terms & (ADDEND | UNREAD) ? input("c", of.terms, c.out, results) : NULL;
  array *bias =
      c.terms & BIAS ? input("bias", of.terms, c.b == ODD ? ODD : DENSE, SHAPE(c.n)) : NULL;
  for (int64_t i = 0; addend && c.terms & UNREAD && i < addend->count; ++i) addend->values[i] = NAN;
  const ja_gemm_batched_args args = {.struct_size = sizeof args,
                                     .out = out->tensor,
                                     .a = a.tensor,
                                     .b = b.tensor,
                                     .c = tensor_or_none(c.terms & IN_PLACE ? out : addend),
                                     .bias = tensor_or_none(bias),
                                     .alpha = c.alpha,
                                     .beta = c.terms & (ADDEND | IN_PLACE) ? -1.25F : 0};
  RUN(ja_gemm_batched_plan, ja_gemm_batched, &args);

  const double *before = addend ? addend->values : out->initial;
  for (int64_t i = 0; i < out->count && case_is_live(); ++i) {
    const int64_t index = i / c.n / c.m, row = i / c.n % c.m, column = i % c.n;
    const double added[] = {args.beta != 0 ? args.beta * before[i] : 0,
                            bias ? bias->values[column] : 0};
    double sum = added[0] + added[1], magnitude = fabs(added[0]) + fabs(added[1]);
    for (int k = 0; k < c.k; ++k) {
      const double term = c.alpha * element(a, index, row, k) * element(b, index, column, k);
      sum += term;
      magnitude += fabs(term);
    }
    expect_near(out, i, sum, F32_ERROR * magnitude);
  }
  end_case();
}

// Each of a GPU's variants: for up to 16 rows, up to 64 and more, with each operand either way.
static void check_variants(types of) {
  static const int ROWS[] = {3, 24, 72};
  for (int i = 0; i < 4 * (int)COUNT(ROWS); ++i) {
    check(of, (batch_case){2, ROWS[i / 4], 40, 136, i & 1 ? TRANSPOSED : PADDED,
                           i & 2 ? TRANSPOSED : DENSE, PADDED, 0.75F, BIAS | ADDEND});
  }
}

// Each term alone and none, in each loop, with aligned results and with others.
static void check_terms(void) {
  static const int TERMS[] = {0, BIAS, ADDEND, IN_PLACE, UNREAD};
  for (int i = 0; i < 3 * (int)COUNT(TERMS); ++i) {
    const bool odd = i % 3 == 2;
    check(i % 2 ? F16 : BF16, (batch_case){odd ? 0 : 2, i % 3 ? 67 : 2, odd ? 21 : 24, 16, DENSE,
                                           DENSE, odd ? ODD : DENSE, 1, TERMS[i / 3]});
  }
}

static void check_types(void) {
  static const types TYPES[] = {
      {JA_BF16, JA_BF16, JA_BF16, JA_F32}, {JA_F16, JA_F16, JA_F32, JA_F16},
      {JA_BF16, JA_BF16, JA_F32, JA_F32},  {JA_F32, JA_F16, JA_F16, JA_F16},
      {JA_BF16, JA_F32, JA_F32, JA_BF16},  {JA_F32, JA_F32, JA_BF16, JA_F32}};
  static const batch_case CASES[] = {
      {2, 70, 136, 24, DENSE, TRANSPOSED, DENSE, -2, BIAS | ADDEND},
      {0, 65, 13, 19, ODD, ODD, ODD, 0.5F, BIAS | ADDEND},
      {3, 4, 37, 70, SCATTERED, DENSE, ODD, 3, BIAS | IN_PLACE},
      {2, 66, 16, 8, DENSE, DENSE, PADDED, 1, IN_PLACE},
      {2, 66, 12, 8, DENSE, DENSE, DENSE, 1, 0},
  };
  for (size_t t = 0; t < COUNT(TYPES); ++t) {
    for (size_t i = 0; i < COUNT(CASES); ++i) check(TYPES[t], CASES[i]);
  }
}

void test_gemm_batched(void) {
  check_variants(BF16);
  check_variants(F16);
  check_terms();
  check_types();

  static const batch_case CASES[] = {
      {2, 264, 264, 72, DENSE, DENSE, DENSE, 0.5F, BIAS | IN_PLACE},  // several tiles each way
      {3, 131, 133, 67, ODD_TRANSPOSED, ODD, ODD, -1, BIAS | ADDEND},
      {19, 65, 136, 8, DENSE, DENSE, DENSE, 1, BIAS},  // a band of blocks ends within the batch
      {0, 72, 24, 2056, DENSE, TRANSPOSED, DENSE, 0.25F, ADDEND},  // AMD cuts K into parts
      {0, 72, 24, 2056, DENSE, DENSE, DENSE, 1, 0},
      {0, 1, 1100, 1096, DENSE, DENSE, DENSE, 1, BIAS},   // several waves, or tasks, to a row
      {110, 17, 72, 8, DENSE, TRANSPOSED, DENSE, 2, 0},   // several groups of rows to a block
      {32, 40, 64, 264, DENSE, DENSE, DENSE, 1, ADDEND},  // the CPU's workers take whole products
      {3, 65, 24, 16, BROADCAST, DENSE, DENSE, 1, BIAS},
      {3, 65, 24, 13, DENSE, BROADCAST, DENSE, 2, 0},
      {3, 5, 24, 13, BROADCAST, BROADCAST, DENSE, 2, ADDEND},
      {2, 67, 9, 11, SCATTERED, SCATTERED, DENSE, 2, BIAS},
      {2, 65, 24, 16, FAR, FAR, FAR, 2, ADDEND},
      {2, 3, 24, 16, FAR, FAR, FAR, 2, ADDEND},
      {0, 65, 24, 16, FAR, FAR, FAR, 2, ADDEND},
      {2, 65, 8, 0, DENSE, DENSE, DENSE, 2, BIAS | ADDEND},
      {2, 1, 9, 0, DENSE, DENSE, DENSE, 2, BIAS},
      {2, 1, 1, 1, DENSE, DENSE, DENSE, 0, BIAS | ADDEND},
      {2, 0, 8, 8, DENSE, DENSE, DENSE, 2, BIAS | ADDEND},
  };
  for (size_t i = 0; i < COUNT(CASES); ++i) check(i % 2 ? F16 : BF16, CASES[i]);

  // With c alone, a Hopper block fetches each of its several tiles' while the last one leaves.
  if (current_target().backend != JA_BACKEND_CUDA) return;
  check(F16, (batch_case){3, 1300, 2200, 8, DENSE, DENSE, PADDED, 0.5F, IN_PLACE});
  check(BF16, (batch_case){2, 70, 264, 392, DENSE, TRANSPOSED, DENSE, 2, ADDEND});
}
