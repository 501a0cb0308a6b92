// Moves a warp's 16 rows of a matrix between its accumulators and memory.
#pragma once

#include "hopper/wgmma.cuh"

// A warp's 16 rows of one panel: 16 packed registers in each lane.
constexpr int STRIP_REGISTERS = 16;
typedef panels<JA_STORE_ROWS, JA_PANEL> strip;

// Accumulator i of a thread lies in row fragment_row() + 8 * row_of(i), and in column
// fragment_column() + column_of(i).
DEVICE int fragment_row() { return lane_index() / 4; }
DEVICE int fragment_column() { return lane_index() % 4 * 2; }
DEVICE constexpr int row_of(int i) { return i / 2 % 2; }
DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

template <ja_dtype TYPE>
DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (TYPE == JA_BF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <ja_dtype TYPE, int COUNT>
DEVICE void pack_all(uint32_t (&packed)[COUNT], const float (&values)[2 * COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i) packed[i] = pack<TYPE>(values[2 * i], values[2 * i + 1]);
}

// The 16 bytes that this lane addresses in the strip's 16 x 16 square number `square`. The swizzle
// exchanges the 16-byte pieces of a row by the low three bits of the row's number.
DEVICE uint32_t square_address(uint32_t strip_address, int square) {
  const int row = lane_index() % 16, piece = lane_index() / 16;
  return (strip_address + row * PANEL_ROW_BYTES + (piece ^ row % 8) * 16) ^ square * 32;
}

constexpr int SQUARES = 4, SQUARE_REGISTERS = STRIP_REGISTERS / SQUARES;

DEVICE void write_square(uint32_t strip_address, int square, const uint32_t *packed) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   square_address(strip_address, square)),
               "r"(packed[0]), "r"(packed[1]), "r"(packed[2]), "r"(packed[3])
               : "memory");
}

DEVICE void read_square(uint32_t *packed, uint32_t strip_address, int square) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(packed[0]), "=r"(packed[1]), "=r"(packed[2]), "=r"(packed[3])
               : "r"(square_address(strip_address, square))
               : "memory");
}

DEVICE void write_strip(uint32_t address, const uint32_t *packed) {
  UNROLL for (int i = 0; i < SQUARES; ++i) write_square(address, i, &packed[i * SQUARE_REGISTERS]);
}

DEVICE void read_strip(uint32_t *packed, uint32_t address) {
  UNROLL for (int i = 0; i < SQUARES; ++i) read_square(&packed[i * SQUARE_REGISTERS], address, i);
}

// Waits until the next of a warp's BUFFERS staging strips, which it uses in turn, may be written.
template <int BUFFERS>
DEVICE void claim_strip() {
  wait_stores_read<BUFFERS - 1>();
  __syncwarp();
}

// Runs `stores()` in one lane, once the copy engine can see what the warp wrote to its strips.
template <typename Stores>
DEVICE void send_strips(Stores stores) {
  fence_shared_for_async();
  __syncwarp();
  if (elect_one()) stores();
  __syncwarp();  // or ptxas takes the loop around this for divergent, and shuns uniform registers
}

// Sends a strip to global memory, clipped to the tensor. It needs no barrier with any other warp.
template <int BUFFERS, typename Coordinates>
DEVICE void store_strip(const ja_tensor_map &map, Coordinates at, const uint32_t *packed,
                        uint32_t staging) {
  claim_strip<BUFFERS>();
  write_strip(staging, packed);
  send_strips([&] { store_box(map, staging, at); });
}
