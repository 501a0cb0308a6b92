// The 16-bit GEMM with SwiGLU, or its gradient, at the end of each tile.
//
// Both work on the rounded tile while the next one multiplies. A warp gates one square of 16 x 16
// behind a step, which takes an eighth of the time that the step gives the special function unit.
#include "common/gating.h"
#include "hopper/columns.cuh"
#include "hopper/gemm_pieces.cuh"
#include "hopper/gemm_swiglu_params.h"

// ---- Forward ----
//
// Each block of the cluster loads 64 gates' weights and then those of their ups, so a tile is two
// such halves, and each gate lies in the same thread as its up.

constexpr int HALVES = JA_GEMM_CLUSTER;
static_assert(B_PANELS == 2 * HALVES && STAGING_STRIPS == 2);

template <bool TRANSPOSED>
DEVICE void load_gates_and_ups(const ja_swiglu_params &p, gemm_shared &shared) {
  cursor<STAGES> at;
  bool backwards = false;
  for (int tile = first_tile(); tile < p.gemm.rows * p.gemm.columns;
       tile += tile_stride(), backwards ^= true) {
    const int2 corner = tile_corner(p.gemm, tile);
    const int half = cluster_rank(), n = corner.x / 2 + half * JA_PANEL;
    for (int step = 0; step < p.gemm.k_steps; ++step) {
      const int k = depth_at(step, p.gemm.k_steps, backwards);
      fill(shared.barriers, at, sizeof shared.stages[0], [&](int index, mbarrier &landed) {
        gemm_stage &stage = shared.stages[index];
        UNROLL for (int i = 0; i < A_PANELS; ++i) {
          load_box(shared_address(&stage.a[i]), p.gemm.a, landed, int2{k, corner.y + i * JA_PANEL});
        }
        const int2 box = box_at<TRANSPOSED>(n, k);
        multicast_box(shared_address(&stage.b[2 * half]), p.gemm.b, landed, box, EVERY_BLOCK);
        multicast_box(shared_address(&stage.b[2 * half + 1]), p.w_up, landed, box, EVERY_BLOCK);
      });
    }
  }
}

template <ja_dtype TYPE, bool TRANSPOSED>
struct forward_work : half_arithmetic<TYPE, false, TRANSPOSED>, dense_tiles {
  // A half takes a step for its gates, one for its ups, and one for each square of hidden.
  static constexpr int HALF_PIECES = 2 + SQUARES, PIECES = HALVES * HALF_PIECES;

  const ja_swiglu_params &own;

  METHOD void behind(rounded_tile &finished, int step) const {
    if (step >= PIECES) return;
    UNROLL for (int piece = 0; piece < PIECES; ++piece) {
      if (piece == step) send(finished, piece / HALF_PIECES, piece % HALF_PIECES);
    }
  }

  // The two staging strips take turns, whether a half sends three strips or one.
  METHOD void send(const rounded_tile &finished, int half, int piece) const {
    const uint32_t *gates = &finished[2 * half * STRIP_REGISTERS], *ups = gates + STRIP_REGISTERS;
    const passing_box<int2> at = {{finished_at.x / 2 + half * JA_PANEL, finished_at.y},
                                  own.streams};
    const uint32_t staging = staging_of(warp, half);
    if (piece < 2) {
      if (!own.has_gate_and_up) return;
      if (piece == 0) store_strip<STAGING_STRIPS>(own.gate, at, gates, staging);
      if (piece == 1) store_strip<STAGING_STRIPS>(own.up, at, ups, staging_of(warp, 1 - half));
      return;
    }
    const int square = piece - 2;
    square_registers hidden;
    UNROLL for (int i = 0; i < SQUARE_REGISTERS; ++i) {
      const float2 g = unpack<TYPE>(gates[square * SQUARE_REGISTERS + i]);
      const float2 u = unpack<TYPE>(ups[square * SQUARE_REGISTERS + i]);
      hidden[i] = pack<TYPE>(ja_gate(JA_GATING_SILU, g.x, u.x), ja_gate(JA_GATING_SILU, g.y, u.y));
    }
    if (square == 0) claim_strip<STAGING_STRIPS>();
    write_square(staging, square, hidden);
    if (square == SQUARES - 1) send_strips([&] { store_box(p.out, staging, at); });
  }
};

template <ja_dtype TYPE, bool TRANSPOSED>
DEVICE void forward(const ja_swiglu_params &p) {
  typedef forward_work<TYPE, TRANSPOSED> work;
  gemm_shared &shared = shared_memory<gemm_shared>();
  const auto load = [&](int loader) {
    if (loader == 0) load_gates_and_ups<TRANSPOSED>(p, shared);
  };
  run_roles(shared.barriers, 1, load, [&](int warp) INLINED {
    multiply_and_send(shared, work{{}, {p.gemm, warp}, p});
  });
}

