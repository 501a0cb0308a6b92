// What a portable kernel knows of its GPU. matrix.h and the narrow types' headers add to it.
//
// Kernels are written in the C that nvcc also takes as C++. A variant is a call of one inlined
// function with constant arguments. No kernel assumes that WAVE is 32 rather than 64.
//
// The NVIDIA half documents each name, and the AMD half defines the same ones.
#ifndef JA_PORTABLE_DEVICE_H
#define JA_PORTABLE_DEVICE_H

#include "common/bits.h"
#include "portable/params.h"

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

#ifdef __CUDACC__

#define KERNEL(max_threads) extern "C" __global__ __launch_bounds__(max_threads) void
// A kernel that may use all the registers that `resident` of its blocks leave each other.
#define WAVE_KERNEL(waves, resident) \
  extern "C" __global__ __launch_bounds__((waves)*WAVE, resident) void
#define DEVICE static __device__ __forceinline__
// On a kernel's parameter: it may be indexed at run time without being copied to the stack.
#define GRID_CONSTANT __grid_constant__
#define SHARED __shared__

enum { WAVE = 32 };

typedef uint4 vector16;

DEVICE uint32_t thread_index(void) { return threadIdx.x; }
DEVICE uint32_t block_threads(void) { return blockDim.x; }
DEVICE uint32_t block_index(void) { return blockIdx.x; }
DEVICE uint32_t grid_blocks(void) { return gridDim.x; }

DEVICE void block_barrier(void) { __syncthreads(); }

// The value in that lane, or in lane (this one ^ mask), and whether any lane says true. The whole
// wave must call them.
DEVICE float shuffle(float value, int lane) { return __shfl_sync(0xffffffff, value, lane); }
DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(0xffffffff, value, mask); }
DEVICE bool wave_any(bool condition) { return __any_sync(0xffffffff, condition); }

// Tells the compiler that all lanes have the same word. The whole wave must call it.
DEVICE uint32_t uniform(uint32_t word) { return __shfl_sync(0xffffffff, word, 0); }

// The shared memory that the launch asked for, at an offset in bytes.
DEVICE void *shared_at(uint32_t offset) {
  extern __shared__ __align__(128) char launch_shared[];
  return launch_shared + offset;
}

DEVICE uint32_t shared_address(uint32_t offset) {
  return (uint32_t)__cvta_generic_to_shared(shared_at(0)) + offset;
}

// Starts to copy 16 aligned bytes to shared memory, or zeros if they are not `present`.
DEVICE void start_copy(uint32_t to, const void *from, bool present) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
      "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }" ::"r"(shared_address(to)),
      "l"(from), "r"((uint32_t)present)
      : "memory");
}

// Closes this thread's group of copies, and waits until all its closed groups have landed.
DEVICE void commit_copies(void) { asm volatile("cp.async.commit_group;" ::: "memory"); }
DEVICE void await_copies(void) { asm volatile("cp.async.wait_group 0;" ::: "memory"); }

// On shared or global memory, with no ordering.
DEVICE void atomic_add(int32_t *total, int32_t value) { atomicAdd(total, value); }
DEVICE void atomic_min(int32_t *least, int32_t value) { atomicMin(least, value); }
DEVICE void atomic_max(int32_t *most, int32_t value) { atomicMax(most, value); }
DEVICE void atomic_or(uint32_t *bits, uint32_t value) { atomicOr(bits, value); }

// Adds ATOMIC_FLOATS values to as many in global memory, which are aligned as one.
#if __CUDA_ARCH__ >= 900
enum { ATOMIC_FLOATS = 4 };

DEVICE void atomic_add_floats(float *totals, const float *values) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(totals), "f"(values[0]),
               "f"(values[1]), "f"(values[2]), "f"(values[3]));
}
#else
enum { ATOMIC_FLOATS = 1 };

DEVICE void atomic_add_floats(float *totals, const float *values) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(totals), "f"(values[0]));
}
#endif

