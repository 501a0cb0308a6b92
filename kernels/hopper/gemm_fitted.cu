// The 16-bit GEMM for any shape: batches of out = alpha * a @ b.T + beta * c + bias, on tiles that
// the launch plan fits to the shape (gemm_cut.h).
//
// A warp works out the block's jobs and posts them to the others. Two more load a and b into a ring
// of stages by TMA, and one or two warpgroups multiply 64 rows each. A narrow step lasts no longer
// than a few dozen instructions of a lone warp, so all that can be is kept out of those three
// loops.
//
// A 16-bit tile leaves during the next one's first steps. An f32 one has no spare registers to wait
// in, and leaves at once. So do the parts of a split tile, which a second kernel adds in the order
// of K. No block waits for another cluster, and nothing needs zeroing.
#include "common/overlap.h"
#include "hopper/gemm_terms.cuh"
#include "hopper/gemm_whole.cuh"
#include "hopper/wgmma_narrow.cuh"

static_assert(JA_CUT_WIDTH_STEP == WIDTH_STEP);

typedef ja_fitted_params params;

enum { PLANNER = CONSUMER_WARPS, A_LOADER, B_LOADER };
constexpr int LOADERS = 2, POSTED_JOBS = 2;

// A block's share of a job. One with no steps is the last.
struct tile_job {
  ja_gemm_corner corner;
  int first_step, steps;
  int tile_column;    // its corner's, in tiles
  int repeated_rows;  // at its top, which are another tile's
  int part_row;       // its first in the parts, or negative if the tile is whole
};

struct fitted_shared {
  strip staging[CONSUMER_WARPS][STAGING_STRIPS];
  char stages[JA_FITTED_RING_BYTES];
  ring<JA_FITTED_MAX_STAGES> barriers;
  mailbox<tile_job, POSTED_JOBS> jobs;
};

// In a cluster, the compiler would read a special register for each use of the address.
DEVICE fitted_shared &shared_from_register() {
  const uint32_t address = uniform(shared_address(&shared_memory<fitted_shared>()));
  return *static_cast<fitted_shared *>(__cvta_shared_to_generic(address));
}

// A place in the ring, whose length the plan chooses.
struct place_in_ring {
  uint32_t stage = 0, parity = 0;

  METHOD void advance(const params &p) {
    if (++stage == p.stages) stage = 0, parity ^= 1;
  }
};

DEVICE int block_rank(const params &p) { return blockIdx.x & (ja_patch_tiles(&p.cut) - 1); }
DEVICE int multiplying_warps(const params &p) { return p.cut.height / JA_STORE_ROWS; }

// ---- Planning ----

DEVICE tile_job job_at(const params &p, int index) {
  if (index >= ja_count_jobs(&p.cut)) return {};
  const ja_gemm_job job = ja_job_at(&p.cut, index);
  ja_gemm_corner corner = ja_corner_of(&p.cut, job.patch, block_rank(p));
  // TMA is slower to fill a line with zeros than to load it, so a tile moves up into the matrix.
  const int last_row =
      max((p.result.m + JA_STORE_ROWS - 1) / JA_STORE_ROWS * JA_STORE_ROWS - p.cut.height, 0);
  const int repeated_rows = max(corner.row - last_row, 0);
  corner.row -= repeated_rows;
  return {corner,
          job.first_step,
          job.steps,
          corner.column / p.cut.width,
          repeated_rows,
          job.part < 0 ? -1 : (job.part * ja_patch_tiles(&p.cut) + block_rank(p)) * p.cut.height};
}

DEVICE void post_jobs(const params &p, fitted_shared &shared) {
  const int shift = p.cut.down / 2 + p.cut.across / 2;
  int index = blockIdx.x >> shift;
  tile_job job = job_at(p, index);
  cluster_wait();
  cursor<POSTED_JOBS> at;
  for (post(shared.jobs, at, job); job.steps > 0; post(shared.jobs, at, job)) {
    job = job_at(p, index += gridDim.x >> shift);
    barrier_doze(shared.jobs.barriers.empty[at.stage()], at.parity() ^ 1);
  }
}

DEVICE tile_job next_job(fitted_shared &shared, cursor<POSTED_JOBS> &at) {
  const tile_job job = receive(shared.jobs, at);
  return {{uniform(job.corner.product), uniform(job.corner.row), uniform(job.corner.column)},
          uniform(job.first_step),
          uniform(job.steps),
          uniform(job.tile_column),
          uniform(job.repeated_rows),
          uniform(job.part_row)};
}