// ---- Backward ----
//
// The tile is hidden's gradient. For each of its panels, a warp fetches its rows of gate and up
// into its two staging strips, turns them into their gradients in place, and sends those off.
//
// Each panel moves to the first one's registers for its turn, so that one copy of the code serves
// all four. There, a square of hidden takes the place of its gradient.

struct backward_shared : gemm_shared {
  mbarrier fetched[CONSUMER_WARPS];  // completes once for each panel
};

template <ja_dtype TYPE, bool TRANSPOSED>
struct backward_work : half_arithmetic<TYPE, false, TRANSPOSED>, dense_tiles {
  // What happens in each of a panel's pieces. In those after FETCH, its loads are under way.
  enum { FETCH, FIRST_SQUARE = 3, SEND_HIDDEN = FIRST_SQUARE + SQUARES, PANEL_PIECES };
  static constexpr int PIECES = B_PANELS * PANEL_PIECES;
  static_assert(B_PANELS % 2 == 0, "a panel's number gives its barrier's parity");

  const ja_swiglu_backward_params &own;

  METHOD mbarrier &fetched() const { return shared_memory<backward_shared>().fetched[warp]; }

  METHOD void behind(rounded_tile &finished, int step) const {
    // A deep product takes a piece every other step, which gives each copy twice the time.
    const int slow = steps() >= 2 * PIECES, index = step >> slow;
    if (step & slow || index >= PIECES) return;
    const int panel = index / PANEL_PIECES, piece = index % PANEL_PIECES;
    const passing_box<int2> box = {{finished_at.x + panel * JA_PANEL, finished_at.y}, own.streams};
    const uint32_t gates = staging_of(warp, 0), ups = staging_of(warp, 1);

    if (piece == FETCH) {
      wait_stores_read<0>();
      if (elect_one()) {
        barrier_expect(fetched(), 2 * sizeof(strip));
        load_box(gates, own.gate, fetched(), box.at);
        load_box(ups, own.up, fetched(), box.at);
      }
      __syncwarp();
      UNROLL for (int i = STRIP_REGISTERS; i < B_PANELS * STRIP_REGISTERS; ++i) {
        if (i / STRIP_REGISTERS == panel) finished[i % STRIP_REGISTERS] = finished[i];
      }
    } else if (piece == SEND_HIDDEN) {
      if (own.has_hidden) store_strip<STAGING_STRIPS>(p.out, box, finished, gates);
    } else if (piece >= FIRST_SQUARE) {
      if (piece == FIRST_SQUARE) barrier_wait(fetched(), panel % 2);
      UNROLL for (int square = 0; square < SQUARES; ++square) {
        if (piece != FIRST_SQUARE + square) continue;
        differentiate(&finished[square * SQUARE_REGISTERS], gates, ups, square);
      }
      if (piece < SEND_HIDDEN - 1) return;
      send_strips([&] {
        store_box(own.dgate, gates, box);
        store_box(own.dup, ups, box);
      });
    }
  }

  DEVICE void differentiate(uint32_t *hidden, uint32_t gates, uint32_t ups, int square) {
    square_registers gate, up;
    read_square(gate, gates, square);
    read_square(up, ups, square);
    UNROLL for (int i = 0; i < SQUARE_REGISTERS; ++i) {
      const float2 g = unpack<TYPE>(gate[i]), u = unpack<TYPE>(up[i]), d = unpack<TYPE>(hidden[i]);
      const ja_gated x = ja_gate_with_slopes(JA_GATING_SILU, g.x, u.x);
      const ja_gated y = ja_gate_with_slopes(JA_GATING_SILU, g.y, u.y);
      gate[i] = pack<TYPE>(d.x * x.by_gate, d.y * y.by_gate);
      up[i] = pack<TYPE>(d.x * x.by_up, d.y * y.by_up);
      hidden[i] = pack<TYPE>(x.value, y.value);
    }
    write_square(gates, square, gate);
    write_square(ups, square, up);
  }
};

template <ja_dtype TYPE, bool TRANSPOSED>
DEVICE void backward(const ja_swiglu_backward_params &p) {
  typedef backward_work<TYPE, TRANSPOSED> work;
  backward_shared &shared = shared_memory<backward_shared>();
  if (threadIdx.x == 0) {
    for (mbarrier &fetched : shared.fetched) barrier_init(fetched, 1);
  }
  const auto load = [&](int loader) {
    if (loader == 0) produce<TRANSPOSED, true>(p.gemm, shared);
  };
  run_roles<24>(shared.barriers, 1, load, [&](int warp) INLINED {
    multiply_and_send(shared, work{{}, {p.gemm, warp}, p});
  });
}

#define DEFINE(forward_name, backward_name, ...)                                   \
  GEMM_KERNEL forward_name(const __grid_constant__ ja_swiglu_params p) {           \
    forward<__VA_ARGS__>(p);                                                       \
  }                                                                                \
  GEMM_KERNEL backward_name(const __grid_constant__ ja_swiglu_backward_params p) { \
    backward<__VA_ARGS__>(p);                                                      \
  }
JA_SWIGLU_VARIANTS(DEFINE)
