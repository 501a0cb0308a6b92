// out = a @ b.T for up to 64 tokens, at the speed of reading the weights.
//
// A block takes up to 256 rows of weights. One warp feeds a deep ring of stages by TMA, and each
// warpgroup multiplies the tokens by 64 of the rows. A product is always 64 x 64: past the last
// token or row it reads whatever follows in shared memory, into sums that are never stored.
//
// Where the weights have too few rows to give each SM a whole product, the blocks of a cluster
// split K. Each sends its sums to the shared memory of the block that stores them, which adds them
// in the order of K. A block waits for all that it is sent, so none is sent to after it has ended.
#include "common/overlap.h"
#include "hopper/cluster.cuh"
#include "hopper/fragment.cuh"
#include "hopper/gemm_skinny_params.h"
#include "hopper/pipeline.cuh"
#include "hopper/prefetch.cuh"

typedef ja_hopper_skinny_params params;

constexpr int SUMS = JA_PANEL / 2, QUADS = SUMS / 4, QUAD_GAP = 16,
              SQUARE_BYTES = JA_PANEL * PANEL_ROW_BYTES;
constexpr int SLABS = JA_HOPPER_SKINNY_SLABS, STEP_K = SLABS * JA_PANEL;
constexpr int MAX_THREADS = JA_HOPPER_SKINNY_MAX_ROWS / JA_PANEL * WARPGROUP + WARP;

struct barriers : ring<JA_HOPPER_SKINNY_MAX_STAGES> {
  mbarrier inbox;  // completes when all the cluster's sums for this block have landed
};
static_assert(sizeof(barriers) <= JA_HOPPER_SKINNY_BARRIER_BYTES);

// This block's rows of weights, and its steps of K.
struct share {
  int top, rows, rank, first, end;
};

// Calls visit(step, stage, parity, address) for each of the block's steps. Unlike pipeline.cuh's
// rings, this one has a length that the plan chooses.
template <typename Visit>
DEVICE void each_step(const params &p, share own, Visit visit) {
  const uint32_t start =
      shared_address(&shared_memory<barriers>()) + JA_HOPPER_SKINNY_BARRIER_BYTES;
  uint32_t stage = 0, parity = 0;
  NO_UNROLL for (int step = own.first; step < own.end; ++step) {
    visit(step, stage, parity, start + stage * SLABS * p.slab_bytes);
    if (++stage == p.stages) stage = 0, parity ^= 1;
  }
}

// Weights are read once, so as a rule L2 gives them up first, and keeps the tokens.
DEVICE void load_weights(uint32_t to, const params &p, mbarrier &landed, int2 at) {
  if (p.evicts_output) return load_box(to, p.b, landed, at);
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      "  cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      "  [%0], [%1, {%3, %4}], [%2], policy; }" ::"r"(to),
      "l"(&p.b), "r"(shared_address(&landed)), "r"(at.x), "r"(at.y)
      : "memory");
}

// TMA cannot start until it has fetched its map, nor until the kernel before has ended. So the idle
// warps ask L2 for the first slabs, which is safe even if that kernel still writes them.
template <bool TRANSPOSED>
DEVICE void prefetch_first_weights(const params &p, share own) {
  const int slabs = p.prefetched_slabs;
  NO_UNROLL for (int line = threadIdx.x; line < slabs * p.rows; line += blockDim.x - WARP) {
    const int row = TRANSPOSED ? line / slabs / JA_PANEL * JA_PANEL : line / slabs;
    const int k =
        own.first * STEP_K + (TRANSPOSED ? line % (slabs * JA_PANEL) : line % slabs * JA_PANEL);
    const int64_t index =
        TRANSPOSED ? k * p.b_stride + own.top + row : (own.top + row) * p.b_stride + k;
    if (row < own.rows && k < p.k) prefetch_to_l2(p.b_data + index);
  }
}