// ---- Loading ----

// What a loader knows of its operand.
struct feed {
  const ja_tensor_map &map;
  ja_fitted_operand operand;
  int ja_gemm_corner::*first_line;
  int sharers, turn;  // the blocks that share it, and this one's place among them
  uint16_t blocks;    // their mask
};

DEVICE feed feed_of_a(const params &p) {
  const ja_cell place = ja_place_in_patch(&p.cut, block_rank(p));
  return {p.a_map,      p.a,          &ja_gemm_corner::row,
          p.cut.across, place.column, uint16_t(p.a.sharers << place.row)};
}

DEVICE feed feed_of_b(const params &p) {
  const ja_cell place = ja_place_in_patch(&p.cut, block_rank(p));
  return {p.b_map,    p.b,       &ja_gemm_corner::column,
          p.cut.down, place.row, uint16_t(p.b.sharers << p.cut.down * place.column)};
}

// An operand that runs along K is one box. A transposed one is a box for each panel.
template <bool TRANSPOSED, int MOST_PANELS, bool SHARED>
DEVICE void load_step(uint32_t to, const feed &from, mbarrier &landed, int line, int k,
                      int product) {
  barrier_expect(landed, from.operand.bytes);
  UNROLL for (int panel = 0; panel < (TRANSPOSED ? MOST_PANELS : 1);
              ++panel, to += sizeof(square)) {
    if (panel > 0 && panel * sizeof(square) >= from.operand.bytes) continue;
    const int2 corner = box_at<TRANSPOSED>(line + panel * JA_PANEL, k);
    const int4 box = {corner.x, corner.y, product, 0};
    SHARED ? multicast_box(to, from.map, landed, box, from.blocks)
           : load_box(to, from.map, landed, box);
  }
}

template <bool TRANSPOSED, int MOST_PANELS, bool SHARED>
DEVICE void load_jobs(const params &p, fitted_shared &shared, feed from) {
  const int lines = TRANSPOSED ? JA_PANEL : from.operand.bytes / PANEL_ROW_BYTES;
  const int skipped =
      from.turn * lines >> from.sharers / 2;  // the lines that others load before it
  const uint32_t first =
      shared_address(shared.stages) + from.operand.offset + skipped * PANEL_ROW_BYTES;
  cursor<POSTED_JOBS> posted;
  place_in_ring at;
  for (bool backwards = false;; backwards ^= true) {
    const tile_job job = next_job(shared, posted);
    if (job.steps == 0) break;
    const int line = job.corner.*from.first_line + (TRANSPOSED ? 0 : skipped);
    const int product = from.operand.batched ? job.corner.product : 0;
    int k = job.first_step * JA_GEMM_TILE_K + depth_at(0, job.steps, backwards) +
            (TRANSPOSED ? skipped : 0);
    const int stride = backwards ? -JA_GEMM_TILE_K : JA_GEMM_TILE_K;
    ja_wait_for_previous();
    NO_UNROLL for (int step = 0; step < job.steps; ++step, k += stride, at.advance(p)) {
      barrier_wait(shared.barriers.empty[at.stage], at.parity ^ 1);
      if (elect_one()) {
        load_step<TRANSPOSED, MOST_PANELS, SHARED>(first + at.stage * p.stage_bytes, from,
                                                   shared.barriers.full[at.stage], line, k,
                                                   product);
      }
      __syncwarp();
    }
  }
  // A block must outlive its partners' arrivals at its barriers.
  NO_UNROLL for (int i = 0; SHARED && i < p.stages; ++i, at.advance(p)) {
    barrier_wait(shared.barriers.empty[at.stage], at.parity ^ 1);
  }
}

template <bool TRANSPOSED, int MOST_PANELS>
DEVICE void load(const params &p, fitted_shared &shared, feed from) {
  if (from.sharers > 1) return load_jobs<TRANSPOSED, MOST_PANELS, true>(p, shared, from);
  load_jobs<TRANSPOSED, MOST_PANELS, false>(p, shared, from);
}

// ---- Storing ----

// Sends off 32 columns of f32 sums, which fill a strip. Otherwise as store_strip.
DEVICE void store_floats(const ja_tensor_map &map, int4 at, const float *sums, strip &staging) {
  claim_strip<STAGING_STRIPS>();
  UNROLL for (int i = 0; i < STRIP_REGISTERS; i += 2) {
    const int row = fragment_row() + 8 * row_of(i);
    const int element = 2 * (fragment_column() + column_of(i)) ^ fragment_row() * 8;  // swizzled
    reinterpret_cast<float2 &>(staging.elements[0][row][element]) = {sums[i], sums[i + 1]};
  }
  send_strips([&] { store_box(map, shared_address(&staging), at); });
}