DEVICE float float_from_f16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Two values, rounded to nearest even, in the halves of a word.
DEVICE uint32_t round_pair(ja_dtype type, float low, float high) {
  uint32_t pair;
  if (type == JA_BF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// A hint to bring an address into the L2 cache.
DEVICE void prefetch(const void *address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Makes the compiler forget what it derived from a word, so that it does not keep that in
// registers.
DEVICE uint32_t opaque(uint32_t word) {
  asm volatile("" : "+r"(word));
  return word;
}

// The address `step` elements on. Left to itself, nvcc holds each multiple of a step in registers.
DEVICE const uint16_t *stepped(const uint16_t *address, int64_t step) {
  address += step;
  asm("" : "+l"(address));
  return address;
}

// The larger of two, or the one that is a number.
DEVICE float larger(float a, float b) { return fmaxf(a, b); }
DEVICE float magnitude(float value) { return fabsf(value); }

DEVICE float inverse_sqrt(float value) { return rsqrtf(value); }
DEVICE float exact_exp(float value) { return expf(value); }
DEVICE float exact_log(float value) { return logf(value); }

// These three err by about 2^-20, which a 16-bit result does not show.
DEVICE float fast_exp(float value) { return __expf(value); }
DEVICE float fast_inverse(float value) { return __fdividef(1, value); }

DEVICE float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// cos and sin of pi * half_turns.
DEVICE void cos_sin_pi(double half_turns, double *cos_out, double *sin_out) {
  sincospi(half_turns, sin_out, cos_out);
}

#else  // gfx942 and gfx950, as freestanding C with no device library

#define KERNEL(max_threads)                              \
  __attribute__((amdgpu_kernel, visibility("protected"), \
                 amdgpu_flat_work_group_size(1, max_threads))) void
#define WAVE_KERNEL(waves, resident) KERNEL((waves)*WAVE)
#define DEVICE static inline __attribute__((always_inline))
#define GRID_CONSTANT
#define IN_GLOBAL __attribute__((address_space(1)))
#define IN_LDS __attribute__((address_space(3)))
#define SHARED static IN_LDS __attribute__((loader_uninitialized))

enum { WAVE = 64 };

typedef uint32_t vector16 __attribute__((ext_vector_type(4)));

DEVICE uint32_t thread_index(void) { return __builtin_amdgcn_workitem_id_x(); }
DEVICE uint32_t block_threads(void) { return __builtin_amdgcn_workgroup_size_x(); }
DEVICE uint32_t block_index(void) { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE uint32_t grid_blocks(void) { return __builtin_amdgcn_grid_size_x() / block_threads(); }

DEVICE void block_barrier(void) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE float shuffle(float value, int lane) {
  const int bits = __builtin_amdgcn_ds_bpermute(4 * lane, (int)ja_bits_of(value));
  return ja_float_of((uint32_t)bits);
}

DEVICE float shuffle_xor(float value, int mask) {
  return shuffle(value, (int)(thread_index() % WAVE) ^ mask);
}

DEVICE bool wave_any(bool condition) { return __builtin_amdgcn_ballot_w64(condition) != 0; }

DEVICE uint32_t uniform(uint32_t word) { return __builtin_amdgcn_readfirstlane(word); }

extern IN_LDS __attribute__((aligned(128))) char launch_shared[];

DEVICE void *shared_at(uint32_t offset) { return (void *)(launch_shared + offset); }

// A copy goes through registers, because one straight to LDS can neither swizzle nor write zeros.
DEVICE void start_copy(uint32_t to, const void *from, bool present) {
  vector16 bytes = 0;
  if (present) bytes = *(const IN_GLOBAL vector16 *)from;
  *(vector16 *)shared_at(to) = bytes;
}

DEVICE void commit_copies(void) {}
DEVICE void await_copies(void) {}

#define ATOMIC(operation, target, value) \
  (void)operation(target, value, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE)

DEVICE void atomic_add(int32_t *total, int32_t value) {
  ATOMIC(__scoped_atomic_fetch_add, total, value);
}

DEVICE void atomic_min(int32_t *least, int32_t value) {
  ATOMIC(__scoped_atomic_fetch_min, least, value);
}

DEVICE void atomic_max(int32_t *most, int32_t value) {
  ATOMIC(__scoped_atomic_fetch_max, most, value);
}

DEVICE void atomic_or(uint32_t *bits, uint32_t value) {
  ATOMIC(__scoped_atomic_fetch_or, bits, value);
}

enum { ATOMIC_FLOATS = 1 };

DEVICE void atomic_add_floats(float *totals, const float *values) {
  (void)__builtin_amdgcn_global_atomic_fadd_f32((IN_GLOBAL float *)totals, values[0]);
}

DEVICE float float_from_f16(uint16_t bits) { return (float)__builtin_bit_cast(_Float16, bits); }

DEVICE uint32_t round_pair(ja_dtype type, float low, float high) {
  typedef __bf16 bf16_pair __attribute__((ext_vector_type(2)));
  typedef _Float16 f16_pair __attribute__((ext_vector_type(2)));
  if (type == JA_BF16) return __builtin_bit_cast(uint32_t, (bf16_pair){(__bf16)low, (__bf16)high});
  return __builtin_bit_cast(uint32_t, (f16_pair){(_Float16)low, (_Float16)high});
}

DEVICE void prefetch(const void *address) { (void)address; }

DEVICE uint32_t opaque(uint32_t word) {
  __asm__ volatile("" : "+v"(word));
  return word;
}

DEVICE const uint16_t *stepped(const uint16_t *address, int64_t step) { return address + step; }

DEVICE float larger(float a, float b) { return __builtin_fmaxf(a, b); }
DEVICE float magnitude(float value) { return __builtin_fabsf(value); }

DEVICE float inverse_sqrt(float value) { return 1 / __builtin_sqrtf(value); }
DEVICE float exact_exp(float value) { return __builtin_expf(value); }
DEVICE float exact_log(float value) { return __builtin_logf(value); }

DEVICE float fast_exp2(float value) { return __builtin_amdgcn_exp2f(value); }
DEVICE float fast_exp(float value) { return fast_exp2(value * JA_LOG2_E); }
DEVICE float fast_inverse(float value) { return __builtin_amdgcn_rcpf(value); }

// Taylor series within a quarter turn of a whole number of half turns, good to 10^-15.
DEVICE void cos_sin_pi(double half_turns, double *cos_out, double *sin_out) {
  const double whole = __builtin_rint(half_turns);
  const double angle = (half_turns - whole) * 3.14159265358979323846;
  double cos_sum = 1, sin_sum = 1;
  UNROLL for (int n = 20; n > 0; n -= 2) {
    cos_sum = 1 - cos_sum * (angle * angle) * (1.0 / (n * (n - 1)));
    sin_sum = 1 - sin_sum * (angle * angle) * (1.0 / (n * (n + 1)));
  }
  const double sign = whole == 2 * __builtin_rint(whole / 2) ? 1 : -1;
  *cos_out = sign * cos_sum;
  *sin_out = sign * sin_sum * angle;
}

#endif

DEVICE int lane_index(void) { return (int)(thread_index() % WAVE); }
DEVICE int wave_index(void) { return (int)uniform(thread_index() / WAVE); }

// For a value that code off the main path starts from. What the compiler derives from it is then
// worked out there, and takes no registers from the main loop.
DEVICE int32_t afresh(int32_t value) { return (int32_t)opaque((uint32_t)value); }

DEVICE float infinity(void) { return ja_float_of(0x7f800000); }

// A soft cap multiplies the error, so near 0 a series keeps it relative: under 10^-6 everywhere.
DEVICE float accurate_tanh(float x) {
  const float square = x * x;
  const float series = x + x * square * (-1.F / 3 + square * (2.F / 15 - square * (17.F / 315)));
  return square < 1.F / 16 ? series : 1 - 2 * fast_inverse(1 + fast_exp2(2 * JA_LOG2_E * x));
}

#endif
