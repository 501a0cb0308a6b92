// What the FP8 GEMMs add to gemm.cuh's main loop.
//
// FP8 tensor cores keep only about 14 bits of a sum. So a short stretch of K is multiplied into
// spare registers, half a tile at a time, and then promoted: scaled, and added in f32. While one
// warpgroup does that, the other has the tensor cores. Idle warps of the loading warpgroup put
// each run's scales in its stage. They load whole vectors, as each access competes with the tensor
// cores for shared memory.
//
// A finished half leaves while the next tile's first product for that half is in flight.
#pragma once

#include "hopper/gemm_epilogue.cuh"
#include "hopper/wgmma_bytes.cuh"

template <typename Scales>
struct bytes_shared {
  gemm_stage stages[STAGES];
  strip staging[CONSUMER_WARPS][STAGING_STRIPS];
  Scales scales[STAGES];
  ring<STAGES> barriers;
};

// Of scales whose lines are contiguous, in whole vectors. Those past the last repeat it.
template <typename Vector, typename Scale>
DEVICE Vector scales_at(const ja_gemm_scales &scales, int line, int lines, int run) {
  constexpr int COUNT = sizeof(Vector) / sizeof(Scale);
  const Scale *of_run = static_cast<const Scale *>(scales.data) + run * scales.run_stride;
  return __ldg(reinterpret_cast<const Vector *>(of_run + min(line, (lines - 1) & -COUNT)));
}

// For a whole warp. Has `write(scales)` fill the next stage's.
template <typename Scales, typename Write>
DEVICE void put_scales(bytes_shared<Scales> &shared, cursor<STAGES> at, Write write) {
  wait_empty(shared.barriers, at);
  write(shared.scales[at.stage()]);
  __syncwarp();
  if (elect_one()) barrier_arrive(shared.barriers.full[at.stage()]);
  __syncwarp();
}

// Runs the block, with `consume(shared, warp)` as its multiplying warps. Unless Scales is empty,
// idle warp i runs `load_scales(p, shared, i)`.
template <typename Scales, typename Consume>
DEVICE void run_block(const ja_gemm_scaled_params &p, Consume consume) {
  constexpr bool SCALED = !__is_empty(Scales);
  bytes_shared<Scales> &shared = shared_memory<bytes_shared<Scales>>();
  const auto load = [&](int loader) {
    if (loader == 0) {
      produce(p.gemm, shared);
    } else if constexpr (SCALED) {
      load_scales(p, shared, loader - 1);
    }
  };
  run_roles(shared.barriers, 1 + SCALED, load, [&](int warp) { consume(shared, warp); });
}

// The operand_start of a stage.
template <typename Shared>
DEVICE uint32_t start_of(Shared &shared, cursor<STAGES> at) {
  return operand_start<JA_PANEL>(shared_address(shared.stages)) +
         at.stage() * (sizeof(gemm_stage) / 16);
}

template <ja_dtype A, ja_dtype B>
DEVICE void start_half(float (&part)[HALF_SUMS], uint32_t stage_start, int warp, int half,
                       bool add) {
  constexpr uint32_t PANEL = sizeof(square) / 16;
  start_run<A, B>(part, stage_start + warp / 4 * PANEL,
                  stage_start + (A_PANELS + half * HALF_PANELS) * PANEL, add);
}
