// The grouped GEMM, computed transposed: 128 rows of the weights by up to 256 rows of a group.
//
// A product's width is free in steps of 16, where its height is fixed. So a group is cut into equal
// tiles that waste almost nothing, and a group of a few rows costs just the reading of its weights.
// The two blocks of a cluster have different weights, and share the rows.
//
// A gated tile has each gate 8 rows above its up, which puts the two in one thread.
#include "common/gating.h"
#include "hopper/columns.cuh"
#include "hopper/grouped.cuh"
#include "hopper/wgmma_narrow.cuh"

constexpr int CLUSTER_LINES = JA_GEMM_CLUSTER * JA_GEMM_TILE_M;

DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE int width_of(int rows) { return ceil_div(rows, WIDTH_STEP) * WIDTH_STEP; }

// A tile's corner.y is its first row of the weights, in the order in which they are loaded.
DEVICE void schedule(const ja_grouped_params &p, grouped_shared &shared) {
  const int columns = ceil_div(p.n, CLUSTER_LINES);
  const auto count_of = [&](int rows) { return ceil_div(rows, JA_GEMM_TILE_N) * columns; };
  post_tiles(shared, p.groups, count_of, [&](grouped_tile &tile, int index) {
    // The group's units of WIDTH_STEP rows are dealt out evenly.
    const int parts = ceil_div(tile.rows, JA_GEMM_TILE_N), units = ceil_div(tile.rows, WIDTH_STEP);
    const int2 at = walk_in_bands(parts, columns, index);
    const auto start_of = [&](int part) {
      return min((part * (units / parts) + min(part, units % parts)) * WIDTH_STEP, tile.rows);
    };
    const int start = start_of(at.y), end = start_of(at.y + 1);
    tile.first += start;
    tile.rows = end - start;
    tile.corner.y = at.x * CLUSTER_LINES + cluster_rank() * JA_GEMM_TILE_M;
  });
}

DEVICE void load_gated_box(uint32_t to, const ja_tensor_map &map, mbarrier &landed, int k, int line,
                           int group) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, 0, 0, %4, %5}], [%2];" ::"r"(to),
      "l"(&map), "r"(shared_address(&landed)), "r"(k), "r"(line / (2 * JA_GATE_ROWS)), "r"(group)
      : "memory");
}

template <bool TRANSPOSED, bool GATED>
DEVICE void load_tiles(const ja_grouped_params &p, grouped_shared &shared) {
  constexpr int BOX_BYTES = JA_GROUPED_BOX_ROWS * PANEL_ROW_BYTES;
  cursor<STAGES> at;
  for (posted_tiles posted; posted.next();) {
    const grouped_tile tile = posted.tile;
    const int boxes = ceil_div(tile.rows, JA_GROUPED_BOX_ROWS);
    const int bytes = sizeof shared.stages[0].a + boxes * BOX_BYTES;
    NO_UNROLL for (int k = 0; k < p.k_steps * JA_GEMM_TILE_K; k += JA_GEMM_TILE_K) {
      fill(shared.barriers, at, bytes, [&](int index, mbarrier &landed) {
        gemm_stage &stage = shared.stages[index];
        UNROLL for (int i = 0; i < A_PANELS; ++i) {
          const int line = tile.corner.y + i * JA_PANEL;
          const int2 box = box_at<TRANSPOSED>(line, k);
          if (GATED) {
            load_gated_box(shared_address(&stage.a[i]), p.b, landed, k, line, tile.group);
          } else {
            load_box(shared_address(&stage.a[i]), p.b, landed, int4{box.x, box.y, tile.group, 0});
          }
        }
        NO_UNROLL for (int i = cluster_rank(); i < boxes; i += JA_GEMM_CLUSTER) {
          multicast_box(shared_address(stage.b) + i * BOX_BYTES, p.a, landed,
                        int2{k, tile.first + i * JA_GROUPED_BOX_ROWS}, EVERY_BLOCK);
        }
      });
    }
  }
}

// For the two idle warps of every block, of which this is `own`.
DEVICE void clear_rest(const ja_grouped_params &p, int own) {
  const int end = walk_groups(p.groups, [](int, int, int) {});
  NO_UNROLL for (int64_t row = end + 2 * blockIdx.x + own; row < p.groups.m; row += 2 * gridDim.x) {
    for (const ja_grouped_output &to : p.outputs) {
      uint16_t *elements = static_cast<uint16_t *>(to.data) + row * to.stride;
      for (int i = 8 * lane_index(); i < to.width; i += 8 * WARP) {
        *reinterpret_cast<uint4 *>(elements + i) = {};
      }
    }
  }
}

// Writes a warp's 8 features of 64 rows, from every STRIDE-th register, as 16-byte piece number
// `piece` of each row of a panel.
template <int STRIDE>
DEVICE void write_transposed(uint32_t panel, int piece, const uint32_t *registers) {
  const uint32_t address = panel + lane_index() * PANEL_ROW_BYTES + (piece ^ lane_index() % 8) * 16;
  UNROLL for (int half = 0; half < 2; ++half, registers += 4 * STRIDE) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     address + half * WARP * PANEL_ROW_BYTES),
                 "r"(registers[0]), "r"(registers[STRIDE]), "r"(registers[2 * STRIDE]),
                 "r"(registers[3 * STRIDE])
                 : "memory");
  }
}

