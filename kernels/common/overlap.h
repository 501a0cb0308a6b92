// Lets a kernel start while the one before it in the stream still runs, which hides its launch.
// Only compute capability 9.0 does so, and only for a ja_gpu_function with `starts_early`.
#ifndef JA_COMMON_OVERLAP_H
#define JA_COMMON_OVERLAP_H

#include "common/inline.h"

// Once every block has called this or ended, the next kernel may start.
JA_INLINE void ja_let_next_start(void) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits for the end of the kernel before. Every thread of a kernel that starts early must call it
// before it returns, writes to global memory, or reads what an unfinished kernel may write there.
// A prefetch into L2 may come sooner.
JA_INLINE void ja_wait_for_previous(void) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The first line of a kernel that has nothing to prepare.
JA_INLINE void ja_take_turn(void) {
  ja_wait_for_previous();
  ja_let_next_start();
}

#endif