template <bool TRANSPOSED>
DEVICE void produce(const params &p, share own) {
  barriers &shared = shared_memory<barriers>();
  each_step(p, own, [&](int step, uint32_t stage, uint32_t parity, uint32_t address) {
    barrier_wait(shared.empty[stage], parity ^ 1);
    mbarrier &landed = shared.full[stage];
    barrier_expect(landed, SLABS * (p.m + p.rows) * PANEL_ROW_BYTES);
    UNROLL for (int slab = 0; slab < SLABS; ++slab, address += p.slab_bytes) {
      const int k = (step * SLABS + slab) * JA_PANEL;
      if constexpr (TRANSPOSED) {
        NO_UNROLL for (int row = 0; row < p.rows; row += JA_PANEL) {
          load_weights(address + row * PANEL_ROW_BYTES, p, landed, int2{own.top + row, k});
        }
      } else {
        load_weights(address, p, landed, int2{k, own.top});
      }
      load_box(address + p.rows * PANEL_ROW_BYTES, p.a, landed, int2{k, 0});
    }
  });
}

template <ja_dtype TYPE, bool TRANSPOSED>
DEVICE void consume(float (&sums)[SUMS], const params &p, share own, int warp) {
  barriers &shared = shared_memory<barriers>();
  const uint32_t tokens = p.rows * PANEL_ROW_BYTES, weights = warp / 4 * SQUARE_BYTES;
  each_step(p, own, [&](int, uint32_t stage, uint32_t parity, uint32_t address) {
    barrier_wait(shared.full[stage], parity);
    UNROLL for (int slab = 0; slab < SLABS; ++slab, address += p.slab_bytes) {
      start_product<TYPE, JA_PANEL, JA_PANEL, false, JA_PANEL, TRANSPOSED>(sums, address + tokens,
                                                                           address + weights, true);
    }
    mma_wait<0>();
    pin(sums);
    if (lane_index() == 0) barrier_arrive(shared.empty[stage]);
  });
}

// ---- The sums leave as quads: four neighbouring outputs of one token ----

// A thread's quad q lies 8 (q / 4) tokens and 16 (q % 4) rows of weights after its first.
struct outlet {
  int tokens_left, rows_left;
  int64_t first;  // its index in the output

  __device__ bool holds(int quad) const {
    return quad / 4 * 8 < tokens_left && quad % 4 * QUAD_GAP < rows_left;
  }
};

DEVICE outlet outlet_of(const params &p, share own) {
  const int lane = lane_index(), token = threadIdx.x % WARPGROUP / WARP * 16 + fragment_row();
  const int row = threadIdx.x / WARPGROUP * JA_PANEL + lane % 2 * 8 + lane % 4 / 2 * 4;
  return {p.m - token, own.rows - row, token * p.out_stride + own.top + row};
}

// Neighbouring lanes trade pairs, so that the four of a token fill a whole sector.
DEVICE float4 gather_quad(const float (&sums)[SUMS], int quad) {
  const float *left = &sums[quad % 4 * 8 + quad / 4 * 2], *right = left + 4;
  const bool odd = lane_index() % 2;
  const float x = __shfl_xor_sync(ALL_LANES, odd ? left[0] : right[0], 1);
  const float y = __shfl_xor_sync(ALL_LANES, odd ? left[1] : right[1], 1);
  return odd ? float4{x, y, right[0], right[1]} : float4{left[0], left[1], x, y};
}

template <typename Vector>
DEVICE void store_vector(const params &p, void *to, Vector values) {
  if (p.evicts_output) return __stcs(static_cast<Vector *>(to), values);
  __stwb(static_cast<Vector *>(to), values);
}

template <ja_dtype TYPE>
DEVICE void store_quad(const params &p, outlet out, int quad, float4 values) {
  const int64_t index = out.first + quad / 4 * 8 * p.out_stride + quad % 4 * QUAD_GAP;
  if (p.out_type == JA_F32) {
    store_vector(p, static_cast<float *>(p.out) + index, values);
  } else {
    store_vector(p, static_cast<uint16_t *>(p.out) + index,
                 uint2{pack<TYPE>(values.x, values.y), pack<TYPE>(values.z, values.w)});
  }
}

// Block r of a cluster gets each thread's quads r, r + SPLITS and so on, from every block.
template <int SPLITS>
DEVICE int inbox_bytes(const params &p, share own) {
  int quads = 0;
  NO_UNROLL for (int row = own.rank * QUAD_GAP; row < own.rows; row += SPLITS * QUAD_GAP) {
    quads += (min(QUAD_GAP, own.rows - row) + 3) / 4;
  }
  return SPLITS * p.m * quads * sizeof(float4);
}

