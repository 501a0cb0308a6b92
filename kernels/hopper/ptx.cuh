// Thin wrappers of Hopper's barriers and asynchronous copies. Shared memory is addressed by 32-bit
// offsets throughout, which is what these instructions take.
#pragma once

#include "hopper/params.h"

#define DEVICE static __device__ __forceinline__
#define METHOD __device__ __forceinline__
#define INLINED __attribute__((always_inline))  // on a lambda too large to be inlined unasked
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

constexpr int WARP = 32, WARPGROUP = 128, CONSUMER_WARPS = 8, CONSUMERS = CONSUMER_WARPS * WARP;
constexpr uint32_t ALL_LANES = 0xffffffff;

DEVICE int lane_index() { return threadIdx.x % WARP; }

// The shuffle tells the compiler that the value is uniform, so what follows from it can live in
// uniform registers.
DEVICE int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0); }

// True in one lane of a converged warp, always the same one.
DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

DEVICE uint32_t shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// The block's dynamic shared memory as a struct. Swizzled panels need its 1024-byte alignment.
template <typename Layout>
DEVICE Layout &shared_memory() {
  static_assert(sizeof(Layout) <= JA_HOPPER_SHARED_BYTES);
  extern __shared__ __align__(1024) char memory[];
  return *reinterpret_cast<Layout *>(memory);
}

// A block starts with 168 registers a thread. The loading warpgroup hands most of its share to the
// two that multiply: 24 + 2 * 240 and 40 + 2 * 232 both make 3 * 168.
template <int COUNT>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// For all of a converged warp. It tells the compiler that the lanes hold the same value.
template <typename Value>
DEVICE Value uniform(Value value) {
  return __shfl_sync(ALL_LANES, value, 0);
}

// The halves of a sync that orders nothing but publish_barriers, and so waits for no store.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

// ---- mbarriers ----

typedef uint64_t mbarrier;

DEVICE void barrier_init(mbarrier &barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(arrivals));
}

// Goes between the last barrier_init and the block's or cluster's first sync.
DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void barrier_arrive(mbarrier &barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

// Arrives at the same barrier in the cluster's block `rank`.
DEVICE void barrier_arrive_remote(mbarrier &barrier, int rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(&barrier)),
      "r"(rank)
      : "memory");
}

// Arrives, and holds the phase open until copies have delivered that many bytes.
DEVICE void barrier_expect(mbarrier &barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
      "r"(bytes)
      : "memory");
}

// Waits for the end of the phase of that parity. A new barrier counts as having ended phase 1.
DEVICE void barrier_wait(mbarrier &barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "  @!done bra again; }" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
}

// The same for a long wait, through which polling would burn power.
DEVICE void barrier_doze(mbarrier &barrier, uint32_t parity) {
  constexpr int NANOSECONDS = 1000000;
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, %2;"
      "  @!done bra again; }" ::"r"(shared_address(&barrier)),
      "r"(parity), "n"(NANOSECONDS)
      : "memory");
}

// ---- Bulk copies (TMA) ----

// Makes this thread's ordinary stores to shared memory visible to wgmma and to bulk copies.
DEVICE void fence_shared_for_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Orders this thread's bulk copies of global memory against its ordinary accesses.
DEVICE void fence_global_for_async() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

DEVICE void load_box(uint32_t to, const ja_tensor_map &map, mbarrier &landed, int2 at) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4}], [%2];" ::"r"(to),
      "l"(&map), "r"(shared_address(&landed)), "r"(at.x), "r"(at.y)
      : "memory");
}

DEVICE void load_box(uint32_t to, const ja_tensor_map &map, mbarrier &landed, int4 at) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
      "l"(&map), "r"(shared_address(&landed)), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
      : "memory");
}

// The box lands at the same address, and signals the same barrier, in each block of the mask.
DEVICE void multicast_box(uint32_t to, const ja_tensor_map &map, mbarrier &landed, int2 at,
                          uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to),
      "l"(&map), "r"(shared_address(&landed)), "r"(at.x), "r"(at.y), "h"(blocks)
      : "memory");
}

DEVICE void multicast_box(uint32_t to, const ja_tensor_map &map, mbarrier &landed, int4 at,
                          uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(to),
      "l"(&map), "r"(shared_address(&landed)), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
      "h"(blocks)
      : "memory");
}

DEVICE void load_bytes(uint32_t to, const void *from, int bytes, mbarrier &landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(shared_address(&landed))
      : "memory");
}

// Each store below is a group of its own, which only the issuing thread can wait for.

DEVICE void store_box(const ja_tensor_map &map, uint32_t from, int2 at) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(from), "r"(at.x), "r"(at.y)
      : "memory");
}

DEVICE void store_box(const ja_tensor_map &map, uint32_t from, int4 at) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(from), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
      : "memory");
}

// Coordinates, and whether L2 should give the box up first.
template <typename Coordinates>
struct passing_box {
  Coordinates at;
  bool streams;
};

DEVICE uint64_t cache_policy(bool streams) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return streams ? first : normal;
}

DEVICE void store_box(const ja_tensor_map &map, uint32_t from, passing_box<int2> box) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%2, %3}], [%1], %4; cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(from), "r"(box.at.x), "r"(box.at.y), "l"(cache_policy(box.streams))
      : "memory");
}

DEVICE void store_box(const ja_tensor_map &map, uint32_t from, passing_box<int4> box) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%2, %3, %4, %5}], [%1], %6; cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(from), "r"(box.at.x), "r"(box.at.y), "r"(box.at.z), "r"(box.at.w),
      "l"(cache_policy(box.streams))
      : "memory");
}

DEVICE void store_bytes(void *to, uint32_t from, int bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

DEVICE void add_floats(float *to, uint32_t from, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

// Waits until all but the newest PENDING stores have read their shared memory.
template <int PENDING>
DEVICE void wait_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

DEVICE void wait_stores_written() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// ---- Global memory, and arithmetic ----

DEVICE uint32_t load_acquire(const uint32_t *flag) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

DEVICE void store_release(uint32_t *flag, uint32_t value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

DEVICE void add_vector(float4 *to, float4 value) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(value.x),
               "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}

DEVICE void prefetch_to_l1(const void *address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

DEVICE float fast_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
