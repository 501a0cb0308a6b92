// What the grouped GEMMs add to gemm.cuh's main loop.
//
// A second warp of the loading warpgroup walks the groups, and posts this block's tiles to the
// others. Clusters take the tiles of all groups in turn, so they need no table and no counter.
#pragma once

#include "hopper/gemm_whole.cuh"
#include "hopper/grouped_params.h"

struct grouped_tile {
  int group;        // -1 after the last tile
  int first, rows;  // of the group's rows, those that it covers
  int2 corner;      // within the group's matrix
};

constexpr int POSTED_TILES = 4;

struct grouped_shared : gemm_shared {
  mailbox<grouped_tile, POSTED_TILES> tiles;
};

// Where a ragged map's box starts on row `first`, and has none from `end` on.
DEVICE int4 ragged_at(int column, int first, int end) {
  return {column, JA_RAGGED - (end - first), end, JA_RAGGED};
}

// The sum over this lane and those before it, which stops at `limit`.
DEVICE int running_sum(uint32_t value, uint32_t limit) {
  UNROLL for (int step = 1; step < WARP; step *= 2) {
    const uint32_t before = __shfl_up_sync(ALL_LANES, value, step);
    if (lane_index() >= step) value = min(value + before, limit);
  }
  return value;
}

// Calls `visit(group, first, rows)` with one group in each lane, for all in order; lanes past the
// last get an empty one. Returns the rows of all groups.
template <typename Visit>
DEVICE int walk_groups(const ja_groups &groups, Visit visit) {
  const auto size_of = [&](int group) { return group < groups.count ? groups.sizes[group] : 0; };
  int done = 0, next_size = size_of(lane_index());
  NO_UNROLL for (int base = 0; base < groups.count; base += WARP) {
    const int left = groups.m - done, size = min(max(next_size, 0), left);
    next_size = size_of(base + WARP + lane_index());
    const int end = done + running_sum(size, left), before = __shfl_up_sync(ALL_LANES, end, 1);
    const int first = lane_index() == 0 ? done : before;
    visit(base + lane_index(), first, end - first);
    done = __shfl_sync(ALL_LANES, end, WARP - 1);
  }
  return done;
}

// A group of `rows` has `count_of(rows)` tiles. `place(tile, index)` turns the whole group into one
// of them.
template <typename Count, typename Place>
DEVICE void post_tiles(grouped_shared &shared, const ja_groups &groups, Count count_of,
                       Place place) {
  cursor<POSTED_TILES> at;
  int tile = first_tile();  // counted from the start of the lanes' groups
  walk_groups(groups, [&](int group, int first, int rows) {
    const int count = group < groups.count ? count_of(rows) : 0;
    const int end = running_sum(count, INT32_MAX), total = __shfl_sync(ALL_LANES, end, WARP - 1);
    NO_UNROLL for (; tile < total; tile += tile_stride()) {
      const int owner = __popc(__ballot_sync(ALL_LANES, end <= tile));
      const auto owners = [&](int value) { return __shfl_sync(ALL_LANES, value, owner); };
      grouped_tile found = {owners(group), owners(first), owners(rows)};
      place(found, tile - owners(end - count));
      post(shared.tiles, at, found);
    }
    tile -= total;
  });
  post(shared.tiles, at, grouped_tile{-1});
}

// A warp's place among the posted tiles.
struct posted_tiles {
  cursor<POSTED_TILES> at;
  grouped_tile tile;

  // The shuffles let what follows from a tile stay in uniform registers.
  METHOD bool next() {
    const grouped_tile got = receive(shared_memory<grouped_shared>().tiles, at);
    tile = {uniform(got.group),
            uniform(got.first),
            uniform(got.rows),
            {uniform(got.corner.x), uniform(got.corner.y)}};
    return tile.group >= 0;
  }
};

// Runs the block, with `load` and `work_of` as in run_roles and run_dense.
template <typename Load, typename WorkOf>
DEVICE void run_grouped(Load load, WorkOf work_of) {
  grouped_shared &shared = shared_memory<grouped_shared>();
  if (threadIdx.x == 0) ring_init(shared.tiles.barriers, 1, CONSUMERS + WARP);
  run_roles(
      shared.barriers, 1, [&](int loader) { load(shared, loader); },
      [&](int warp) INLINED { multiply_tiles<float>(shared, warp, work_of(warp)); });
}