// The inbox is float4 [warpgroups, QUADS / SPLITS, senders, the lanes of the warps that have
// tokens].
template <ja_dtype TYPE, int SPLITS>
DEVICE void add_and_store(const params &p, outlet out, int rank, const float (&sums)[SUMS]) {
  barriers &shared = shared_memory<barriers>();
  const int lanes = (p.m + 15) / 16 * WARP;
  float4 *inbox = reinterpret_cast<float4 *>(reinterpret_cast<char *>(&shared) + p.inbox) +
                  threadIdx.x / WARPGROUP * QUADS * lanes + threadIdx.x % WARPGROUP;
  UNROLL for (int quad = 0; quad < QUADS; ++quad) {
    const float4 values = gather_quad(sums, quad);
    float4 *place = &inbox[(quad / SPLITS * SPLITS + rank) * lanes];
    if (out.holds(quad)) send(place, shared.inbox, quad % SPLITS, values);
  }
  barrier_wait(shared.inbox, 0);
  NO_UNROLL for (int quad = rank; quad < QUADS; quad += SPLITS, inbox += SPLITS * lanes) {
    if (!out.holds(quad)) continue;
    float4 total = inbox[0];
    UNROLL for (int sender = 1; sender < SPLITS; ++sender) {
      const float4 part = inbox[sender * lanes];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    store_quad<TYPE>(p, out, quad, total);
  }
}

template <ja_dtype TYPE, bool TRANSPOSED, int SPLITS>
DEVICE void gemm(const params &p) {
  const int rank = blockIdx.x % SPLITS, top = blockIdx.x / SPLITS * p.rows;
  const int steps = (p.k + STEP_K - 1) / STEP_K;
  const share own = {top, min(p.rows, p.n - top), rank, steps * rank / SPLITS,
                     steps * (rank + 1) / SPLITS};
  const int warp = warp_index(), consumers = blockDim.x / WARP - 1;
  barriers &shared = shared_memory<barriers>();
  ja_let_next_start();
  if (warp == consumers && elect_one()) {
    prefetch_map(p.b);
    prefetch_map(p.a);
    NO_UNROLL for (int stage = 0; stage < p.stages; ++stage) {
      barrier_init(shared.full[stage], 1);
      barrier_init(shared.empty[stage], consumers);
    }
    barrier_init(shared.inbox, 1);
    publish_barriers();
  }
  if (warp < consumers) prefetch_first_weights<TRANSPOSED>(p, own);
  __syncthreads();
  ja_wait_for_previous();
  if (SPLITS > 1) cluster_arrive();
  if (warp == consumers) {
    if (elect_one()) produce<TRANSPOSED>(p, own);
    return;
  }
  if (SPLITS > 1) {
    if (threadIdx.x == 0) barrier_expect(shared.inbox, inbox_bytes<SPLITS>(p, own));
    __syncwarp();
    cluster_wait();  // every inbox is now ready
  }

  const outlet out = outlet_of(p, own);
  float sums[SUMS] = {};
  consume<TYPE, TRANSPOSED>(sums, p, own, warp);
  if (warp % 4 * 16 >= p.m) return;
  if constexpr (SPLITS > 1) {
    add_and_store<TYPE, SPLITS>(p, out, rank, sums);
  } else {
    UNROLL for (int quad = 0; quad < QUADS; ++quad) {
      const float4 values = gather_quad(sums, quad);
      if (out.holds(quad)) store_quad<TYPE>(p, out, quad, values);
    }
  }
}

// A cluster of one block is launched as no cluster.
#define CLUSTER_1
#define CLUSTER_2 __cluster_dims__(2, 1, 1)
#define DEFINE(name, type, transposed, splits)                                        \
  extern "C" __global__ CLUSTER_##splits __launch_bounds__(MAX_THREADS, 1) void name( \
      const __grid_constant__ params p) {                                             \
    gemm<type, transposed, splits>(p);                                                \
  }
JA_HOPPER_SKINNY_VARIANTS(DEFINE)
