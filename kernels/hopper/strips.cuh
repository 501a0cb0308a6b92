// A block's walk down its strip of the rows that strips_params.h describes.
//
// Bulk copies bring the strips of the next rows to a ring of stages, so memory stays busy while a
// row is summed. Each block sends what it measured to all the cluster's blocks, and every warp
// merges those messages in the same order.
//
// The arithmetic is the portable family's. It is given a view of the call with one row, which is
// the strip, whose inputs and weights lie in shared memory.
#pragma once

#include "hopper/params.h"
#include "hopper/strips_params.h"
#include "portable/span.h"

// The two families give some primitives the same names.
namespace ptx {
#include "hopper/cluster.cuh"
}

#define STRIP_KERNEL(resident) WAVE_KERNEL(JA_NORM_MAX_THREADS / WAVE, resident)

DEVICE variant strip_variant(ja_dtype type, bool centers, bool backward) {
  const int kept = JA_STRIP_THREAD_BYTES / (JA_PACKET * element_bytes(type));
  return {format_of(type, true), kept, false, centers, backward};
}

// Rows use the two inboxes in turn. A block can only send for the row after next once it has this
// block's message for the next, and that follows a block barrier: so all here have read the inbox.
struct strip_signals {
  float4 inboxes[2][JA_STRIP_MAX_BLOCKS];
  ptx::mbarrier delivered[2], filled[JA_STRIP_MAX_STAGES], weighted;
};

DEVICE strip_signals &signals() {
  __shared__ strip_signals instance;
  return instance;
}

struct strip_walk {
  int rank, begin, width;  // the block's place in the cluster, and its columns
  int row;
  uint32_t turn;  // rows done
  uint32_t stage, parity;
};

DEVICE uint32_t input_offset(const ja_strips &s, uint32_t stage, int input) {
  return (stage * s.input_count + input) * s.columns * s.element_bytes;
}

// The strip of the current row in a matrix of global memory.
DEVICE ja_rows strip_of(const ja_strips &s, const strip_walk &walk, ja_rows matrix) {
  const int64_t first = walk.row * matrix.stride + walk.begin;
  return {static_cast<char *>(matrix.data) + first * s.element_bytes, 0};
}

// The same of an input, in its stage.
DEVICE ja_rows staged(const ja_strips &s, const strip_walk &walk, int input) {
  return {shared_at(input_offset(s, walk.stage, input)), 0};
}

DEVICE const void *kept_weights(const ja_strips &s, int which) {
  return shared_at(s.weights[which].offset);
}

// The whole of a view's row.
DEVICE span whole_strip(const strip_walk &walk) {
  return span_afresh({0, 0, walk.width, place_in_block()});
}

// For one thread. Starts to copy the row that comes `turns` later, if there is one.
DEVICE void request_row(const ja_strips &s, strip_walk walk, int turns, uint32_t stage) {
  walk.row += turns * s.clusters;
  if (walk.row >= s.rows) return;
  const int bytes = walk.width * s.element_bytes;
  ptx::mbarrier &filled = signals().filled[stage];
  ptx::barrier_expect(filled, s.input_count * bytes);
  NO_UNROLL for (int input = 0; input < s.input_count; ++input) {
    ptx::load_bytes(shared_address(input_offset(s, stage, input)),
                    strip_of(s, walk, s.inputs[input]).data, bytes, filled);
  }
}

DEVICE void request_weights(const ja_strips &s, const strip_walk &walk) {
  int bytes = 0;
  for (const ja_strip_weights &weights : s.weights) bytes += walk.width * weights.element_bytes;
  ptx::barrier_expect(signals().weighted, bytes);
  for (const ja_strip_weights &weights : s.weights) {
    if (weights.element_bytes == 0) continue;
    ptx::load_bytes(shared_address(weights.offset),
                    static_cast<const char *>(weights.data) + walk.begin * weights.element_bytes,
                    walk.width * weights.element_bytes, signals().weighted);
  }
}

// Returns once the weights have landed, with the first rows on their way.
DEVICE strip_walk start_walk(const ja_strips &s) {
  const int rank = block_index() & (s.blocks - 1), begin = rank * s.columns;
  const strip_walk walk = {rank, begin, min(s.columns, s.width - begin),
                           int(block_index() / s.blocks)};
  if (thread_index() == 0) {
    for (ptx::mbarrier &barrier : signals().delivered) ptx::barrier_init(barrier, 1);
    for (ptx::mbarrier &barrier : signals().filled) ptx::barrier_init(barrier, 1);
    ptx::barrier_init(signals().weighted, 1);
    ptx::publish_barriers();
  }
  ptx::cluster_sync();
  if (thread_index() == 0) {
    request_weights(s, walk);
    NO_UNROLL for (int stage = 0; stage < s.stages; ++stage) request_row(s, walk, stage, stage);
  }
  ptx::barrier_wait(signals().weighted, 0);
  return walk;
}

DEVICE void await_stage(const strip_walk &walk) {
  ptx::barrier_wait(signals().filled[walk.stage], walk.parity);
}

// The whole block calls this once for each row, when it has last read the stage. The barrier also
// keeps one row's sums over the block from overwriting another's.
DEVICE void refill_stage(const ja_strips &s, const strip_walk &walk) {
  block_barrier();
  if (thread_index() == 0) request_row(s, walk, s.stages, walk.stage);
}

DEVICE void next_row(const ja_strips &s, strip_walk &walk) {
  walk.row += s.clusters;
  ++walk.turn;
  if (++walk.stage == s.stages) walk.stage = 0, walk.parity ^= 1;
}

// The message is the result of a reduction over the block, which the first warp's lanes all hold.
DEVICE void tell_cluster(const ja_strips &s, const strip_walk &walk, float4 message) {
  ptx::mbarrier &delivered = signals().delivered[walk.turn % 2];
  if (thread_index() == 0) ptx::barrier_expect(delivered, s.blocks * sizeof message);
  if (thread_index() < s.blocks) {
    ptx::send(&signals().inboxes[walk.turn % 2][walk.rank], delivered, thread_index(), message);
  }
}

// Deals the blocks' messages to each JA_STRIP_MAX_BLOCKS neighbouring lanes, and `none` to those
// left over. A block waits for all that is sent to it, so no message finds it gone.
DEVICE float4 hear_cluster(const ja_strips &s, const strip_walk &walk, float4 none) {
  ptx::barrier_wait(signals().delivered[walk.turn % 2], walk.turn / 2 % 2);
  const int sender = thread_index() % JA_STRIP_MAX_BLOCKS;
  return sender < s.blocks ? signals().inboxes[walk.turn % 2][sender] : none;
}
