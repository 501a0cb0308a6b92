// Adds the parts of gemm_fitted.cu's split tiles in the order of K, and finishes their results.
//
// A warp takes one row of a tile, and a lane four neighbouring columns at a time.
#include "common/overlap.h"
#include "hopper/gemm_terms.cuh"

constexpr int QUAD = 4;

// The parts were just written, so they come from L2.
DEVICE float4 add_parts(const float *first, int count, int64_t stride) {
  const auto part = [&](int i) {
    return __ldcg(reinterpret_cast<const float4 *>(first + i * stride));
  };
  float4 total = part(0);
  _Pragma("unroll 8") for (int i = 1; i < count; ++i) {
    const float4 next = part(i);
    total = {total.x + next.x, total.y + next.y, total.z + next.z, total.w + next.w};
  }
  return total;
}

template <ja_dtype TYPE>
DEVICE void finish_quad(const ja_fitted_result &r, int3 at, float4 sums) {
  const float2 low = applied_to_pair<TYPE>({sums.x, sums.y}, r, at);
  const float2 high = applied_to_pair<TYPE>({sums.z, sums.w}, r, {at.x + 2, at.y, at.z});
  char *to = element_of(r.out, at);
  if (r.out.type == JA_F32) {
    *reinterpret_cast<float4 *>(to) = {low.x, low.y, high.x, high.y};
  } else {
    *reinterpret_cast<uint2 *>(to) = {pack<TYPE>(low.x, low.y), pack<TYPE>(high.x, high.y)};
  }
}

template <ja_dtype TYPE>
DEVICE void join(const ja_join_params &p) {
  ja_let_next_start();
  const ja_gemm_cut &cut = p.cut;
  const int line = blockIdx.x * JA_JOIN_ROWS + threadIdx.x / WARP, block = line / cut.height;
  const int tiles = ja_patch_tiles(&cut);
  const ja_gemm_corner tile = ja_corner_of(&cut, cut.whole + block / tiles, block % tiles);
  const int row = tile.row + line % cut.height, left = tile.column;
  const int columns = row < p.result.m ? min(cut.width, p.result.n - left) : 0;
  const float *parts = p.parts + int64_t{line} * cut.width;
  const int64_t stride = int64_t{cut.split} * tiles * cut.height * cut.width;
  ja_wait_for_previous();
  NO_UNROLL for (int column = lane_index() * QUAD; column < columns; column += WARP * QUAD) {
    finish_quad<TYPE>(p.result, {left + column, row, tile.product},
                      add_parts(parts + column, cut.splits, stride));
  }
}

#define DEFINE(name, type)                                               \
  extern "C" __global__ __launch_bounds__(JA_JOIN_ROWS *WARP) void name( \
      const __grid_constant__ ja_join_params p) {                        \
    join<type>(p);                                                       \
  }
JA_JOIN_VARIANTS(DEFINE)
