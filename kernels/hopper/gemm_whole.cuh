// The multiplying warps of a GEMM whose tensor cores keep whole sums: 16-bit floats, and int8.
//
// A finished tile is rounded into spare registers and leaves during the first steps of the next
// one, so the tensor cores do not wait for the stores.
#pragma once

#include "hopper/gemm.cuh"

constexpr int ACCUMULATORS = JA_GEMM_TILE_N / 2, STORES = B_PANELS;

typedef uint32_t rounded_tile[ACCUMULATORS / 2];

struct gemm_shared {
  gemm_stage stages[STAGES];
  strip staging[CONSUMER_WARPS][STAGING_STRIPS];
  ring<STAGES> barriers;
};

// `work` is a warp's view of the block's tiles:
//
//   next()                   moves to the next tile, or says that there is none
//   steps()                  its stages, at least one
//   start(sums, a, b, add)   starts the product of a stage's operands, at those addresses
//   finish()                 runs behind its last product, and makes it the finished tile
//   round(rounded, sums)     makes 16-bit pairs of the finished tile's sums
//   store(registers, part)   sends off a quarter of the finished tile, if there is one
template <typename Sum, typename Shared, typename Work>
DEVICE void multiply_tiles(Shared &shared, int warp, Work work) {
  Sum sums[ACCUMULATORS] = {};
  rounded_tile finished;
  cursor<STAGES> reading, releasing;

  // One batch stays in flight while the stage of the one before is released.
  const auto multiply = [&](int step) INLINED {
    auto &stage = shared.stages[reading.stage()];
    wait_full(shared.barriers, reading);
    advance(reading);
    work.start(sums, shared_address(&stage.a[warp / 4]), shared_address(stage.b), step > 0);
    if (step == 0) return;
    mma_wait<1>();
    release_in_cluster(shared, releasing);
  };

  while (work.next()) {
    NO_UNROLL for (int step = 0; step < max(work.steps(), STORES); ++step) {
      if (step < work.steps()) multiply(step);
      if (step >= STORES) continue;
      UNROLL for (int part = 0; part < STORES; ++part) {
        if (part == step) work.store(&finished[part * STRIP_REGISTERS], part);
      }
    }
    work.finish();
    mma_wait<0>();
    pin(sums);
    release_in_cluster(shared, releasing);
    work.round(finished, sums);
  }
  UNROLL for (int part = 0; part < STORES; ++part) {
    work.store(&finished[part * STRIP_REGISTERS], part);
  }
  wait_stores_read<0>();
}

// Sends off a warp's rows of one of a tile's panels, which come in order.
template <typename Coordinates>
DEVICE void store_panel(const ja_tensor_map &out, Coordinates at, const uint32_t *registers,
                        int warp, int panel) {
  const strip &staging = shared_memory<gemm_shared>().staging[warp][panel % STAGING_STRIPS];
  store_strip<STAGING_STRIPS>(out, at, registers, shared_address(&staging));
}

// The parts of a Work that multiply and round a plain 16-bit tile.
template <ja_dtype TYPE, bool A_TRANSPOSED, bool B_TRANSPOSED>
struct half_arithmetic {
  DEVICE void start(float (&sums)[ACCUMULATORS], uint32_t a, uint32_t b, bool add) {
    start_product<TYPE, JA_GEMM_TILE_K, JA_PANEL, A_TRANSPOSED, JA_PANEL, B_TRANSPOSED>(sums, a, b,
                                                                                        add);
  }
  DEVICE void round(rounded_tile &rounded, const float (&sums)[ACCUMULATORS]) {
    pack_all<TYPE>(rounded, sums);
  }
};

// The parts of a Work that walk and store the tiles of one dense matrix.
struct dense_tiles {
  const ja_gemm_params &p;
  int warp;
  int tile = first_tile() - tile_stride();
  int2 finished_at = {-1, 0};  // nothing yet

  METHOD bool next() { return (tile += tile_stride()) < p.rows * p.columns; }
  METHOD int steps() const { return p.k_steps; }
  METHOD void finish() { finished_at = own_corner(p, tile, warp); }
  METHOD void store(const uint32_t *registers, int panel) const {
    if (finished_at.x < 0) return;
    store_panel(p.out, int2{finished_at.x + panel * JA_PANEL, finished_at.y}, registers, warp,
                panel);
  }
};

// Runs the block of a dense product. `work_of(warp)` makes each multiplying warp's Work.
template <typename Sum, typename WorkOf>
DEVICE void run_dense(const ja_gemm_params &p, WorkOf work_of) {
  gemm_shared &shared = shared_memory<gemm_shared>();
  const auto load = [&](int loader) {
    if (loader == 0) produce(p, shared);
  };
  run_roles(shared.barriers, 1, load,
            [&](int warp) { multiply_tiles<Sum>(shared, warp, work_of(warp)); });
}