// Those that a warp stores, whose rows begin on that one of the tile.
DEVICE int own_columns(const params &p, const tile_job &job, int own_row) {
  const bool is_own = own_row >= job.repeated_rows && job.corner.row + own_row < p.result.m;
  return is_own ? min(p.cut.width, p.result.n - job.corner.column) : 0;
}

// A warp's rows of the finished tile.
template <ja_dtype TYPE>
struct outlet {
  const params &p;
  strip (&staging)[STAGING_STRIPS];
  int buffer = 0;

  // Where they lie in their map, and how many of their columns have yet to leave. Unless they are
  // a part, the row and the product are also those in out.
  const ja_tensor_map *map = nullptr;
  int4 place = {};
  int first_column = 0, columns = 0;

  METHOD void aim(const tile_job &job, int own_row) {
    first_column = job.corner.column;
    const int3 corner = {first_column, job.corner.row + own_row, job.corner.product};
    columns = own_columns(p, job, own_row);
    if (job.part_row >= 0) {
      map = &p.parts;
      place = {0, job.part_row + own_row - job.repeated_rows, 0, 0};
    } else {
      const bool inner = columns == p.cut.width;
      map = inner ? &p.inner : &p.edge;
      place = {0, corner.y, inner ? job.tile_column : 0, corner.z};
    }
  }

  METHOD void round(rounded_tile &rounded, const float (&sums)[ACCUMULATORS], bool is_part) {
    const bool floats = is_part || p.result.out.type == JA_F32;
    const bool terms = !is_part && has_terms(p.result);
    if (!floats && !terms) return pack_all<TYPE>(rounded, sums);
    if (!is_part && accumulates(p.result)) return accumulate<TYPE>(rounded, sums, p.result);

    UNROLL for (int panel = 0; panel < B_PANELS; ++panel) {
      const int first = panel * JA_PANEL;
      float values[2 * STRIP_REGISTERS];
      UNROLL for (int i = 0; i < 2 * STRIP_REGISTERS; ++i) values[i] = sums[first / 2 + i];
      if (terms && first < columns) {
        apply_to_strip<TYPE>(values, p.result, {first_column + first, place.y, place.w},
                             columns - first);
      }
      UNROLL for (int column = 0; column < JA_PANEL; column += JA_PANEL / 2) {
        if (!floats || first + column >= columns) continue;
        store_floats(*map, place_at(2 * (first + column)), &values[column / 2], next_staging());
      }
      // Even if they have left, or the last tile's registers would stay live through all of this.
      UNROLL for (int i = 0; i < STRIP_REGISTERS; ++i) {
        rounded[panel * STRIP_REGISTERS + i] = pack<TYPE>(values[2 * i], values[2 * i + 1]);
      }
    }
    if (floats) columns = 0;
  }

  METHOD void store(const uint32_t *registers, int panel) {
    if (panel * JA_PANEL >= columns) return;
    store_strip<STAGING_STRIPS>(*map, passing_box<int4>{place_at(panel * JA_PANEL), p.streams},
                                registers, shared_address(&next_staging()));
  }

  METHOD int4 place_at(int element) const { return {element, place.y, place.z, place.w}; }

  METHOD strip &next_staging() {
    buffer = (buffer + 1) % STAGING_STRIPS;
    return staging[buffer];
  }
};

// ---- Multiplying ----

