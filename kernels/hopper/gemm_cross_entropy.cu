// The bf16 GEMM that ends in a cross entropy's gradient. gemm_cross_entropy_params.h has the
// method.
#include "hopper/columns.cuh"
#include "hopper/gemm_cross_entropy_params.h"
#include "hopper/gemm_pieces.cuh"

typedef ja_gemm_cross_entropy_params params;

DEVICE bool is_spared(const params &p) { return p.is_second_round && !*p.flag; }

DEVICE float shift_of(const params &p, int row) {
  return (p.is_second_round ? p.shifts : p.label_logits)[row];
}

DEVICE ja_exponentials no_logits() { return {0, -INFINITY}; }

DEVICE ja_exponentials joined(ja_exponentials a, ja_exponentials b) {
  return {a.sum + b.sum, fmaxf(a.largest_logit, b.largest_logit)};
}

// ---- The product ----

template <bool TRANSPOSED>
struct exponential_work : half_arithmetic<JA_BF16, false, TRANSPOSED>, dense_tiles {
  // One step loads what the rows need, one goes to each square, and the last stores the rows' sums.
  enum { LOAD, FIRST_SQUARE, STORE_SUMS = FIRST_SQUARE + B_PANELS * SQUARES, PIECES };

  const params &own;
  struct {
    float shift;
    int label;
    ja_exponentials seen;
  } rows[2];

  METHOD int row(int half) const { return finished_at.y + fragment_row() + 8 * half; }

  METHOD void behind(const rounded_tile &finished, int step) {
    if (step >= PIECES) return;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int inside = min(row(half), own.m - 1);
      if (step == LOAD) rows[half] = {shift_of(own, inside), own.labels[inside], no_logits()};
      if (step == STORE_SUMS) store_sums(half);
    }
    UNROLL for (int square = 0; square < B_PANELS * SQUARES; ++square) {
      if (step == FIRST_SQUARE + square) send(&finished[square * SQUARE_REGISTERS], square);
    }
  }

  METHOD float exponential(int half, int column, float logit) {
    if (column == rows[half].label || column >= own.n) logit = -INFINITY;
    const float power = fast_exp2((logit - rows[half].shift) * JA_LOG2_E);
    rows[half].seen = joined(rows[half].seen, {power, logit});
    return power;
  }

  METHOD void send(const uint32_t *logits, int square) {
    square_registers powers;
    UNROLL for (int i = 0; i < SQUARE_REGISTERS; ++i) {
      const int half = row_of(2 * i);
      const int column =
          finished_at.x + fragment_column() + column_of(2 * (square * SQUARE_REGISTERS + i));
      const float2 pair = unpack<JA_BF16>(logits[i]);
      const float first = exponential(half, column, pair.x);
      powers[i] = pack<JA_BF16>(first, exponential(half, column + 1, pair.y));
    }
    const int panel = square / SQUARES;
    const uint32_t staging = staging_of(warp, panel % STAGING_STRIPS);
    if (square % SQUARES == 0) claim_strip<STAGING_STRIPS>();
    write_square(staging, square % SQUARES, powers);
    if (square % SQUARES < SQUARES - 1) return;
    const passing_box<int2> at = {{finished_at.x + panel * JA_PANEL, finished_at.y}, own.streams};
    send_strips([&] { store_box(p.out, staging, at); });
  }

  // Four neighbouring lanes share a row.
  METHOD void store_sums(int half) const {
    ja_exponentials all = rows[half].seen;
    UNROLL for (int mask = 1; mask < 4; mask *= 2) {
      all = joined(all, {__shfl_xor_sync(ALL_LANES, all.sum, mask),
                         __shfl_xor_sync(ALL_LANES, all.largest_logit, mask)});
    }
    const int64_t tile = finished_at.x / JA_GEMM_TILE_N;
    if (fragment_column() == 0 && row(half) < own.m) own.tiles[tile * own.m + row(half)] = all;
    __syncwarp();
  }
};

template <bool TRANSPOSED>
DEVICE void multiply(const params &p) {
  if (is_spared(p)) return;
  if (!p.is_second_round && blockIdx.x + threadIdx.x == 0) *p.flag = 0;
  gemm_shared &shared = shared_memory<gemm_shared>();
  const auto load = [&](int loader) {
    if (loader == 0) produce<TRANSPOSED, true>(p.gemm, shared);
  };
  run_roles<24>(shared.barriers, 1, load, [&](int warp) INLINED {
    multiply_and_send(shared, exponential_work<TRANSPOSED>{{}, {p.gemm, warp}, p});
  });
}

#define DEFINE(name, transposed) \
  GEMM_KERNEL name(const __grid_constant__ params p) { multiply<transposed>(p); }
JA_GEMM_CROSS_ENTROPY_VARIANTS(DEFINE)

// ---- The rows ----

// Exponentials up to e^40, and factors down to 2^-90, leave their products room in bf16's range.
constexpr float LARGEST_EXPONENT = 40, LEAST_FACTOR = 0x1p-90F;

// The label's gradient is its share minus 1, which is minus the share of the others.
DEVICE void finish_row(const params &p, int row, ja_exponentials others) {
  const int label = p.labels[row];
  const bool has_label = label >= 0 && label < p.n;
  const float shift = shift_of(p, row), dloss = p.dloss[row];
  const float label_logit = has_label ? p.label_logits[row] : -INFINITY;
  const float total = others.sum + expf(label_logit - shift), factor = dloss / total;
  p.factors[row] = factor;
  p.loss[row] = has_label ? logf(total) + (shift - label_logit) : 0;
  if (has_label) p.dlogits[row * p.dlogits_stride + label] = pack<JA_BF16>(-others.sum, 0);
  if (p.is_second_round) return;

  const float largest = fmaxf(others.largest_logit, label_logit), exponent = largest - shift;
  const bool in_range = exponent == 0 || (exponent > 0 && exponent <= LARGEST_EXPONENT &&
                                          (dloss == 0 || fabsf(factor) >= LEAST_FACTOR));
  p.shifts[row] = in_range ? shift : largest;
  if (!in_range) *p.flag = 1;
}

extern "C" __global__ __launch_bounds__(JA_SUMMING_WARPS *WARP) void ja_sum_exponentials(
    const __grid_constant__ params p) {
  static_assert(JA_SUMMED_ROWS == WARP);
  __shared__ ja_exponentials of_warps[JA_SUMMING_WARPS][WARP];
  if (is_spared(p)) return;
  const int row = blockIdx.x * WARP + lane_index(), warp = threadIdx.x / WARP;
  ja_exponentials all = no_logits();
  for (int64_t tile = warp; row < p.m && tile < p.gemm.columns; tile += JA_SUMMING_WARPS) {
    all = joined(all, p.tiles[tile * p.m + row]);
  }
  of_warps[warp][lane_index()] = all;
  __syncthreads();
  if (warp > 0 || row >= p.m) return;
  for (int other = 1; other < JA_SUMMING_WARPS; ++other) {
    all = joined(all, of_warps[other][lane_index()]);
  }
  finish_row(p, row, all);
}
