// Makes a sketch's call, and ends the program if the library breaks a promise of core.h.
#ifndef JA_TESTS_RUN_H
#define JA_TESTS_RUN_H

#include "sketch.h"

// The most work that a call may have and still run on the CPU.
#define MOST_CPU_WORK 0x1p23

typedef struct gpu_target {
  ja_target target;
  int device;                   // the stand-in's device of that kind
  void *(*stream)(int device);  // null for the default stream, which JAX never uses
} gpu_target;

enum { GPU_TARGET_COUNT = 7 };
extern const gpu_target GPU_TARGETS[GPU_TARGET_COUNT];

// Unless it holds, prints the call and aborts.
void require(bool holds, const sketch *call, const char *subject, const char *otherwise);

// Plans the call, and hands it to a stand-in driver, which checks its launches and runs none.
ja_status launch_call(const sketch *call, const gpu_target *gpu);

// Whether the call launched kernels on some GPU target. All must agree on whether it is valid.
bool check_on_gpus(const sketch *call);

// Whether a kernel ran. It runs twice, the second time through `parallel_for` and with other bytes
// in its outputs and workspace. The results must be the same, and all else unchanged.
bool check_on_cpu(const sketch *call, ja_parallel_for *parallel_for);

#endif
