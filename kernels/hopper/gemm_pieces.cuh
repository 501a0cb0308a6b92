// The multiplying warps of a GEMM that works on each rounded tile, a piece at a time, while the
// next one multiplies.
#pragma once

#include "hopper/gemm_whole.cuh"

typedef uint32_t square_registers[SQUARE_REGISTERS];

DEVICE uint32_t staging_of(int warp, int index) {
  return shared_address(&shared_memory<gemm_shared>().staging[warp][index]);
}

// multiply_tiles for a Work that needs many steps to send a tile off. In place of store it has
//
//   behind(finished, step)   runs behind each step, and sees at least PIECES of them
template <typename Work>
DEVICE void multiply_and_send(gemm_shared &shared, Work work) {
  float sums[ACCUMULATORS] = {};
  rounded_tile finished;
  cursor<STAGES> reading, releasing;

  // A last round multiplies nothing, and sends the last tile off.
  for (bool more = true; more;) {
    more = work.next();
    const int products = more ? work.steps() : 0;
    NO_UNROLL for (int step = 0; step < max(work.steps(), Work::PIECES); ++step) {
      if (step < products) {
        const gemm_stage &stage = shared.stages[reading.stage()];
        wait_full(shared.barriers, reading);
        advance(reading);
        work.start(sums, shared_address(&stage.a[work.warp / 4]), shared_address(stage.b),
                   step > 0);
        if (step > 0) {
          mma_wait<1>();
          release_in_cluster(shared, releasing);
        }
      }
      if (work.finished_at.x >= 0) work.behind(finished, step);
    }
    work.finish();
    mma_wait<0>();
    pin(sums);
    if (more) release_in_cluster(shared, releasing);
    work.round(finished, sums);
  }
  wait_stores_read<0>();
}
