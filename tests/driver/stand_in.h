// Stand-ins for libcuda and libamdhip64 that run no kernel, and so take any call in microseconds.
// They refuse the launches and tensor maps that the real drivers are documented to refuse.
//
// With JA_LAUNCH_TRACE set to a file's name, they add a line to it for each launch and tensor map.
#ifndef JA_TESTS_STAND_IN_H
#define JA_TESTS_STAND_IN_H

#include <stdbool.h>
#include <stdint.h>

// The ordinals of each vendor's devices.
enum { SM_90, SM_80, SM_120, CUDA_DEVICES };
enum { GFX942, GFX950, HIP_DEVICES };

// A stream on one of those devices.
void *stand_in_cuda_stream(int device);
void *stand_in_hip_stream(int device);

// Lets this thread make `spared` calls of a kind, and fails the next. The kinds are "init",
// "query", "select", "load", "find", "reserve", "describe" and "launch", or "any". Null fails
// nothing.
void stand_in_fail(const char *kind, int spared);
bool stand_in_has_failed(void);  // since then

int64_t stand_in_launches(void);  // by this thread

// What takes memory on a real device: loaded images and references to contexts.
int64_t stand_in_resources(void);

// Whether this thread's current context and device are those that it began with.
bool stand_in_is_restored(void);

#endif
