// The GEMM of int8 with row scales. Its sums are exact, so they stay in the tensor cores.
#include "hopper/gemm_epilogue.cuh"
#include "hopper/gemm_whole.cuh"
#include "hopper/wgmma_bytes.cuh"

struct int8_work : dense_tiles {
  const ja_gemm_scaled_params &scaled;
  row_scales scales[B_PANELS];

  DEVICE void start(uint32_t (&sums)[ACCUMULATORS], uint32_t a, uint32_t b, bool add) {
    start_run<JA_I8, JA_I8>(sums, operand_start<JA_PANEL>(a), operand_start<JA_PANEL>(b), add);
  }

  METHOD void finish() {
    dense_tiles::finish();
    UNROLL for (int panel = 0; panel < B_PANELS; ++panel) {
      scales[panel] = read_row_scales(scaled, {finished_at.x + panel * JA_PANEL, finished_at.y});
    }
  }

  METHOD void round(rounded_tile &rounded, const uint32_t (&sums)[ACCUMULATORS]) const {
    UNROLL for (int panel = 0; panel < B_PANELS; ++panel) {
      float values[2 * STRIP_REGISTERS];
      UNROLL for (int i = 0; i < 2 * STRIP_REGISTERS; ++i) {
        values[i] = static_cast<int32_t>(sums[panel * 2 * STRIP_REGISTERS + i]);
      }
      apply_row_scales(values, scales[panel]);
      round_with_bias(&rounded[panel * STRIP_REGISTERS], values, scaled,
                      finished_at.x + panel * JA_PANEL);
    }
  }
};

GEMM_KERNEL ja_gemm_rows_i8(const __grid_constant__ ja_gemm_scaled_params p) {
  if (p.unless && *p.unless) return;
  run_dense<uint32_t>(p.gemm, [&](int warp) { return int8_work{{p.gemm, warp}, p}; });
}