template <ja_dtype TYPE, bool A_TRANSPOSED, bool B_TRANSPOSED>
DEVICE void multiply_jobs(const params &p, fitted_shared &shared, int warp) {
  const uint32_t a = shared_address(shared.stages) + warp / 4 * sizeof(square);
  const uint32_t b = shared_address(shared.stages) + p.b.offset;
  const bool releases = (feed_of_a(p).blocks | feed_of_b(p).blocks) >> lane_index() & 1;
  const int own_row = warp * JA_STORE_ROWS;
  float sums[ACCUMULATORS] = {};
  rounded_tile finished;
  outlet<TYPE> out = {p, shared.staging[warp]};
  cursor<POSTED_JOBS> posted;
  place_in_ring at;
  uint32_t held = 0;  // the stage of the batch in flight

  // One batch stays in flight while the stage of the one before is released.
  const auto multiply = [&](int step, int end) INLINED {
    with_width(p.cut.width, [&](auto width) INLINED {
      NO_UNROLL do {
        const uint32_t offset = at.stage * p.stage_bytes;
        barrier_wait(shared.barriers.full[at.stage], at.parity);
        start_narrow_product<TYPE, width.value, A_TRANSPOSED, B_TRANSPOSED>(sums, a + offset,
                                                                            b + offset, step > 0);
        mma_wait<1>();
        if (releases && step > 0) barrier_arrive_remote(shared.barriers.empty[held], lane_index());
        held = at.stage;
        at.advance(p);
      }
      while (++step < end)
        ;
    });
  };

  // The last job multiplies nothing, and only sends the finished tile off.
  for (;;) {
    const tile_job job = next_job(shared, posted);
    const bool is_whole = job.steps > 0 && job.part_row < 0;
    const bool fetches = is_whole && accumulates(p.result);
    const int3 corner = {job.corner.column, job.corner.row + own_row, job.corner.product};
    if (is_whole && !fetches && has_terms(p.result)) {
      prefetch_terms(p.result, corner, own_columns(p, job, own_row));
    }
    NO_UNROLL for (int step = 0;; ++step) {
      const bool stores = step * JA_PANEL < out.columns;
      if (!stores && fetches) fetch_c(finished, p.result, corner, own_columns(p, job, own_row));
      if (step < job.steps) multiply(step, stores ? step + 1 : job.steps);
      if (!stores) break;
      UNROLL for (int panel = 0; panel < B_PANELS; ++panel) {
        if (panel == step) out.store(&finished[panel * STRIP_REGISTERS], panel);
      }
    }
    if (job.steps > 0) out.aim(job, own_row);
    if (fetches) {
      wait_stores_read<0>();
      arrange_c(finished, out.staging[0]);
    }
    mma_wait<0>();
    pin(sums);
    if (job.steps == 0) break;
    if (releases) barrier_arrive_remote(shared.barriers.empty[held], lane_index());
    out.round(finished, sums, job.part_row >= 0);
  }
  wait_stores_read<0>();
}

// The lanes of one warp do it side by side.
DEVICE void set_up_barriers(const params &p, fitted_shared &shared) {
  const int lane = lane_index();
  if (lane < JA_FITTED_MAX_STAGES) {
    barrier_init(shared.barriers.full[lane], LOADERS);
    barrier_init(shared.barriers.empty[lane],
                 (p.cut.down + p.cut.across - 1) * multiplying_warps(p));
  }
  if (lane < POSTED_JOBS) {
    barrier_init(shared.jobs.barriers.full[lane], 1);
    barrier_init(shared.jobs.barriers.empty[lane], (multiplying_warps(p) + LOADERS) * WARP);
  }
  publish_barriers();
}

template <ja_dtype TYPE, bool A_TRANSPOSED, bool B_TRANSPOSED>
DEVICE void gemm(const params &p) {
  fitted_shared &shared = shared_from_register();
  const int warp = warp_index();
  ja_let_next_start();
  if (warp == 0) set_up_barriers(p, shared);
  if (warp == A_LOADER) prefetch_map(p.a_map);
  if (warp == B_LOADER) prefetch_map(p.b_map);
  cluster_arrive();

  if (warp >= CONSUMER_WARPS) {
    shrink_registers<24>();
    if (warp == PLANNER) {
      post_jobs(p, shared);
    } else {
      cluster_wait();
      if (warp == A_LOADER) load<A_TRANSPOSED, A_PANELS>(p, shared, feed_of_a(p));
      if (warp == B_LOADER) load<B_TRANSPOSED, B_PANELS>(p, shared, feed_of_b(p));
    }
    ja_wait_for_previous();
  } else {
    grow_registers<240>();
    cluster_wait();
    if (warp == 1 && p.cut.whole > 0 && p.result.n >= p.cut.width) prefetch_map(p.inner);
    if (warp == 2 && p.cut.whole > 0 && p.result.n % p.cut.width) prefetch_map(p.edge);
    if (warp == 3 && p.cut.split > 0) prefetch_map(p.parts);
    ja_wait_for_previous();
    if (warp < multiplying_warps(p))
      multiply_jobs<TYPE, A_TRANSPOSED, B_TRANSPOSED>(p, shared, warp);
  }
}

#define DEFINE(name, ...)                                                  \
  extern "C" __global__ __launch_bounds__(JA_HOPPER_THREADS, 1) void name( \
      const __grid_constant__ params p) {                                  \
    gemm<__VA_ARGS__>(p);                                                  \
  }
JA_FITTED_VARIANTS(DEFINE)