DEVICE void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(CONSUMERS) : "memory"); }

template <ja_dtype TYPE, bool TRANSPOSED, bool GATED>
struct grouped_work : posted_tiles {
  const ja_grouped_params &p;
  int warp;
  int first = 0, end = 0, line = 0;  // of the finished tile
  uint32_t biases = 0;               // of this thread's two rows of the weights
  int buffer = 0;

  METHOD int steps() const { return p.k_steps; }

  METHOD void start(float (&sums)[ACCUMULATORS], uint32_t a, uint32_t b, bool add) const {
    with_width(width_of(tile.rows), [&](auto width) INLINED {
      start_narrow_product<TYPE, width.value, TRANSPOSED>(sums, a, b, add);
    });
  }

  METHOD void finish() {
    first = tile.first, end = tile.first + tile.rows, line = tile.corner.y;
    if (!p.bias) return;
    const int upper = (line + warp * JA_STORE_ROWS) / (GATED ? 2 : 1) + fragment_row();
    const int lower = upper + (GATED ? p.n / 2 : 8);
    const uint16_t *bias = p.bias + tile.group * p.bias_stride;
    biases = bias[min(upper, p.n - 1)] | uint32_t{bias[min(lower, p.n - 1)]} << 16;
  }

  METHOD void round(rounded_tile &rounded, const float (&sums)[ACCUMULATORS]) const {
    if (!p.bias) return pack_all<TYPE>(rounded, sums);
    const float2 both = unpack<TYPE>(biases);
    UNROLL for (int i = 0; i < ACCUMULATORS; i += 2) {
      const float bias = row_of(i) ? both.y : both.x;
      rounded[i / 2] = pack<TYPE>(sums[i] + bias, sums[i + 1] + bias);
    }
  }

  // All eight warps fill whole panels of 64 rows, and the first few then send one each.
  METHOD void store(const uint32_t *registers, int part) {
    const int row = first + part * JA_PANEL;
    if (row >= end) return;
    const uint32_t staging = shared_address(shared_memory<grouped_shared>().staging);
    if constexpr (GATED) {
      store_gated(registers, row, staging);
    } else {
      store_plain(registers, row, staging + (buffer ^= A_PANELS * sizeof(square)));
    }
    __syncwarp();
  }

  METHOD void store_plain(const uint32_t *registers, int row, uint32_t staging) const {
    wait_stores_read<1>();
    sync_consumers();
    UNROLL for (int h = 0; h < 2; ++h) {
      write_transposed<2>(staging + warp / 4 * sizeof(square), warp % 4 * 2 + h, registers + h);
    }
    fence_shared_for_async();
    sync_consumers();
    if (warp < A_PANELS && elect_one()) {
      store_box(p.outputs[JA_OUT].ragged, staging + warp * sizeof(square),
                ragged_at(line + warp * JA_PANEL, row, end));
    }
  }

  template <ja_gating GATING>
  DEVICE void gate(uint32_t (&gated)[STRIP_REGISTERS / 2], const uint32_t *registers) {
    UNROLL for (int i = 0; i < STRIP_REGISTERS / 2; ++i) {
      const float2 g = unpack<TYPE>(registers[2 * i]), u = unpack<TYPE>(registers[2 * i + 1]);
      gated[i] = pack<TYPE>(ja_gate(GATING, g.x, u.x), ja_gate(GATING, g.y, u.y));
    }
  }

  // Each output has a panel.
  METHOD void store_gated(const uint32_t *registers, int row, uint32_t staging) const {
    uint32_t gated[STRIP_REGISTERS / 2];
    if (p.gating == JA_GATING_SILU) {
      gate<JA_GATING_SILU>(gated, registers);
    } else if (p.gating == JA_GATING_GELU) {
      gate<JA_GATING_GELU>(gated, registers);
    } else {
      gate<JA_GATING_SWIGLU_OAI>(gated, registers);
    }
    wait_stores_read<0>();
    sync_consumers();
    UNROLL for (int h = 0; h < 2; ++h) {
      if (p.outputs[h].data) write_transposed<2>(staging + h * sizeof(square), warp, registers + h);
    }
    write_transposed<1>(staging + JA_OUT * sizeof(square), warp, gated);
    fence_shared_for_async();
    sync_consumers();
    if (warp < JA_GROUPED_OUTPUTS && p.outputs[warp].data && elect_one()) {
      store_box(p.outputs[warp].ragged, staging + warp * sizeof(square),
                ragged_at(line / 2, row, end));
    }
  }
};

template <ja_dtype TYPE, bool TRANSPOSED, bool GATED>
DEVICE void grouped_gemm(const ja_grouped_params &p) {
  const auto load = [&](grouped_shared &shared, int loader) {
    if (loader == 0) load_tiles<TRANSPOSED, GATED>(p, shared);
    if (loader == 1) schedule(p, shared);
    if (loader >= 2) clear_rest(p, loader - 2);
  };
  run_grouped(load, [&](int warp) { return grouped_work<TYPE, TRANSPOSED, GATED>{{}, p, warp}; });
}

#define DEFINE(name, ...) \
  GEMM_KERNEL name(const __grid_constant__ ja_grouped_params p) { grouped_gemm<__VA_ARGS__>(p); }
JA_GROUPED_VARIANTS(DEFINE)
