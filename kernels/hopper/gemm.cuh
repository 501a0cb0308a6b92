// The main loop that the GEMMs with one size of tile share: out = a * b^T on a persistent grid.
//
// A block computes 128 x 256 tiles: one warp feeds a ring of stages by TMA, and two warpgroups
// each multiply 64 rows. Two blocks form a cluster on tiles one above the other; each loads half of
// the b that they share and multicasts it. A stage is 128 bytes deep, whatever the type.
#pragma once

#include "common/overlap.h"
#include "hopper/bands.h"
#include "hopper/fragment.cuh"
#include "hopper/pipeline.cuh"

constexpr int STAGES = 4, STAGING_STRIPS = 2;
constexpr int EVERY_BLOCK = (1 << JA_GEMM_CLUSTER) - 1;
constexpr int A_PANELS = JA_GEMM_TILE_M / JA_PANEL, B_PANELS = JA_GEMM_TILE_N / JA_PANEL;

// 64 of M or N by 64 of K, stored with whichever is contiguous in global memory along the rows.
typedef panels<JA_PANEL, JA_PANEL> square;

struct gemm_stage {
  square a[A_PANELS], b[B_PANELS];
};

DEVICE int cluster_rank() { return blockIdx.x % JA_GEMM_CLUSTER; }
DEVICE int first_tile() { return blockIdx.x / JA_GEMM_CLUSTER; }
DEVICE int tile_stride() { return gridDim.x / JA_GEMM_CLUSTER; }

DEVICE int2 walk_in_bands(int rows, int columns, int tile) {
  const ja_cell cell = ja_walk_in_bands(JA_BAND_ROWS, rows, columns, tile);
  return {cell.column, cell.row};
}

// This block's corner (n, m) in a cluster's tile.
DEVICE int2 tile_corner(const ja_gemm_params &p, int tile) {
  const int2 at = walk_in_bands(p.rows, p.columns, tile);
  return {at.x * JA_GEMM_TILE_N, (at.y * JA_GEMM_CLUSTER + cluster_rank()) * JA_GEMM_TILE_M};
}

// The corner of a warp's rows of a tile.
DEVICE int2 own_corner(const ja_gemm_params &p, int tile, int warp) {
  const int2 corner = tile_corner(p, tile);
  return {corner.x, corner.y + warp * JA_STORE_ROWS};
}

template <bool TRANSPOSED>
DEVICE int2 box_at(int outer, int k) {
  return TRANSPOSED ? int2{outer, k} : int2{k, outer};
}

// Fills the next stage for the tile at `corner`. `a_box(m)` and `b_box(n)` give the coordinates of
// the boxes that begin on those rows.
template <typename Shared, typename ABox, typename BBox>
DEVICE void load_stage(const ja_gemm_params &p, Shared &shared, cursor<STAGES> &at, int2 corner,
                       ABox a_box, BBox b_box) {
  constexpr int OWN_PANELS = B_PANELS / JA_GEMM_CLUSTER;
  fill(shared.barriers, at, sizeof shared.stages[0], [&](int index, mbarrier &landed) {
    auto &stage = shared.stages[index];
    UNROLL for (int i = 0; i < A_PANELS; ++i) {
      load_box(shared_address(&stage.a[i]), p.a, landed, a_box(corner.y + i * JA_PANEL));
    }
    UNROLL for (int own = 0; own < OWN_PANELS; ++own) {
      const int i = cluster_rank() * OWN_PANELS + own;
      multicast_box(shared_address(&stage.b[i]), p.b, landed, b_box(corner.x + i * JA_PANEL),
                    EVERY_BLOCK);
    }
  });
}

// Every other tile may run backwards along K, and so start on what the last one left in L2.
DEVICE int depth_at(int step, int steps, bool backwards) {
  return (backwards ? steps - 1 - step : step) * JA_GEMM_TILE_K;
}

template <bool B_TRANSPOSED = false, bool ALTERNATES = false, typename Shared>
DEVICE void produce(const ja_gemm_params &p, Shared &shared) {
  cursor<STAGES> at;
  bool backwards = false;
  for (int tile = first_tile(); tile < p.rows * p.columns;
       tile += tile_stride(), backwards ^= ALTERNATES) {
    const int2 corner = tile_corner(p, tile);
    for (int step = 0; step < p.k_steps; ++step) {
      const int k = depth_at(step, p.k_steps, backwards);
      load_stage(
          p, shared, at, corner,
          [&](int m) {
            return int2{k, m};
          },
          [&](int n) { return box_at<B_TRANSPOSED>(n, k); });
    }
  }
}

template <typename Shared>
DEVICE void release_in_cluster(Shared &shared, cursor<STAGES> &at) {
  if (lane_index() < JA_GEMM_CLUSTER) {
    barrier_arrive_remote(shared.barriers.empty[at.stage()], lane_index());
  }
  advance(at);
}

// Gives each warp its role. `load(i)` runs in warp i of the loading warpgroup, and `multiply(warp)`
// in the others. A stage is full after `producers` arrivals, and empty once the multiplying warps
// of both blocks have read it. The multiplying warps get the registers that the loaders leave.
template <int LOADER_REGISTERS = 40, int LENGTH, typename Load, typename Multiply>
DEVICE void run_roles(ring<LENGTH> &barriers, int producers, Load load, Multiply multiply) {
  if (threadIdx.x == 0) {
    ring_init(barriers, producers, JA_GEMM_CLUSTER * CONSUMER_WARPS);
    publish_barriers();
  }
  cluster_sync();
  ja_take_turn();

  // Each role ends on a sync: a block must outlive its partner's arrivals at its barriers.
  const int warp = warp_index();
  if (warp >= CONSUMER_WARPS) {
    shrink_registers<LOADER_REGISTERS>();
    load(warp - CONSUMER_WARPS);
    cluster_sync();
  } else {
    grow_registers<(3 * 168 - LOADER_REGISTERS) / 2>();  // each warpgroup starts with 168
    multiply(warp);
    cluster_sync();
  }
}

#define GEMM_KERNEL                                             \
  extern "C" __global__ __cluster_dims__(JA_GEMM_CLUSTER, 1, 1) \
      __launch_bounds__(JA_HOPPER_THREADS, 1) void
